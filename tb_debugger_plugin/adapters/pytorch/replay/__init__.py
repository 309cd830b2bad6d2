"""This package records a PyTorch step at its top level, and runs it again after a fault."""
