"""One small classifier in PyTorch, Keras and Flax, and the options that make a second run of it differ.

A comment at the end of a program's line names it, so that a test can say which line it expects.
"""

from typing import NamedTuple

from .harness import PROGRAMS

JOBS = {
    "torch": PROGRAMS / "pytorch" / "compared_classifier.py",
    "tensorflow": PROGRAMS / "keras" / "compared_classifier.py",
    "jax": PROGRAMS / "jax" / "compared_classifier.py",
}
VARIANTS = PROGRAMS / "pytorch" / "compared_variants.py"


def line_named(path, name):
    names = (line.partition("  # ")[2].split(", ") for line in path.read_text().splitlines())
    (number,) = (number for number, each in enumerate(names, 1) if name in each)
    return number


def edited(path, old, new):
    """Return a program's source with one edit, for the tests of how two runs' sources are compared."""
    source = path.read_text()
    assert source.count(old) == 1, old
    return source.replace(old, new)


class Plant(NamedTuple):
    """A bug, and where `diff` must find it."""

    option: str
    step: int
    phase: str
    tensor: str  # A regular expression.
    line: str
    cause: str
    words: str


PLANTS = {
    "epsilon": Plant(
        "--eps=1e-6", 0, "forward", "norm", "norm", "computation",
        "This layer computes something else.|input agreed, bit for bit. Its weights agreed, bit for bit",
    ),
    "activation": Plant(
        "--gelu", 0, "forward", "(.*/)?act", "act", "computation", "This layer computes something else",
    ),
    "detach": Plant(
        "--detach", 0, "backward", r"(act|norm)\.grad", "cut", "missing-gradient", "A gradient is missing in B",
    ),
    "weight decay": Plant(
        "--weight-decay=0.01", 0, "optimizer", r"(hidden|head)[./](weight|kernel)", "update",
        "update", "The update differs.|B shrinks the weight by a further 0.0001 of itself",
    ),
    "reshuffle": Plant("--reshuffle", 2, "input", "input|x", "model", "data", "other data"),
    "seed": Plant(
        "--seed=2", 0, "initial", r"(hidden|head)[./](weight|kernel)", "", "starting-weights",
        "other starting weights|another seed",
    ),
}  # fmt: skip
