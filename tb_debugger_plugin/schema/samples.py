"""One value of one tensor, as a program reports it."""

from msgspec import Struct

from ..tensors.packing import Packed
from ..tensors.summary import Summary


class Report(Struct, frozen=True):
    """A small value travels. A large one stays in the program, which answers for `handle` while paused."""

    name: str
    step: int
    dtype: str
    shape: tuple[int, ...]
    summary: Summary | None = None
    value: Packed | None = None
    handle: int | None = None
