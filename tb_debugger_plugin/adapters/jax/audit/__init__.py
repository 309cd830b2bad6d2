"""Finding the state that no call has shown, for the agent's audit. JAX has no models, so it is sought in variables."""
