"""The data and the command line that the demos share.

The images are the UCI handwritten digits (E. Alpaydin and C. Kaynak), which ship with scikit-learn.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits


def parse_arguments(description, address=None):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fixed", action="store_true", help="train without the planted bug")
    parser.add_argument("--steps", type=int, default=3000)
    if address:
        parser.add_argument("--address", default=address, help="TensorBoard's --debugger_port")
    return parser.parse_args()


def data_set():
    """Images as float32 [1797, 8, 8] from 0 to 1, and their labels."""
    digits = load_digits()
    return (digits.images / 16).astype("float32"), digits.target


def batches(count, size=64):
    """Every run gets the same ones."""
    (images, labels), random = data_set(), np.random.default_rng(0)
    for _ in range(count):
        chosen = random.integers(len(images), size=size)
        yield images[chosen], labels[chosen]
