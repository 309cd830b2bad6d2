"""A timeline is a whole run's loss, gradient norm and learning rate, in a bounded number of spans.

Saved stops hold these structs, so a field keeps its name and its meaning, and a new one has a default.
"""

from typing import Literal

from msgspec import Struct

from .origin import RecentStep

MOST_MARKS = 500


class Levels(Struct, frozen=True, gc=False):
    """This describes one measure over the updates of a span that had it."""

    low: float
    mean: float
    high: float
    peak_step: int  # It was highest at this step.
    count: int


class StepSpan(Struct, frozen=True, gc=False):
    """A span stands for some updates in a row."""

    first_step: int
    last_step: int
    updates: int
    loss: Levels | None
    gradient_norm: Levels | None
    learning_rate: Levels | None


class Mark(Struct, frozen=True):
    """A mark is something that happened at a step."""

    step: int
    kind: Literal["stop", "skip", "finding"]
    text: str


class Timeline(Struct, frozen=True):
    """It covers the updates that were checked, oldest first."""

    spans: tuple[StepSpan, ...] = ()
    recent: tuple[RecentStep, ...] = ()  # The latest updates are here one by one, as well as in the spans.
    marks: tuple[Mark, ...] = ()
    dropped_marks: int = 0
