"""The hooks on PyTorch's classes and functions, which report a step to the agent and have it recorded."""
