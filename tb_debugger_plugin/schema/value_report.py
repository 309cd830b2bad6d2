"""The form in which a program reports each value of a tensor."""

from msgspec import Struct

from ..tensors.libraries import OperandInfo
from ..tensors.packing import Packed
from ..tensors.summary import Summary
from .moment import Moment


class Report(Struct, frozen=True):
    """One value. A small one travels. A large one stays in the program, which answers for `handle` while paused."""

    name: str
    moment: Moment
    dtype: str
    shape: tuple[int, ...]
    summary: Summary | None = None
    value: Packed | None = None
    handle: int | None = None
    is_repeat: bool = False  # An earlier stop has reported this very value, by a handle that has expired.
    info: OperandInfo = OperandInfo()
