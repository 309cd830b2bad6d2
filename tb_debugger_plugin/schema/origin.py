"""The account of a fault: where a NaN or an Inf was born, what is behind a spike, or where an exception was raised.

Saved stops hold these structs, so a field keeps its name and its meaning, and a new one has a default.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from .catalog import Line

Phase: TypeAlias = Literal["forward", "backward", "optimizer", "input"]
FaultKind: TypeAlias = Literal["nonfinite", "spike", "exception"]


class ChainOp(Struct, frozen=True):
    """One op on the way from the origin to what it reached."""

    op: str
    phase: Phase
    file: str | None
    line: int | None
    layer: str = ""
    library: Line | None = None  # The line inside a library that the user's own line led to.


class Operand(Struct, frozen=True):
    """An input or the output of the origin op. Its value is the tensor called `name`."""

    name: str
    description: str
    first_bad: tuple[int, ...] | None = None  # The element to open the viewer at.
    overwritten: bool = False  # An in-place op has changed it since the origin op ran.
    has_value: bool = True
    label: str = ""  # What the program calls it, such as `self.weight` or "the output of fc".


class Example(Struct, frozen=True):
    """One row of the batch."""

    row: int
    index: int | None = None  # Its index in the data set, if that is known.


class Examples(Struct, frozen=True):
    """The examples behind a fault. Where there are none, `text` says why."""

    text: str
    worst_first: tuple[Example, ...] = ()
    part: int = 0  # They were in this pass of the step.
    tensor: str = ""  # The tensor of the batch that shows them best.
    axis: int = 0  # Its rows lie along this axis.
    labels: str = ""  # The tensor with their labels, along its first axis.


class RecentStep(Struct, frozen=True, gc=False):
    """The numbers of one update ahead of the stop. One that is unknown or not finite is None."""

    step: int
    loss: float | None
    gradient_norm: float | None
    learning_rate: float | None


class SpikeFacts(Struct, frozen=True):
    """How far a run has left its course, and what was found out about that."""

    shape: Literal["sudden", "gradual"]
    measure: Literal["loss", "gradient_norm"]
    value: float
    usual: float
    highest: float  # The most that the measure had shown lately.
    since: int  # The step at which it left its usual range.
    blame: Literal["data", "weights", "unknown"] = "unknown"
    verdict: str = ""  # The evidence for `blame`.
    tensor: str = ""  # The input or output that left its usual range first.
    tensor_since: int | None = None
    layers: str = ""  # The same in a sentence.
    updates: str = ""  # What the learning rate and the update-to-weight ratio did.

    @property
    def headline(self) -> str:
        measure = "Loss" if self.measure == "loss" else "Gradient norm"
        return f"{measure} {'spiked' if self.shape == 'sudden' else 'diverged'} to {self.value:.4g}"


class Origin(Struct, frozen=True):
    """All that the user is told about a fault."""

    born: str  # "NaN", "+Inf" or "-Inf". It is empty for a spike, and for an exception, whose class is the chain's op.
    chain: tuple[ChainOp, ...]  # From the origin op to what it reached.
    reached: str  # "loss", the name of a gradient or a weight, or what else came of it.
    cause: str
    bad: int
    size: int
    inputs: tuple[Operand, ...] = ()
    output: Operand | None = None
    stack: tuple[Line, ...] = ()
    weights_changed: bool = False
    can_skip: bool = True
    rank: int | None = None
    received: bool = False  # Born on another rank, and came through a collective op.
    caveat: str = ""  # Why this may not be the true origin.
    remedy: str = ""
    ended_in: str = ""  # The program has died of it, with an exception of this class.
    kind: FaultKind = "nonfinite"
    examples: Examples | None = None
    traceback: str = ""  # An exception's, as Python prints it.
    spike: SpikeFacts | None = None
    is_inference: bool = False  # No update is at stake: a model was only run.

    @property
    def headline(self) -> str:
        first = self.chain[0]
        if self.spike:
            return "Spike on another rank" if self.received else self.spike.headline
        if self.kind == "exception":
            return f"{first.op} in {first.layer}" if first.layer not in ("", "output") else first.op
        if self.received:
            return f"{self.born} came from another rank"
        return f"{self.born} came in from outside" if first.op == "input" else f"{self.born} born in {first.op}"
