"""Noting what restoring a saved stop needs besides its tensors, and later doing the restoring."""
