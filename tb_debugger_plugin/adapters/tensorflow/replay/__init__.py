"""Running a recorded step again: to find the op in which a NaN or an Inf was born, or on a changed batch."""
