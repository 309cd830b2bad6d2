"""Telling plain gradient descent from any other update, by a few of the numbers that go in and that come out."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....tensors.dtypes import Array

_SHAPES_OF_A_RANK = 2  # A rule may treat matrices in one way, and biases in another.
_MOST_WEIGHTS = 32
_ELEMENTS = 1024
_ROUNDINGS = 8


class Trial:
    """One update, of which the smallest weights and their gradients are sampled. It holds no array of the program's."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self.is_skipped = False
        self._every_shape = sorted(map(np.shape, weights))
        ranks = {len(each) for each in self._every_shape}
        by_size = sorted(set(self._every_shape), key=np.prod)
        self._shapes = {each for rank in ranks for each in [s for s in by_size if len(s) == rank][:_SHAPES_OF_A_RANK]}
        self._weights = dict(list(self._sampled(weights).items())[:_MOST_WEIGHTS])
        self._gradients: dict[int, Array] = {}  # They are added up over the passes.
        self._passes = 0
        self._rounding = max((float(jnp.finfo(jax.typeof(each).dtype).eps) for each in weights), default=0) * _ROUNDINGS

    def add(self, gradients: Sequence[Any], is_skipped: bool) -> None:
        self.is_skipped |= is_skipped
        self._passes += 1
        for place, sample in self._sampled(gradients).items():
            earlier = self._gradients.get(place)
            self._gradients[place] = sample if earlier is None or earlier.size != sample.size else earlier + sample

    def is_sum_of_several(self, gradients: Sequence[Any]) -> bool:
        """Return whether these can be the gradients of all its passes, if it has had more than one."""
        return self._passes > 1 and sorted(map(np.shape, gradients)) == self._every_shape

    def has_led_to(self, weights: Sequence[Any]) -> bool:
        """Return whether each weight has moved by a multiple of a gradient, so that zeros would not have moved it."""
        new = self._sampled(weights)
        pairs = ((old, new[place]) for place, old in self._weights.items() if place in new)
        return all(self._is_along_a_gradient(*each) for each in pairs if each[0].size == each[1].size)

    def _is_along_a_gradient(self, old: Array, new: Array) -> bool:
        with np.errstate(all="ignore"):
            step = new - old
            allowance = self._rounding * (np.linalg.norm(old) + np.linalg.norm(step))
            alike = (each for each in self._gradients.values() if each.size == step.size and each.any())
            left = (step - each * np.vdot(each, step) / np.vdot(each, each) for each in alike)
            return not np.linalg.norm(step) > allowance or any(np.linalg.norm(each) <= allowance for each in left)

    def _sampled(self, arrays: Sequence[Any]) -> dict[int, Array]:
        return {
            place: np.asarray(each).ravel()[:_ELEMENTS].astype(complex)
            for place, each in enumerate(arrays)
            if np.shape(each) in self._shapes and not (isinstance(each, jax.Array) and each.is_deleted())
        }
