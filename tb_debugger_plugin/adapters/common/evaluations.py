"""Telling a program's evaluations from the calls without gradients that are a part of its training."""

_OFTEN = 2


def comes_often(step: int, last_step: int) -> bool:
    """Return whether a call has come again so soon that it serves the training, as a teacher's does."""
    return 0 < step - last_step <= _OFTEN
