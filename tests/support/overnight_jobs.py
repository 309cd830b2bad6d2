"""The job on handwritten digits that fails while nobody watches, and its data."""

import numpy as np

from .harness import PROGRAMS

DIGITS = PROGRAMS / "pytorch" / "overnight_digits.py"
GUILTY = 1203  # The image to which the job gives a pixel of -1.


def write_digits(folder):
    """Write the job's data, which spares it importing scikit-learn. Return the images, from 0 to 16, and the labels."""
    from sklearn.datasets import load_digits  # At the top it would cost each worker a second of collecting.

    digits = load_digits()
    np.savez(folder / "digits.npz", images=digits.images, labels=digits.target)
    return digits.images, digits.target
