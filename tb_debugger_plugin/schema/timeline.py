"""A whole run's loss, gradient norm and learning rate, in a bounded number of spans.

Saved stops hold these structs, so a field keeps its name and its meaning, and a new one has a default.
"""

from typing import Literal

from msgspec import Struct

from .origin import RecentStep

MOST_MARKS = 500


class Levels(Struct, frozen=True, gc=False):
    """The range and the mean of one measure, over the updates of a span that had it."""

    low: float
    mean: float
    high: float
    peak_step: int  # The step at which it was highest.
    count: int


class StepSpan(Struct, frozen=True, gc=False):
    """Some updates in a row, summed up."""

    first_step: int
    last_step: int
    updates: int
    loss: Levels | None
    gradient_norm: Levels | None
    learning_rate: Levels | None


class Mark(Struct, frozen=True):
    """Something that happened at a step."""

    step: int
    kind: Literal["stop", "skip", "finding"]
    text: str


class Timeline(Struct, frozen=True):
    """The course of the updates that were checked, oldest first."""

    spans: tuple[StepSpan, ...] = ()
    recent: tuple[RecentStep, ...] = ()  # The latest updates are here one by one, as well as in the spans.
    marks: tuple[Mark, ...] = ()
    dropped_marks: int = 0
