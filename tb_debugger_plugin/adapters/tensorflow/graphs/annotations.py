"""This holds what is learnt while a `tf.function` is traced. The graph itself is left as it would be."""

import bisect
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ....agent.call_names import CallNames
from ....agent.values import Value
from ....schema.catalog import Line, TensorInfo
from ....schema.origin import Phase
from ...common.op_graph import OpGraph
from .. import private

_ATTRIBUTE = "_tb_debugger_annotations"
_MOST_OPS = 5_000


class Setting(NamedTuple):
    """A setting says where in a step an op runs."""

    phase: Phase = "forward"
    layer: str = ""
    in_model: bool = False
    forward: Any = None  # In the backward phase, the op that is being differentiated.


@dataclass(frozen=True)
class Slot:
    """A slot is a named value in a graph: one tensor, or the parts of a sparse gradient."""

    info: TensorInfo
    tensors: tuple[Any, ...]
    derive: Callable[[list[Value]], Value] | None = None  # It gives a layer's input, or attention weights.


@dataclass(frozen=True, eq=False)
class TapPoint:
    """A tap point is a place in a graph where a variant can call the debugger, or return tensors to it.

    A tape's result is `computed` if an optimizer will take it, else `gradients`. `activation` is for Health.
    """

    role: Literal["model", "tensor", "activation", "computed", "gradients", "update", "breakpoint", "line", "step"]
    position: int  # It comes after the op at this position.
    slots: tuple[Slot, ...] = ()
    stack: tuple[Line, ...] = ()  # These are the frames inside the function.
    optimizer: weakref.ref[Any] | None = None
    weights: tuple[str, ...] = ()
    scale: Callable[[], float] | None = None
    is_first_replica: bool = True
    is_shared: bool = False  # The gradients of other replicas will be added to these.
    is_accumulating: Callable[[], bool] | None = None
    model: str = ""

    @property
    def tensors(self) -> list[Any]:
        return [tensor for slot in self.slots for tensor in slot.tensors]

    @property
    def is_loss(self) -> bool:
        return self.role == "tensor" and self.slots[0].info.kind == "loss"

    @property
    def is_checked(self) -> bool:
        """Says whether Run until NaN looks at its tensors, which are a loss or the gradients of weights."""
        return self.role in ("update", "gradients") or self.is_loss


@dataclass
class Annotations:
    """These are the tap points and the settings of one graph."""

    points: list[TapPoint] = field(default_factory=list)
    infos: dict[str, list[TensorInfo]] = field(default_factory=dict)  # By the graph's name for the tensor.
    losses: list[Any] = field(default_factory=list)  # These are the results of Keras's loss functions.
    calls: CallNames = field(default_factory=CallNames)
    functions: dict[str, Any] = field(default_factory=dict)  # What has been worked out for each compiled form.
    lost_edits: dict[str, str] = field(default_factory=dict)  # By tensor, why an edit would change nothing.
    _positions: list[int] = field(default_factory=list)
    _settings: list[Setting] = field(default_factory=list)

    def enter(self, position: int, setting: Setting) -> None:
        self._positions.append(position)
        self._settings.append(setting)

    def setting_of(self, op: Any) -> Setting:
        return self.setting_at(private.position_of(op), Setting())

    def setting_at(self, position: int, outer: Setting) -> Setting:
        """`outer` is that of the op that calls this graph, which holds where the graph says nothing."""
        place = bisect.bisect_left(self._positions, position)
        own = self._settings[place - 1] if place else Setting()
        phase = outer.phase if own.phase == "forward" else own.phase
        return Setting(phase, own.layer or outer.layer, own.in_model or outer.in_model, own.forward or outer.forward)


def annotations_of(graph: Any) -> Annotations:
    """They hang on the graph, which they refer to, so that both are collected together."""
    annotations: Annotations | None = getattr(graph, _ATTRIBUTE, None)
    if annotations is None:
        annotations = Annotations()
        setattr(graph, _ATTRIBUTE, annotations)
    return annotations


def layers_among(infos: Iterable[TensorInfo]) -> list[str]:
    return [info.name for info in infos if info.kind == "activation"]


OPS = OpGraph(
    lambda tensor: tensor.op.type,
    lambda tensor: tensor.op.inputs,
    lambda tensor: layers_among(annotations_of(tensor.graph).infos.get(tensor.name, ())),
)


def named_inputs(
    tensor: Any, name_of: Callable[[Any], str | None], inputs_of: Callable[[Any], Iterable[Any]]
) -> list[str]:
    """The nearest named tensors that this one is computed from."""
    names, pending = [], [tensor]
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OPS:
        if id(each := pending.pop()) not in seen:
            seen[id(each)] = each
            if name := name_of(each):
                names.append(name)
            else:
                pending += reversed(list(inputs_of(each)))
    return names
