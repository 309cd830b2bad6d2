"""Running recorded calls again, without changing the program."""
