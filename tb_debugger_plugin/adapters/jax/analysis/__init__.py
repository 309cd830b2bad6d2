"""Reading a jaxpr without running it: which arguments are weights, what it updates, and which tensors it has."""
