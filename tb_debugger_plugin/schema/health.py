"""What the Health view measures and finds."""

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
]


class LayerHealth(Struct, frozen=True):
    name: str
    output: Summary
    activation: str = ""  # "relu", "tanh" or "sigmoid", if the layer ends in one.
    stuck: float | None = None  # The share of ReLU units that never fired, or of saturated outputs.


class WeightHealth(Struct, frozen=True):
    """A trainable weight. Frozen ones are not measured."""

    name: str
    layer: str
    rank: int
    norm: float
    gradient_norm: float | None  # None if it got no gradient.
    update_norm: float | None  # None if its optimizer did not run in this step.


class HealthSample(Struct, frozen=True):
    step: int
    layers: tuple[LayerHealth, ...]
    weights: tuple[WeightHealth, ...]


class Finding(Struct, frozen=True):
    rule: Rule
    tensor: str  # The layer or weight at fault; "loss" or "step.start" if there is none.
    text: str
    step: int
    line: Line | None
    breakpoint: Breakpoint
