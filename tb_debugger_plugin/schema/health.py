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
    "sees_future",
    "mixes_examples",
    "sees_padding",
    "random_in_eval",
    "nothing_trained",
    "discarded_gradients",
    "rate_collapsed",
    "rounded_updates",
    "checkpoint_not_loaded",
    "first_loss",
    "repeated_batches",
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


class LeakMap(Struct, frozen=True):
    """How much each part of a model's output changes when one part of its input does. A part is a run of indices."""

    unit: Literal["position", "example"]
    inputs: tuple[int, ...]  # Where each part begins, and then where the last ends.
    outputs: tuple[int, ...]  # The same. It is empty if the output is pooled, and so is a single part.
    changes: tuple[tuple[float, ...], ...]  # Relative to the output's size, by its part and then by the input's.
    forbidden: tuple[tuple[bool, ...], ...]  # These would be 0 in a healthy model.


class Examined(Struct, frozen=True):
    """What one experiment has come to. With `found` there is a finding, which has the evidence."""

    rule: Rule
    outcome: Literal["found", "passed", "not_applicable", "not_examined"]
    text: str = ""  # What was tried, or why nothing was. It begins in lower case, and has no full stop.


class Checklist(Struct, frozen=True):
    """What the experiments have come to on one step's pass."""

    step: int
    results: tuple[Examined, ...]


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
    remedy: str = ""
    leak: LeakMap | None = None

    @property
    def key(self) -> tuple[Rule, str, Line | None]:
        """The finding's identity: a later finding with the same key is the same one again."""
        tensor = "" if self.rule in _NAMING_THE_WORST else self.tensor
        return self.rule, tensor, self.line if self.rule == "unused_nonfinite" else None

    @property
    def is_event(self) -> bool:
        """Whether the finding is counted. Any other is a state, which was first seen at its `step`."""
        return self.rule in ("unused_nonfinite", "spike")
