"""These modules read a jaxpr without running it: which inputs are weights, what it updates, what it lists."""
