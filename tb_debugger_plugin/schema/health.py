"""The things that the Health view measures and finds."""

import math
from typing import Literal, TypeAlias

from msgspec import Struct

from .catalog import Line
from .control import Breakpoint

Rule: TypeAlias = Literal[
    "dead_relu",
    "saturated",
    "vanishing_gradient",
    "exploding_gradient",
    "no_gradient",
    "never_changes",
    "broadcast_loss",
    "growing_graph",
    "retracing",
    "unused_nonfinite",
    "stale_gradients",
    "double_softmax",
    "eval_mode",
    "ranks_differ",
    "spike",
    "nonfinite_state",
]
MOST_FINDINGS = 500
_NAMING_THE_WORST = ("vanishing_gradient", "exploding_gradient", "ranks_differ")


class LayerHealth(Struct, frozen=True):
    """The measures of a layer's output in one sampled step."""

    name: str
    scale: float  # Its root mean square, which is not finite if an element is not.
    zeros: float | None = None  # Their share, after the layer's ReLU if it has one.
    activation: str = ""  # "relu", "tanh" or "sigmoid", if one follows the layer or ends it.
    stuck: float | None = None  # The share of ReLU units that never fired, or of saturated outputs.
    rows: int = 0  # Each unit had so many values.


class WeightHealth(Struct, frozen=True):
    """The measures of a trainable weight in one sampled step. Frozen ones are not measured."""

    name: str
    layer: str
    rank: int
    size: int
    norm: float
    gradient_norm: float | None  # None if it got no gradient.
    update_norm: float | None  # None if its optimizer did not run in this step.
    is_optimized: bool

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size or 1)


class HealthSample(Struct, frozen=True):
    """All the measures of one step."""

    step: int
    layers: tuple[LayerHealth, ...]
    weights: tuple[WeightHealth, ...]


class Finding(Struct, frozen=True):
    """Something suspicious that stops nothing, with a breakpoint that would stop at it."""

    rule: Rule
    tensor: str  # The layer or weight at fault; "loss" or "step.start" if there is none.
    text: str
    step: int
    line: Line | None
    breakpoint: Breakpoint
    count: int = 1
    layer: str = ""

    @property
    def key(self) -> tuple[Rule, str, Line | None]:
        """The finding's identity: a later finding with the same key is the same one again."""
        tensor = "" if self.rule in _NAMING_THE_WORST else self.tensor
        return self.rule, tensor, self.line if self.rule == "unused_nonfinite" else None

    @property
    def is_event(self) -> bool:
        """Whether the finding is counted. Any other is a state, which was first seen at its `step`."""
        return self.rule in ("unused_nonfinite", "spike")
