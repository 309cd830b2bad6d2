"""These are the records of what ran in a step: an op, a call of a compiled function, and a tensor that was let go."""

from dataclasses import dataclass, field
from typing import Any

from ....agent.values import Flaws, Value
from ....schema.moment import Moment
from .. import private
from ..graphs.annotations import Setting
from ..graphs.functions import Function, Key
from ..values import TensorValue, has_numbers


@dataclass(slots=True, eq=False)
class Executed:
    """This op has run. `where` is its graph op, or the code and line of the user's that ran it eagerly."""

    type: str
    inputs: Any
    outputs: Any
    setting: Setting
    where: Any
    thread: int = 0


@dataclass(eq=False)
class Called:
    """This call of a compiled function has run."""

    function: Function
    inputs: list[Any]
    outputs: list[Any]
    setting: Setting
    moment: Moment
    is_running: bool = False  # Python has not returned from the call yet, so its stack can still be read.
    is_judged: bool = False  # Its losses have been looked at.
    has_raised: bool = False
    named: dict[str, Any] = field(default_factory=dict)  # These are the exported tensors that have a name.
    exported: dict[Key, Any] = field(default_factory=dict)
    earlier: dict[int, Any] = field(default_factory=dict)  # What each variable held, by its argument's position.


@dataclass(eq=False)
class Dropped:
    """This stands in an entry for a tensor whose memory has been freed."""

    dtype: Any
    flaws: Flaws


def flaws_of(tensor: Any) -> Flaws:
    if isinstance(tensor, private.EagerTensor):
        return TensorValue(tensor).flaws() if tensor.dtype.is_floating or tensor.dtype.is_complex else Flaws()
    return tensor.flaws if isinstance(tensor, Dropped) else Flaws()


def numbers_of(tensor: Any) -> Value | None:
    """Gives None if it has none, or none any more."""
    return TensorValue(tensor) if isinstance(tensor, private.EagerTensor) and has_numbers(tensor.dtype) else None
