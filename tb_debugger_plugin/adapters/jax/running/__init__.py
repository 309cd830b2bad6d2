"""These modules run a call of a jaxpr in the way that the demand needs, and report it to the agent."""
