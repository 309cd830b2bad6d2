"""Forward passes for the experiments: each is cut out of a jaxpr, and run one op at a time."""
