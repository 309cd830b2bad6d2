"""These are the records of what ran in a step: an op, a call of a compiled function, and a tensor that was let go."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
    attributes: Any = None
    is_in_forward_pass: bool = False  # It ran in a model or under a tape, and is no gradient op.
    ends_pass: Moment | None = None  # It is the last entry of this pass's backward ops.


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
    error: weakref.ref[BaseException] | None = None  # The call has raised this.
    named: dict[str, Any] = field(default_factory=dict)  # These are the exported tensors that have a name.
    exported: dict[Key, Any] = field(default_factory=dict)
    earlier: dict[int, Any] = field(default_factory=dict)  # What each variable held, by its argument's position.
    checked: Sequence[Key] = ()  # These exports are its losses and gradients.
    # A call that raised exports nothing. This has what its unrepeatable ops gave, by function and node.
    effects: dict[Hashable, list[Any]] = field(default_factory=dict)
    is_taped: bool = False
    ends_pass: Moment | None = None

    def with_tensors(self, changed: Mapping[int, Any]) -> "Called":
        """Gives the same call with other tensors in the place of some, which are known by their ids."""

        def new(tensor: Any) -> Any:
            return changed.get(id(tensor), tensor)

        exported = {key: new(each) for key, each in self.exported.items()}
        effects = {key: list(map(new, each)) for key, each in self.effects.items()}
        return replace(self, inputs=list(map(new, self.inputs)), exported=exported, effects=effects)

    @property
    def has_raised(self) -> bool:
        return self.error is not None

    @property
    def is_in_forward_pass(self) -> bool:
        is_forward = self.is_taped or self.setting.in_model or "model" in self.function.roles
        return (is_forward and self.setting.phase == "forward") or self.function.has_backward_pass or self.has_raised


@dataclass(eq=False)
class Dropped:
    """This stands in an entry for a tensor whose memory has been freed."""

    dtype: Any
    flaws: Flaws
    shape: tuple[int, ...] = ()


def flaws_of(tensor: Any) -> Flaws:
    if isinstance(tensor, private.EagerTensor):
        return TensorValue(tensor).flaws() if tensor.dtype.is_floating or tensor.dtype.is_complex else Flaws()
    return tensor.flaws if isinstance(tensor, Dropped) else Flaws()


def numbers_of(tensor: Any) -> Value | None:
    """Gives None if it has none, or none any more."""
    return TensorValue(tensor) if isinstance(tensor, private.EagerTensor) and has_numbers(tensor.dtype) else None
