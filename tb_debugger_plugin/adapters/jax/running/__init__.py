"""Running a call of a jaxpr in the way that the demand needs, and reporting it to the agent."""
