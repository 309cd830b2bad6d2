"""Talking to TensorBoard on the agent's behalf."""
