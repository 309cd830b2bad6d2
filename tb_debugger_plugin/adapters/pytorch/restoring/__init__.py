"""This notes what restoring a saved stop needs besides its tensors, and later does the restoring."""
