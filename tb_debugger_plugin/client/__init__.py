"""The framework-independent half of the debugger that lives in the training process."""
