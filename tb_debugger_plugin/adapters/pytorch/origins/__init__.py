"""This package finds the PyTorch op in which a NaN or an Inf was born."""
