"""The records of what ran in a step: an op, or a call of a compiled function."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ....schema.catalog import Line
from ....schema.moment import Moment

if TYPE_CHECKING:  # The journal can then be tested without importing TensorFlow.
    from ..graphs.annotations import OpContext
    from ..graphs.functions import Function, Key


@dataclass(slots=True, eq=False)
class RecordedOp:
    """An op that has run, eagerly or in a replay."""

    type: str
    inputs: Any
    outputs: Sequence[Any]
    context: "OpContext"
    where: Any  # Its op in a graph, or the user's code and line that ran it eagerly.
    thread: int = 0
    attributes: Any = None
    is_in_forward_pass: bool = False  # It ran in a model or under a tape, and is no gradient op.
    ends_pass: Moment | None = None  # It is the last record of this pass's backward ops.
    caller: tuple[Line, ...] = ()  # The stack that called its graph, if that is known.

    @property
    def results(self) -> Sequence[Any]:
        return self.outputs

    def replace_tensors(self, by_id: Mapping[int, Any]) -> None:
        self.inputs = _replaced(self.inputs, by_id)
        self.outputs = _replaced(self.outputs, by_id)


@dataclass(eq=False)
class RecordedCall:
    """A call of a compiled function, with what its variant has returned for a replay."""

    function: "Function"
    inputs: list[Any]
    outputs: list[Any]
    context: "OpContext"
    moment: Moment
    is_taped: bool = False
    exported: "dict[Key, Any]" = field(default_factory=dict)
    earlier: dict[int, Any] = field(default_factory=dict)  # What each variable held, by its argument's position.
    checked: "Sequence[Key]" = ()  # The exports that are losses or gradients.
    has_checked_losses: bool = False
    named: dict[str, Any] = field(default_factory=dict)  # The exports that the tab lists, if the call was not finite.
    error: weakref.ref[BaseException] | None = None
    # A call that raised exports nothing. This has what its unrepeatable ops gave, by function and node.
    effects: dict[Hashable, list[Any]] = field(default_factory=dict)
    ends_pass: Moment | None = None
    lost_output: Any = None  # It stands for a model's bad output, which only a replay can give again.

    @property
    def results(self) -> Sequence[Any]:
        return [*self.outputs, *self.exported.values()]

    @property
    def is_in_forward_pass(self) -> bool:
        is_forward = self.is_taped or self.context.in_model or "model" in self.function.roles
        return (is_forward and self.context.phase == "forward") or self.function.has_backward_pass or bool(self.error)

    def stand_in_for_output(self, tensor: Any) -> Any:
        self.lost_output = tensor
        return tensor

    def add_exports(self, tensors: "Mapping[Key, Any]") -> None:
        self.exported.update(tensors)

    def with_tensors(self, by_id: Mapping[int, Any]) -> "RecordedCall":
        """Return the same call with other tensors in the place of some."""
        exported = dict(zip(self.exported, _replaced(list(self.exported.values()), by_id), strict=True))
        effects = {key: _replaced(each, by_id) for key, each in self.effects.items()}
        return replace(self, inputs=_replaced(self.inputs, by_id), exported=exported, effects=effects)


Record = RecordedOp | RecordedCall


def _replaced(tensors: Sequence[Any], by_id: Mapping[int, Any]) -> list[Any]:
    return [by_id.get(id(each), each) for each in tensors]
