"""These modules meet the program's code while JAX traces it, and mark its tensors in the jaxpr."""
