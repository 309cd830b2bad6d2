"""Checking a call, and running a bad one again to find its origin and its examples."""
