"""Keeping a step's top-level calls and its batches, so that it can be replayed."""
