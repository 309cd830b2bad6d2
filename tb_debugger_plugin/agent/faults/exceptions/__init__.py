"""Exceptions that end a program, as faults."""
