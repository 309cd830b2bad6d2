"""Reading the variables of the program's frames, without running any of its code."""
