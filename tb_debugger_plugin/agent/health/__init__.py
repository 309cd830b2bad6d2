"""Health, which measures a step now and then, and turns what it sees into findings."""
