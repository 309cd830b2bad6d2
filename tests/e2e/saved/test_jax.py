"""A saved stop gives fresh state the values of the failing step, which then fails again in the same way."""

import pytest
from support.harness import PROGRAMS

PROGRAM = PROGRAMS / "jax" / "restored_step.py"


@pytest.mark.parametrize("library", ["linen", "nnx", "keras"])
def test_the_failing_pass_comes_again_with_its_dropout_and_its_optimizer(checked, warm, library):
    checked("jax", PROGRAM, "train", library, flags=["--save=stops"], status=3)
    count, error = warm("jax", PROGRAM, "restore", library).result()
    assert count == 3 and "does not fit" in error
