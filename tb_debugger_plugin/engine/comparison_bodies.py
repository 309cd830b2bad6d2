"""The requests and replies with which the tab compares two run recordings."""

from msgspec import Struct

from ..comparison.result import Outcome, Phase, Side
from ..tensors.packing import Packed


class RunRow(Struct, frozen=True):
    """A run recording that was found."""

    id: str
    place: str  # Its folder, from the log directory.
    time: float = 0  # In seconds since 1970.
    command: str = ""
    first_step: int = 0
    steps: int = 0
    problem: str = ""  # Why it cannot be opened.


class RunChoice(Struct, frozen=True, forbid_unknown_fields=True):
    """The two recordings to compare, by their ids."""

    a: str
    b: str
    tolerance: float | None = None


class ComparedCell(Struct, gc=False):
    """One tensor in one step."""

    id: int
    error: float | None  # Null where one run lacks the tensor, or the two cannot be subtracted.


class ComparedRow(Struct):
    """One tensor, by its name in B."""

    name: str
    phase: Phase
    part: int  # The pass within the step.
    cells: list[ComparedCell | None]  # There is one for each step.


class Comparison(Struct):
    """The answer of `tb-debugger diff`, and every tensor's error."""

    outcome: Outcome
    steps: list[int]  # B's numbers.
    rows: list[ComparedRow]  # In execution order.
    first: int | None  # The cell of the first difference.


class CellRequest(Struct, forbid_unknown_fields=True):
    """A request for the two tensors behind a cell."""

    runs: RunChoice
    cell: int


class ComparedPicture(Struct):
    """A part of a tensor as a matrix, whose columns are its last axis."""

    values: Packed  # float64 [rows, columns].
    places: Packed  # The flat index of each value in the tensor.
    shape: tuple[int, ...]


class ComparedTensors(Struct):
    """One tensor of both runs. A picture is null where there is nothing to draw."""

    place: str
    facts: tuple[str, ...]
    a: Side
    b: Side
    picture_a: ComparedPicture | None
    picture_b: ComparedPicture | None
    difference: ComparedPicture | None  # B's minus A's.
    note: str  # Which elements the pictures leave out.
