"""This package records a run inside the program, for `tb-debugger record`."""
