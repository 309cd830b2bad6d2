"""The rule `rounded_updates`: most elements of 16-bit weights are too large for any update to move them.

Rounding to nearest leaves a sharp edge: no element above some size ever moves. Sparse gradients and stochastic rounding
move few elements too, but of every size. With Kahan summation, master weights or a warm-up, the edge keeps rising.
"""

import numpy as np

from ...schema.catalog import AFTER_UPDATE, Line
from ...schema.control import Breakpoint
from ...schema.health import Finding
from ..values import Value

_MOST_LOST = 0.6  # A run is healthy for good once an update has lost no more, though its rate may anneal later.
_FEWEST_STEPS = 8
_RISE = 1.5  # The share rises by more while a run gets `_FEWEST_STEPS` times as old, if what is lost is carried over.
_MOST_ELEMENTS = 1 << 14
_REMEDY = "Keep the weights in float32 and compute in mixed precision, or use Kahan summation or stochastic rounding."


class Rounding:
    """Finds each 16-bit weight's edge in a sampled update, and judges them together by their sizes."""

    def __init__(self) -> None:
        self.is_healthy = False
        self._shares: list[tuple[int, float]] = []  # The age of each sample that set a record, and its movable share.
        self._measured: list[tuple[int, float, str, Line | None]] = []

    @property
    def why_open(self) -> str:
        return "the updates that 16-bit weights keep were still growing" if self._shares and not self.is_healthy else ""

    def measure(self, before: Value, after: Value, size: int, line: Line | None) -> None:
        """Measure the same elements of a weight, which has `size` in all, on both sides of an update."""
        old, new = (_few(each).numpy().astype(np.float32) for each in (before, after))
        edge = np.abs(old[old != new]).max(initial=-1)
        self._measured.append((size, float(np.mean(np.abs(old) <= edge)), before.dtype, line))

    def symptom(self, step: int, age: int, total: int) -> Finding | None:
        """Judge what has been measured since the last call. The update was of `total` elements, of any dtype."""
        measured, self._measured = self._measured, []
        if not measured:
            return None
        narrow, moved = sum(size for size, *_ in measured), sum(size * share for size, share, *_ in measured)
        if not self._shares or moved / narrow > self._shares[-1][1]:
            self._shares.append((age, moved / narrow))
        lost = (narrow - moved) / total
        self.is_healthy = lost <= _MOST_LOST
        early = max((share for then, share in self._shares if then <= age // _FEWEST_STEPS), default=0)
        if self.is_healthy or age < _FEWEST_STEPS or self._shares[-1][1] > _RISE * early:
            return None
        *_, dtype, line = max(measured, key=lambda each: each[0] * (1 - each[1]))
        text = f"{dtype} rounds away {lost:.1%} of each update: that share of the {total:,} trained parameters is stuck"
        # If not even a zero moves, the optimizer's own arithmetic has lost the step, as Keras's Adam does in bfloat16.
        text += ", since the step is less than half the gap to the next number." if moved else "."
        return Finding("rounded_updates", AFTER_UPDATE, text, step, line, Breakpoint(AFTER_UPDATE), remedy=_REMEDY)


def _few(value: Value) -> Value:
    """Thin a flat weight, as FSDP's is. Others come thinned."""
    return value.every(value.shape[0] // _MOST_ELEMENTS or 1, 0) if len(value.shape) == 1 else value
