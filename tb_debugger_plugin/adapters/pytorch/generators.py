"""Saving and restoring the global random generators: PyTorch's, Python's and NumPy's."""

import ctypes
import random
from collections.abc import Mapping

import numpy as np
import torch

from ...tensors.dtypes import Array
from . import private
from .accelerators import default_generators

_TWISTER_BYTES = 624 * 4 + 4  # The state of NumPy's global generator: its key, then its position in the key.
_PYTHON, _NUMPY = "generator.python", "generator.numpy"


class Generators:
    """The state of PyTorch's random generators and, `with_host`, of Python's and NumPy's too."""

    def __init__(self, with_host: bool) -> None:
        self._torch = [(each, each.get_state()) for each in default_generators()]
        self._python = random.getstate() if with_host else None
        self._numpy = None
        if with_host and type(twister := np.random.mtrand.get_bit_generator()) is np.random.MT19937:
            # `get_state` takes 40 microseconds, which is 3% of a small model's step.
            self._numpy = ctypes.string_at(twister.ctypes.state_address, _TWISTER_BYTES)

    def have_moved(self) -> bool:
        """Return whether PyTorch has drawn since."""
        with private.unobserved():
            return not all(torch.equal(generator.get_state(), state) for generator, state in self._torch)

    def as_arrays(self) -> dict[str, Array]:
        """Return the state in the form that `restore_generators` takes."""
        with private.unobserved():
            arrays = {f"generator.torch.{each.device}": np.from_dlpack(state) for each, state in self._torch}
        if self._python:
            arrays[_PYTHON] = np.array(self._python[1], np.uint32)
        if self._numpy:
            arrays[_NUMPY] = np.frombuffer(self._numpy, np.uint32)
        return arrays

    def restore(self) -> None:
        for generator, state in self._torch:
            generator.set_state(state)
        if self._python:
            random.setstate(self._python)
        if self._numpy:
            _restore_numpy(np.frombuffer(self._numpy, np.uint32))


def restore_generators(arrays: Mapping[str, Array], moved: Mapping[str, str] | None = None) -> None:
    """Set the generators that this process has. `moved` leads from a device to the one that it replaces."""
    for generator in default_generators():
        device = (moved or {}).get(str(generator.device), generator.device)
        if (state := arrays.get(f"generator.torch.{device}")) is not None:
            generator.set_state(torch.from_numpy(state.copy()))
    if _PYTHON in arrays:
        random.setstate((random.Random.VERSION, tuple(arrays[_PYTHON].tolist()), None))
    if _NUMPY in arrays:
        _restore_numpy(arrays[_NUMPY])


def _restore_numpy(words: Array) -> None:
    np.random.set_state(("MT19937", words[:-1], int(words[-1]), 0, 0.0))
