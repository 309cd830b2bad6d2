"""These are the things that the Health view measures and finds."""

from typing import Literal, TypeAlias

from msgspec import Struct

from ..tensors.summary import Summary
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
]


class LayerHealth(Struct, frozen=True):
    """This describes a layer's output in one sampled step."""

    name: str
    output: Summary
    activation: str = ""  # "relu", "tanh" or "sigmoid", if the layer ends in one.
    stuck: float | None = None  # The share of ReLU units that never fired, or of saturated outputs.


class WeightHealth(Struct, frozen=True):
    """This describes a trainable weight in one sampled step. Frozen ones are not measured."""

    name: str
    layer: str
    rank: int
    norm: float
    gradient_norm: float | None  # None if it got no gradient.
    update_norm: float | None  # None if its optimizer did not run in this step.


class HealthSample(Struct, frozen=True):
    """A sample holds all the measures of one step."""

    step: int
    layers: tuple[LayerHealth, ...]
    weights: tuple[WeightHealth, ...]


class Finding(Struct, frozen=True):
    """A finding is something suspicious that stops nothing, with a breakpoint that would stop at it."""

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
        """A later finding with the same key is the same one again."""
        return self.rule, self.tensor, self.line if self.rule == "unused_nonfinite" else None
