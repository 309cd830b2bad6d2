"""Breakpoints, plans, orders and stops, as plain data that either side can evaluate."""

import math
from typing import Literal, TypeAlias

from msgspec import Struct

from ..tensors.summary import Summary
from .catalog import Line, user_line
from .live import LiveOrder
from .moment import Moment
from .origin import Origin

Reason: TypeAlias = Literal[
    "step_start", "breakpoint", "condition", "reached", "pause", "call", "line", "nonfinite", "spike", "exception",
    "examined",
]  # fmt: skip
LINE_STEPS = ("step_over", "step_into", "step_out")


class Condition(Struct, frozen=True):
    """A test on a tensor's statistics, for Continue until."""

    measure: Literal["nan", "inf", "nonfinite", "min", "max", "range", "mean", "std"]
    above: bool = True
    threshold: float = 0.0

    @property
    def is_statistic(self) -> bool:
        return self.measure not in ("nan", "inf", "nonfinite")

    def explain(self, summary: Summary) -> str | None:
        """Return why the condition holds, or None if it does not. An Inf counts as a minimum or a maximum."""
        if not self.is_statistic:
            counts = {"NaN": summary.nan * (self.measure != "inf"), "Inf": summary.inf * (self.measure != "nan")}
            found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
            return f"{found} among {summary.size:,} elements" if found else None
        ends = [end for end in (summary.min, summary.max) if end is not None]
        ends += [-math.inf] * bool(summary.neg_inf) + [math.inf] * bool(summary.pos_inf)
        if not ends:
            return None
        low, high = min(ends), max(ends)
        values = {"min": low, "max": high, "range": high - low, "mean": summary.mean, "std": summary.std}
        value = values[self.measure]
        if value is None or not (value > self.threshold if self.above else value < self.threshold):
            return None
        return f"{self.measure} {value:.6g} is {'above' if self.above else 'below'} {self.threshold:g}"


class Breakpoint(Struct, frozen=True):
    """An action at a tensor or a line: `break` pauses, `watch` records, and `log` prints `message`."""

    tensor: str = ""
    action: Literal["break", "watch", "log"] = "break"
    condition: str = ""
    from_hit: int = 0  # Ignore the times that the condition holds before this one, counted from 1.
    message: str = ""  # An expression.
    file: str = ""  # With this it is on a line, and has no tensor.
    line: int = 0


class Plan(Struct, frozen=True):
    """How far to run. `to_step`, `to_tensor`, `until`, `examine` and `detach` run past breakpoints."""

    mode: Literal[
        "step", "pause", "continue", "step_over", "step_into", "step_out", "to_step", "to_tensor", "until", "detach",
        "examine",
    ]  # fmt: skip
    step: int = 0  # For `to_step`. For `examine`, the first step that is sure to be recorded from its start.
    tensors: tuple[str, ...] = ()  # For `to_tensor`, and for `until`, where none means all.
    condition: Condition | None = None  # For `until`. None runs until a fault stops the program.


class Orders(Struct, frozen=True):
    """Everything that the server asks of a program."""

    plan: Plan
    breakpoints: tuple[Breakpoint, ...] = ()
    until_nan: bool = False  # Stop when a NaN or Inf reaches the loss, a gradient or a weight.
    live: LiveOrder | None = None
    health: bool = False
    watches: tuple[str, ...] = ()  # The program only keeps them, for a TensorBoard that is restarted.
    on_exception: bool = False  # Stop at an exception that nothing catches.
    until_spike: bool = False  # Stop at a spike or a divergence too. It counts only beside `until_nan`.
    spike_sensitivity: float | None = None  # It overrides the program's own.


class Stop(Struct, frozen=True):
    """One pause of a program."""

    id: int
    reason: Reason
    step: int
    text: str
    tensor: str | None = None
    stack: tuple[Line, ...] = ()  # The calls that led here, outermost first. At a fault, they lead to its origin.
    origin: Origin | None = None
    editable: tuple[str, ...] = ()  # The tensors that Set value can change at this stop.
    batch: int | None = None  # The evaluation batch, while the program evaluates.
    part: int = 0  # The pass within the step.
    program_step: int | None = None  # The framework's own count, where that differs from `step`.
    next_step: int | None = None  # The step whose start comes next, which evaluation may stand just ahead of.
    saved: str = ""  # The program has saved this stop in that folder.
    can_step: bool = False  # In eager code, from where the program can go on line by line.
    refusals: dict[str, str] = {}  # By tensor, why an edit could not take effect here.
    # By the name of a weight's gradient, whether it is set, in a framework that keeps it with the weight.
    has_gradient: dict[str, bool] = {}

    @property
    def own_frame(self) -> int:
        """Return the place in `stack` of the frame that the stop is shown in, or -1 if there is none."""
        line = None if self.reason == "line" else user_line(self.stack)
        return max((place for place, each in enumerate(self.stack) if line in (each, None)), default=-1)

    @property
    def moment(self) -> Moment:
        return Moment(self.step, self.batch, self.part)
