"""The plain data that the engine and the agent share, with the decision to stop."""
