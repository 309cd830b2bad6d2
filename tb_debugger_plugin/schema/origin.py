"""This describes where a NaN or an Inf was born."""

from typing import Literal, TypeAlias

from msgspec import Struct

from .catalog import Line

Phase: TypeAlias = Literal["forward", "backward", "optimizer", "input"]


class ChainOp(Struct, frozen=True):
    """This is one op on the way from the origin to what it reached."""

    op: str
    phase: Phase
    file: str | None
    line: int | None
    layer: str = ""
    library: Line | None = None  # This is the line inside a library that the user's own line led to.


class Operand(Struct, frozen=True):
    """An operand is an input or the output of the origin op. Its value is the tensor called `name`."""

    name: str
    description: str
    first_bad: tuple[int, ...] | None = None  # The element to open the viewer at.
    overwritten: bool = False  # An in-place op has changed it since the origin op ran.
    has_value: bool = True


class Origin(Struct, frozen=True):
    """An origin is all that the user is told about a fault."""

    born: str  # "NaN", "+Inf" or "-Inf".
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
    received: bool = False  # It was born on another rank, and came through a collective op.
    caveat: str = ""  # Why this may not be the true origin.
    remedy: str = ""
    ended_in: str = ""  # The program has died of it, with an exception of this class.

    @property
    def headline(self) -> str:
        first = self.chain[0]
        if self.received:
            return f"{self.born} came from another rank"
        return f"{self.born} came in from outside" if first.op == "input" else f"{self.born} born in {first.op}"
