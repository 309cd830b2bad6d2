"""This package finds the TensorFlow op in which a NaN or an Inf was born."""
