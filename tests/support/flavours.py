"""One small regression, written for each way of training, and its numbers worked out with NumPy.

The layers are `root` (the square root of the input plus 50), `hidden` and `head`. Each program prints its
losses and final weights as JSON. With `bad=N`, the batch of step N makes `root` give a NaN.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .harness import PROGRAMS

RATE = 0.001


@dataclass(frozen=True)
class Flavour:
    framework: str
    path: Path
    weight: str = "hidden/kernel"
    input: str = "input"  # Its name in a saved stop's batch.

    def oriented(self, array):
        """Return a kernel as [inputs, outputs], whichever way the framework keeps it."""
        return array.T if self.weight == "hidden.weight" else array

    @property
    def statement(self):
        """A line of Python that runs the program, for a script that has something to do first."""
        folder, path = str(self.path.parent), str(self.path)
        return f"import runpy, sys; sys.path.append({folder!r}); runpy.run_path({path!r}, run_name='__main__')"


FLAVOURS = {
    "torch": Flavour("torch", PROGRAMS / "pytorch" / "regression.py", "hidden.weight"),
    "keras-fit": Flavour("tensorflow", PROGRAMS / "keras" / "regression.py"),
    "tf-eager": Flavour("tensorflow", PROGRAMS / "keras" / "regression_tape.py"),
    "tf-xla": Flavour("tensorflow", PROGRAMS / "keras" / "regression_xla.py"),
    "keras-torch": Flavour("keras-torch", PROGRAMS / "keras" / "regression.py"),
    "linen": Flavour("jax", PROGRAMS / "jax" / "regression_linen.py", input="x"),
    "nnx": Flavour("jax", PROGRAMS / "jax" / "regression_nnx.py", input="x"),
    "keras-jax": Flavour("jax", PROGRAMS / "keras" / "regression.py"),
}


def expected(steps=6, skip=None):
    """Return each step's tensors by name, and the final weight."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 4, 3)), rng.normal(size=(6, 4, 1))
    first, second = rng.normal(size=(3, 5)) / 8, rng.normal(size=(5, 1)) / 8
    rows = []
    for step in range(steps):
        root = np.sqrt(x[step % 6] + 50)
        hidden = root @ first
        error = 2 * hidden @ second - y[step % 6]
        head_gradient = 2 * error / error.size
        hidden_gradient = 2 * head_gradient @ second.T
        weight_gradient = root.T @ hidden_gradient
        rows.append(
            {
                "input": x[step % 6], "target": y[step % 6], "root": root, "hidden": hidden, "loss": np.mean(error**2),
                "hidden.grad": hidden_gradient, "weight": first, "weight.grad": weight_gradient,
            }
        )  # fmt: skip
        if step != skip:
            first, second = first - RATE * weight_gradient, second - RATE * 2 * hidden.T @ head_gradient
    return rows, first
