"""Finding the op in which a NaN or an Inf was born."""
