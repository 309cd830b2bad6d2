"""These modules check a call, and run a bad one again to find its origin and its examples."""
