"""This finds the faults that show in how a `tf.function` is called, or in its graph."""

from typing import Any

from ....agent.contract import Agent
from ....schema.catalog import Line, user_line
from ...common.op_graph import describe_double_softmax
from ...common.retracing import Retracing
from ..origins.journal import COMPARISONS, PROBABILITIES, TAKING_LOGITS
from ..values import lines_of
from .annotations import OPS, Setting, named_inputs
from .functions import Function

_RETRACED = (
    "{} is traced again at every step. It is given a Python value or a shape that changes, "
    "or the tf.function is made inside the loop."
)
_UNANNOTATED = (
    "A tf.function that trains was traced before the debugger was attached, or loaded ready-made: it is not checked."
)


class HealthProbe:
    """It notices retracing, broadcast losses, and training functions that were traced out of sight."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._retracing = Retracing(agent, _RETRACED)

    def note_call(self, function: Function) -> None:
        agent, name = self._agent, function.graph.name
        if function.was_called:
            self._retracing.old_trace_called(name, function)
            return
        function.was_called = True
        nodes = () if function.roles else (node for inner, _ in function.walk() for node in inner.definition.node_def)
        if any(node.name.startswith("gradient_tape/") for node in nodes):
            agent.report_gap("unmarked", _UNANNOTATED)
        self._retracing.new_trace_called(name, function)

    def examine(self, function: Function) -> None:
        """It is called in each sampled step, and looks at the graph in the first."""
        if function.double_softmax is None:
            function.double_softmax = []
            self._look_at_ops(function, function.double_softmax)
        for text, line in function.double_softmax if function.differentiates else ():
            self._agent.health.symptom("double_softmax", text, line)

    def _look_at_ops(self, function: Function, found: list[tuple[str, Line | None]]) -> None:
        for inner, _ in function.walk():
            for node in inner.nodes:
                if node.op in TAKING_LOGITS and inner.setting(node, Setting()).phase == "forward":
                    op = inner.op(node.name)
                    if (source := OPS.source_of(op.inputs[0])) in PROBABILITIES:
                        found.append((describe_double_softmax(source), user_line(lines_of(op.traceback))))
                if node.op in COMPARISONS and inner.setting(node, Setting()) == Setting():
                    self._check_broadcast(inner, inner.op(node.name))

    def _check_broadcast(self, function: Function, op: Any) -> None:
        def output_name(tensor: Any) -> str | None:
            return next(
                (info.name for info in function.annotations.infos.get(tensor.name, ()) if info.kind == "activation"),
                None,
            )

        if all(each.shape.rank is not None for each in op.inputs):
            predicted = [bool(named_inputs(each, output_name, lambda tensor: tensor.op.inputs)) for each in op.inputs]
            if predicted[0] != predicted[1]:
                shapes = [each.shape.as_list() for each in op.inputs]
                self._agent.health.check_broadcast(
                    op.type, shapes, self._agent.moment.step, user_line(lines_of(op.traceback))
                )
