"""The hooks that meet the program's code while JAX traces it, and put taps into the jaxpr."""
