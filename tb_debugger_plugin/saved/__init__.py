"""This package reads and writes saved stops. It needs no framework, and both sides use it."""
