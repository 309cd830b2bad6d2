"""Verdicts: what has been found of one tensor in both runs, with the evidence that a cause is worked out from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..saved.run_format import Role
from .rounding import Ruling, Upstream
from .tensors import Distance, Tensor


class Agreement(NamedTuple):
    """Whether something that went into a tensor still agreed."""

    distance: Distance
    differs: bool = False


@dataclass
class Verdict:
    """The finding on one tensor of both runs. `a` or `b` is None only for a gradient that one run lacks."""

    role: Role
    a: Tensor | None
    b: Tensor | None
    distance: Distance
    ruling: Ruling
    upstream: Upstream = Upstream()  # noqa: RUF009
    is_data: bool = False  # The program has not computed it from its model's outputs.
    given: Agreement | None = None  # Of a layer's input, or of the gradient that a weight was updated from.
    weights: Agreement | None = None  # Of a layer's weights, or of a weight ahead of its update.
    # A gradient is of these. A weight was these ahead of its update. An output came straight after these.
    sources: tuple[Tensor, Tensor] | None = None
    factor: float = 1.0  # B's gradient was multiplied by this, to make up for a loss scale.
    step: int = 0  # The place among the steps that are compared.
    part: int = 0  # The pass within that step.

    @property
    def error(self) -> float | None:
        """The relative error, or None where one run lacks the tensor or the two cannot be subtracted."""
        return self.distance.error if self.a and self.b and math.isfinite(self.distance.error) else None

    @property
    def subjects(self) -> tuple[Tensor, Tensor]:
        """Return what has the name and the line in each run. For a missing gradient, that is the tensor it is of."""
        sources = self.sources or (None, None)
        a, b = self.a or sources[0], self.b or sources[1]
        assert a and b
        return a, b


def is_reordered(a: Tensor, b: Tensor, distance: Distance, ruling: Ruling) -> bool:
    """Return whether two tensors of different shapes may well be the same one with its axes in another order."""
    has_same_norm = abs(a.digest.norm - b.digest.norm) <= ruling.allowed * distance.norm
    return ruling.differs and a.shape != b.shape and a.size == b.size and has_same_norm


def scales_by_layer(sizes: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the largest of each layer's sizes."""
    scales: dict[str, float] = {}
    for layer, size in sizes:
        scales[layer] = max(size, scales.get(layer, 0.0))
    return scales
