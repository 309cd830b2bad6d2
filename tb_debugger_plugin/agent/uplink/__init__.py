"""This package talks to TensorBoard on the agent's behalf."""
