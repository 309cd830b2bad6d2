"""Finding the batch behind a fault, the guilty rows in it, and their places in the data set."""
