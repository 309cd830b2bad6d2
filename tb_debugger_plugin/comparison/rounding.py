"""The rules for how much error rounding explains. docs/reference/comparison.md gives them in a user's words."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from ..tensors.dtypes import dtype_named
from .tensors import Distance, Tensor

_HALF_PRECISION = 1e-5  # A dtype with a larger epsilon is only stored: its sums are made in float32.
_EPSILONS, _HALF_EPSILONS = 64, 3  # A layer may add this many of its dtype's epsilon.
_GRADIENT_EPSILONS = 1024  # A gradient is a sum over the batch, in which most terms cancel.
_UPDATE_EPSILONS = 512  # In float32, Adam's `1 - beta2 ** step` has only five right digits.
_STRETCH_EPSILONS = 8
_STORED_EPSILONS = 4  # One element of a weight or of the data may be off by this many.
MAGNIFIES = 8  # A layer may multiply the error that it is handed by this much.
_MAGNIFIES_SMALL, _SMALL = 128, 1e-2  # And by this much, as long as the result stays this small.
_CONCENTRATED = 8  # A peak that is this many times the error comes from a few elements.
_STRETCHED_SHARE, _STRETCHED_ELEMENTS = 0.7, 16
_KINKS, _MOST_FROM_KINKS = 30, 0.5


class Upstream(NamedTuple):
    """The worst of what has gone into a tensor."""

    error: float = 0.0
    peak: float = 0.0
    epsilon: float = 0.0  # That of the coarsest dtype.

    def with_distance(self, distance: Distance) -> "Upstream":
        """Take in a distance. Two tensors that are not even alike count as no further apart than two unrelated ones."""
        return self.with_all(Upstream(min(distance.error, 2.0), min(distance.peak, 2.0)))

    def with_dtypes(self, *tensors: Tensor) -> "Upstream":
        return self.with_all(Upstream(epsilon=epsilon_of(*tensors)))

    def with_all(self, other: "Upstream") -> "Upstream":
        return Upstream(*map(max, self, other))


class Ruling(NamedTuple):
    """The measure that decided, with the most of it that rounding explains."""

    differs: bool
    allowed: float
    measure: Literal["error", "peak", "stretch", "update"] = "error"


class Rounding(NamedTuple):
    """The allowances for rounding. A `tolerance` replaces what dtypes explain, but not what a layer is handed."""

    tolerance: float | None

    def _own(self, epsilon: float, epsilons: int = _EPSILONS) -> float:
        if self.tolerance is not None:
            return self.tolerance
        return epsilon * (_HALF_EPSILONS if is_half_precision(epsilon) else epsilons)

    def of_value(self, distance: Distance, upstream: Upstream, size: int, is_stored: bool = False) -> Ruling:
        """Rule on a value of the forward pass. A weight and a batch are `stored`, not computed."""
        allowed = self._own(upstream.epsilon) + inherited(upstream.error)
        if distance.error > allowed:
            return Ruling(True, allowed)
        of_peak = self._own(upstream.epsilon, _STORED_EPSILONS if is_stored else _EPSILONS)
        of_peak += inherited(max(upstream.error, upstream.peak))
        if distance.peak > max(of_peak, _CONCENTRATED * distance.error):
            return Ruling(True, of_peak, "peak")
        # Rounding goes up as often as down. So one factor in all elements, as from a norm's epsilon, shows beneath it.
        of_stretch = self._own(upstream.epsilon, _STRETCH_EPSILONS) + MAGNIFIES * upstream.error
        if size >= _STRETCHED_ELEMENTS and distance.stretch > max(of_stretch, _STRETCHED_SHARE * distance.error):
            return Ruling(True, of_stretch, "stretch")
        return Ruling(False, allowed)

    def of_gradient(self, distance: Distance, forward: Upstream) -> Ruling:
        """Rule on a gradient. A forward error of e puts about that share of ReLUs and maxima across their kinks.

        Each of those changes an element of the gradient outright, which adds up to an error of about the root of e.
        """
        root = math.sqrt(forward.error)
        from_kinks = max(min(_KINKS * root, _MOST_FROM_KINKS), 3 * root, MAGNIFIES * forward.error)
        allowed = self._own(forward.epsilon, _GRADIENT_EPSILONS) + from_kinks
        return Ruling(distance.error > allowed, allowed)

    def of_update(self, epsilon: float) -> tuple[float, float]:
        """Return the shares of a weight, and of the change to it, by which the same gradients' updates may differ."""
        if self.tolerance is not None:
            return self.tolerance, 0.0
        return 2 * epsilon, self._own(epsilon, _UPDATE_EPSILONS)


def inherited(error: float) -> float:
    return max(MAGNIFIES * error, min(_MAGNIFIES_SMALL * error, _SMALL))


def is_half_precision(epsilon: float) -> bool:
    return epsilon > _HALF_PRECISION


def epsilon_of(*tensors: Tensor) -> float:
    """Return the epsilon of the coarsest dtype. Integers are exact."""
    return max((_epsilon(each.digest.dtype) for each in tensors if each.is_float), default=0.0)


@functools.cache
def _epsilon(dtype: str) -> float:
    if (kind := dtype_named(dtype)).isbuiltin == 1:
        return float(np.finfo(kind).eps)
    import ml_dtypes

    return float(ml_dtypes.finfo(kind).eps)  # type: ignore[no-untyped-call]
