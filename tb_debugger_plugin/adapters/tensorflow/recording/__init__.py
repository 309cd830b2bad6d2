"""Keeping a step's eager ops and function calls, so that it can be replayed after a fault."""
