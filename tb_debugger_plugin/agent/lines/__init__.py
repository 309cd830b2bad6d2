"""Stopping a program at lines of its source. `control` decides, and the other modules see the lines run."""
