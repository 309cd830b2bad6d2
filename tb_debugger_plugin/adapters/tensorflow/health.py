"""Health's findings that show in TensorFlow's ops, eager or traced, or in how a `tf.function` is called."""

from collections.abc import Callable
from typing import Any

from ...agent.contract import Agent
from ...agent.stacks import user_stack
from ...schema.catalog import Line, user_line
from ..common.identity import IdentityMap
from ..common.measuring import looked_at_loss, measures
from ..common.op_graph import OpGraph, describe_double_softmax
from ..common.retracing import Retracing
from . import private
from .graphs.annotations import OPS, PLAIN, context_of, nearest_names
from .graphs.functions import ACTIVATIONS, TAKING_LOGITS, Function, scores_of
from .recording.records import RecordedOp
from .values import lines_of, numbers_of

_COMPARISONS = frozenset({"Sub", "SquaredDifference", "Mul"})
_RETRACED = (
    "{} is traced again at every step. It is given a Python value or a shape that changes, "
    "or the tf.function is made inside the loop."
)
_UNANNOTATED = (
    "A tf.function that trains was traced before the debugger was attached, or loaded ready-made: it is not checked."
)


class EagerHealth:
    """A look at each eager forward op of a sampled step, as it runs."""

    def __init__(self, agent: Agent, ops: OpGraph) -> None:
        self._agent, self._ops = agent, ops
        self._activations: list[RecordedOp] = []  # They wait until their layers have returned, and so have named them.

    @measures
    def op_ran(self, op: RecordedOp) -> None:
        if (found := scores_of(self._ops, op)) and (scores := numbers_of(found[1])):
            self._agent.health.data.scores(found[0], scores)
        if op.type in ACTIVATIONS:
            self._activations.append(op)
        elif text := _double_softmax(self._ops, op):
            self._agent.health.symptom("double_softmax", text, user_line(user_stack()))
        elif not op.context.in_model:
            _check_broadcast(self._agent, self._ops, op, user_stack)

    @measures
    def forward_ended(self) -> None:
        activations, self._activations = self._activations, []
        if self._agent.demand.samples_health:
            looked_at_loss(self._agent)
        for op in activations:
            if value := numbers_of(op.outputs[0]):
                self._agent.health.activation(ACTIVATIONS[op.type], self._ops.layers_behind(op.outputs[0]), value)


class GraphHealth:
    """One look at each function's graph, and a watch for retracing and for training that was traced unseen."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._retracing = Retracing(agent, _RETRACED)
        self._called: IdentityMap[bool] = IdentityMap()
        self._double_softmax: IdentityMap[list[tuple[str, Line | None]]] = IdentityMap()

    def function_called(self, function: Function) -> None:
        if id(function) in self._called.entries:
            self._retracing.old_trace_called(function.graph.name, function)
            return
        self._called[function] = True
        nodes = () if function.roles else (node for inner, _ in function.walk() for node in inner.definition.node_def)
        if any(node.name.startswith(private.TAPE_SCOPE) for node in nodes):
            self._agent.report_gap("unmarked", _UNANNOTATED)
        self._retracing.new_trace_called(function.graph.name, function)

    @measures
    def function_sampled(self, function: Function) -> None:
        if (found := self._double_softmax.get(function)) is None:
            found = self._double_softmax[function] = []
            for op in (inner.op(node.name) for inner, _ in function.walk() for node in inner.nodes):
                if (context := context_of(op)).phase == "forward" and (text := _double_softmax(OPS, op)):
                    found.append((text, user_line(lines_of(op.traceback))))
                elif context == PLAIN:
                    _check_broadcast(self._agent, OPS, op, lambda: lines_of(op.traceback))  # noqa: B023
        if function.differentiates:
            looked_at_loss(self._agent)
        for text, line in found if function.differentiates else ():
            self._agent.health.symptom("double_softmax", text, line)


def _double_softmax(ops: OpGraph, op: Any) -> str:
    """Describe an op that takes logits and is given probabilities. For any other, return an empty string."""
    source = ops.source_of(op.inputs[0]) if op.type in TAKING_LOGITS else ""
    return describe_double_softmax(source) if source in ("Softmax", "Sigmoid") else ""


def _check_broadcast(agent: Agent, ops: OpGraph, op: Any, stack: Callable[[], tuple[Line, ...]]) -> None:
    """Report the shapes of an op that combines a layer's output with a tensor that came from no layer."""
    if op.type in _COMPARISONS and all(getattr(each.shape, "rank", 0) is not None for each in op.inputs):
        is_predicted = [bool(nearest_names(each, ops.layers_of, ops.inputs_of)) for each in op.inputs]
        if is_predicted[0] != is_predicted[1]:
            shapes = [list(each.shape) for each in op.inputs]
            agent.health.check_broadcast(op.type, shapes, agent.moment.step, user_line(stack()))
