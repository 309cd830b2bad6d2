"""What is learnt while a `tf.function` is traced. The graph itself is left as it would be.

Annotations are kept beside their graph, and refer to it only weakly. So a detach has nothing to take off the graph, and
a later attachment need not trace the function again.
"""

import bisect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import tensorflow as tf
from msgspec import structs

from ....agent.call_names import CallNames
from ....agent.containers import mapped
from ....agent.contract import Nesting
from ....agent.values import Value
from ....schema.catalog import Line, TensorInfo
from ....schema.origin import Phase
from ...common.identity import IdentityMap
from ...common.op_graph import OpGraph
from .. import private

_MOST_OPS = 5_000
_REPEATED = re.compile(r"^(.*)@(\d+)")


class OpContext(NamedTuple):
    """Where in a step an op runs."""

    phase: Phase = "forward"
    layer: str = ""
    in_model: bool = False
    forward: Any = None  # In the backward phase, the op that is being differentiated.


PLAIN = OpContext()  # Outside any layer, gradient and optimizer.


class Symbol:
    """A named value in a graph: one tensor, or the parts of a sparse gradient."""

    def __init__(
        self, info: TensorInfo, tensors: Iterable[Any], derive: Callable[[list[Value]], Value] | None = None
    ) -> None:
        """`derive` gives a layer's input, or attention weights."""
        self.info, self.name, self.derive = info, info.name, derive
        self._tensors = [weakref.ref(each) for each in tensors]

    @property
    def tensors(self) -> list[Any]:
        return [each() for each in self._tensors]


@dataclass(frozen=True, eq=False)
class TapPoint:
    """A place in a graph where a variant can call the debugger, or return tensors to it.

    A tape's result is `computed` if an optimizer will take it, else `gradients`. `activation` is for Health.
    """

    role: Literal["model", "tensor", "activation", "computed", "gradients", "update", "breakpoint", "line", "step"]
    position: int  # It comes after the op at this position.
    symbols: tuple[Symbol, ...] = ()
    stack: tuple[Line, ...] = ()  # The frames inside the function.
    optimizer: weakref.ref[Any] | None = None
    weights: tuple[str, ...] = ()
    scale: Callable[[], float] | None = None
    is_first_replica: bool = True
    is_shared: bool = False  # The gradients of other replicas will be added to these.
    is_accumulating: Callable[[], bool] | None = None
    model: str = ""

    @property
    def tensors(self) -> list[Any]:
        return [tensor for symbol in self.symbols for tensor in symbol.tensors]

    @property
    def is_loss(self) -> bool:
        return self.role == "tensor" and self.symbols[0].info.kind == "loss"

    @property
    def is_checked(self) -> bool:
        """Whether Run until NaN looks at its tensors, which are a loss or the gradients of weights."""
        return self.role in ("update", "gradients") or self.is_loss


class StepEnd(NamedTuple):
    """A place in a graph at which a step has ended."""

    position: int
    points: int  # So many come ahead of it.
    calls: Mapping[str, int]
    leader: int | None  # The id of the optimizer whose updates end the steps.


