"""Summaries of consecutive values of a loss or of a gradient norm."""

from math import inf
from statistics import median_low
from typing import NamedTuple


class Block(NamedTuple):
    """The summary of consecutive values of one measure."""

    end: int  # How many values the history had seen when the block ended.
    lowest: float
    median: float
    highest: float
    peak: float  # The highest value of the whole run up to the block's end.


class Stretch:
    """The summary of consecutive blocks."""

    def __init__(self, blocks: list[Block]) -> None:
        ends, lows, medians, highs, peaks = zip(*blocks, strict=True)
        self.end: int = ends[-1]
        self.lowest: float = min(lows)
        self.usual: float = median_low(medians)
        self.highest: float = max(highs)
        self.peak: float = peaks[-1]
        # Multiples are taken from this level. For a loss that goes negative, it lies well below the lowest value.
        self.zero = zero = min(0.0, 2 * self.lowest)
        # Noise is measured within each block, so that a falling loss does not pass for a noisy one.
        pairs = zip(highs, medians, strict=True)
        self.noise: float = max([(high - zero) / (median - zero) if median > zero else inf for high, median in pairs])

    def times(self, factor: float, level: float) -> float:
        return self.zero + factor * (level - self.zero)
