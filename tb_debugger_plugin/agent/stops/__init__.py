"""This package holds a paused program, and the values that its stop shows."""
