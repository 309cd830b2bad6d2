"""Noticing a NaN or an Inf: in an update, in the weights, or in a value that the program reads."""
