"""Restoring the random generators repeats their draws, whatever was drawn or noted before."""

import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.adapters.pytorch.generators import Generators

ACTIONS = {
    "note": lambda: Generators(with_host=True),
    "seed": lambda: random.seed(0),
    "uniform": random.random,
    "gauss": lambda: random.gauss(0, 1),  # Every second one is drawn ahead, and leaves the twister as it is.
    "whole turn": lambda: random.getrandbits(32 * 624),
    "numpy": np.random.random,
    "torch": lambda: torch.rand(()),
}


def draws():
    return random.gauss(0, 1), random.random(), np.random.random(), torch.rand(()).item()


@given(st.lists(st.sampled_from(sorted(ACTIONS)), max_size=8))
def test_the_same_numbers_are_drawn_again(actions):
    for action in actions:
        ACTIONS[action]()
    noted = Generators(with_host=True)
    first = draws()
    noted.restore()
    assert draws() == first