class Annotations:
    """The tap points of one graph, and the contexts of its ops."""

    def __init__(self) -> None:
        self.points: list[TapPoint] = []
        self.infos: dict[str, list[TensorInfo]] = {}  # By the graph's name for the tensor.
        self.calls = CallNames()
        self.step_ends: list[StepEnd] = []  # Only those that another step follows.
        # The stand-ins for the seeded ops of each compiled form. Their counts go on from one attachment to the next.
        self.seeded_ops: dict[bytes, Mapping[tuple[str, ...], Callable[..., Any]]] = {}
        self._last_end: StepEnd | None = None
        self.outputs: list[str] = []  # The graph's names for the floating-point outputs of its models.
        self.model_calls: list[
            tuple[weakref.ref[Any], Any]
        ] = []  # With their arguments, whose tensors are held weakly.
        self._losses: list[weakref.ref[Any]] = []
        self._contexts: list[tuple[int, OpContext]] = [(-1, PLAIN)]  # Each holds for the ops after its position.

    def add(self, point: TapPoint) -> None:
        self.points.append(point)
        if point.role == "tensor" and not (symbol := point.symbols[0]).derive:
            self.infos.setdefault(symbol.tensors[0].name, []).append(symbol.info)

    def end_step(self, position: int, optimizer: object | None) -> None:
        """Note the end of an update or, without an optimizer, a `tbdbg.step`."""
        last, own = self._last_end, None if optimizer is None else id(optimizer)
        leader = last.leader if last else own
        if last and own == leader:
            if any(point.role in ("computed", "gradients") for point in self.points[last.points :]):
                self.step_ends.append(last)
                self._count_calls_from(last)
        elif own not in (None, leader):
            return
        self._last_end = StepEnd(position, len(self.points), dict(self.calls.counts), leader)

    def _count_calls_from(self, end: StepEnd) -> None:
        """Rename the tensors since, whose calls were taken for further ones of the step before."""

        def renumbered(match: re.Match[str]) -> str:
            count = int(match[2]) - end.calls.get(match[1], 0)
            return match[1] if count <= 1 else f"{match[1]}@{count}"

        def renamed(name: str) -> str:
            return _REPEATED.sub(renumbered, name)

        infos = {}
        for symbol in (each for point in self.points[end.points :] for each in point.symbols):
            old, symbol.name = symbol.info, renamed(symbol.name)
            links = {"inputs": tuple(map(renamed, old.inputs)), "same_as": renamed(old.same_as)}
            symbol.info = infos[id(old)] = structs.replace(old, name=symbol.name, **links)
        self.infos = {key: [infos.get(id(each), each) for each in known] for key, known in self.infos.items()}
        self.calls.counts = {layer: count - end.calls.get(layer, 0) for layer, count in self.calls.counts.items()}

    def add_outputs(self, tensors: Iterable[Any]) -> None:
        self.outputs += [each.name for each in tensors if tf.is_symbolic_tensor(each) and each.dtype.is_floating]

    def add_model_call(self, model: Any, arguments: Any) -> None:
        self.model_calls.append((weakref.ref(model), mapped(arguments, tf.is_tensor, lambda _, it: weakref.ref(it))))

    def add_loss(self, loss: Any) -> None:
        self._losses.append(weakref.ref(loss))

    @property
    def losses(self) -> list[Any]:
        """The results of Keras's loss functions."""
        return [each() for each in self._losses]

    def enter(self, position: int, context: OpContext) -> None:
        forward = weakref.ref(context.forward) if isinstance(context.forward, tf.Operation) else None
        self._contexts.append((position, context._replace(forward=forward)))

    def context_at(self, position: int, outer: OpContext) -> OpContext:
        """Return the context here. Where the graph says nothing, that of the `outer` op that calls it holds."""
        _, own = self._contexts[bisect.bisect_left(self._contexts, (position,)) - 1]
        phase = outer.phase if own.phase == "forward" else own.phase
        forward = (own.forward and own.forward()) or outer.forward
        return OpContext(phase, own.layer or outer.layer, own.in_model or outer.in_model, forward)


_annotations: IdentityMap[Annotations] = IdentityMap()


def annotations_of(graph: Any) -> Annotations:
    if (annotations := _annotations.get(graph)) is None:
        annotations = _annotations[graph] = Annotations()
    return annotations


def context_of(op: Any) -> OpContext:
    """Return the context of a recorded op, or of one in a graph."""
    return getattr(op, "context", None) or annotations_of(op.graph).context_at(private.position_of(op), PLAIN)


class Contexts(Nesting):
    """A thread's place in a model and its phase, which together are the context of its ops."""

    _phase: Phase = "forward"
    _forward: Any = None

    def __init__(self, error_boundary: AbstractContextManager[None]) -> None:
        self._error_boundary = error_boundary

    def current(self) -> OpContext:
        return OpContext(self._phase, self.layer, self.in_model, self._forward)

    def note_in_graph(self) -> None:
        """Give the ops that are traced from here on the current context."""
        if graph := private.tracing_graph():
            with self._error_boundary:
                annotations_of(graph).enter(graph.version, self.current())

    @contextmanager
    def in_phase(self, phase: Phase, forward: Any = None) -> Iterator[None]:
        """Run the block in this phase. `forward` is the op that is being differentiated, if it is known."""
        outer = self._phase, self._forward
        self._phase = phase
        self._forward = forward or self._forward
        self.note_in_graph()
        try:
            yield
        finally:
            self._phase, self._forward = outer
            self.note_in_graph()


def layers_among(infos: Iterable[TensorInfo]) -> list[str]:
    return [info.name for info in infos if info.kind == "activation"]


OPS = OpGraph(
    lambda tensor: tensor.op.type,
    lambda tensor: tensor.op.inputs,
    lambda tensor: layers_among(annotations_of(tensor.graph).infos.get(tensor.name, ())),
)


def nearest_names(
    tensor: Any, names_of: Callable[[Any], Iterable[str]], inputs_of: Callable[[Any], Iterable[Any]]
) -> list[str]:
    """Return the latest name of each of the nearest named tensors that this one is computed from."""
    names = []
    pending = [tensor]
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OPS:
        if id(each := pending.pop()) not in seen:
            seen[id(each)] = each
            if own := list(names_of(each)):
                names.append(own[-1])
            else:
                pending += reversed(list(inputs_of(each)))
    return names
