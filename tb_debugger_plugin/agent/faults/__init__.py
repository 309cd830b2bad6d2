"""What counts as a fault and what follows from one, for every framework."""
