"""This package reads and writes saved stops and run recordings. It needs no framework, and both sides use it."""
