"""The state that a forward pass changes outside any buffer: a running mean in an attribute or a frozen parameter."""
