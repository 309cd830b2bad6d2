"""Holding a paused program, and the values that its stop shows."""
