"""Joining the agent to the adapters, for each way that a program can start the debugger."""
