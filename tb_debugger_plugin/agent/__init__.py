"""The agent: the part of the debugger that lives in the training process and knows no framework."""
