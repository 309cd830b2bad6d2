"""The answer to a comparison as plain data. The terminal, the report and the tab all show it."""

from typing import Literal, TypeAlias

from msgspec import Struct

Phase: TypeAlias = Literal["initial", "input", "forward", "backward", "optimizer"]  # In the order of execution.
Cause: TypeAlias = Literal[
    "data", "starting-weights", "random-draw", "computation", "precision", "missing-gradient", "gradient", "update"
]


class Excerpt(Struct, frozen=True):
    """A line of a recorded source file, with a few of its neighbours."""

    file: str
    line: int
    first_line: int = 0  # The number of the first of `lines`.
    lines: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return "".join(self.lines[self.line - self.first_line :][:1]).strip()


class Side(Struct, frozen=True):
    """A tensor in one of the two runs."""

    step: int
    tensor: str
    op: str
    dtype: str  # Empty if this run lacks the tensor.
    shape: tuple[int, ...]
    source: Excerpt | None  # The innermost line of the user's.
    library_source: Excerpt | None  # A line of a library that the user's has led to.


class Difference(Struct, frozen=True):
    """The first difference that matters."""

    phase: Phase
    cause: Cause
    place: str  # The step, the phase and the tensor.
    sentence: str
    facts: tuple[str, ...]  # Its size, what still agreed, and whatever else points to the cause.
    error: float | None  # None where the tensors cannot be subtracted.
    a: Side
    b: Side


class OtherDifference(Struct, frozen=True):
    """One more way in which the runs differ."""

    title: str
    lines: tuple[str, ...]
    is_patch: bool = False  # The lines are a unified diff.


class Outcome(Struct, frozen=True):
    """All that `tb-debugger diff` prints."""

    first: Difference | None
    is_identical: bool  # Every tensor that was compared is bit-identical.
    headline: str  # Empty if there is a first difference.
    summary: str  # What was compared.
    notices: tuple[str, ...]
    sections: tuple[OtherDifference, ...]
