"""This reads a jaxpr for Health: which ops are activations, and what is wrong with the way its loss is computed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ....schema.catalog import Line, TensorInfo, user_line
from ...common.op_graph import OpGraph, describe_double_softmax
from .. import lines, private
from ..tracing.taps import Point
from .dataflow import CONVERSIONS, Dataflow, Node, Site, Step, ancestors
from .layout import Layout
from .listing import Listing

_ACTIVATIONS = {"tanh": "tanh", "logistic": "sigmoid"}
_SMOOTH = frozenset(["gelu", "silu", "mish", "glu"])  # These use an activation as a gate, which is meant to saturate.
_TAKING_LOGITS = frozenset(["log_softmax", "logsumexp", "log_sigmoid"])
# These are the names that `OpGraph` knows such ops by.
_OP_TYPES = dict.fromkeys([*CONVERSIONS, "reshape", "squeeze", "transpose", "broadcast_in_dim"], "Identity") | {
    "add": "Add",
    "mul": "Mul",
    "div": "Div",
    "select_n": "SelectV2",
    "pad": "Pad",
    "reduce_window_max": "MaxPool",
    "reduce_window_sum": "AvgPool",
}


class Broadcast(NamedTuple):
    """An op outside any layer combines a prediction and a target of these shapes."""

    op: str
    shapes: Sequence[Sequence[int]]
    line: Line | None


def functions_of(step: Step) -> list[str]:
    """Gives the functions of JAX's that the equation is part of, outermost first."""
    called = [each.params["name"] for each in step.enclosing if each.primitive.name == "jit"]
    bodies = (private.opened(body)[0] for each in step.enclosing if (body := private.body_of(each)))
    return [*called, *(each.debug_info.func_name for each in bodies), *lines.call_site(step.equation)[1]]


def stack_of(step: Step) -> tuple[Line, ...]:
    stack: tuple[Line, ...] = ()
    for each in step.enclosing:
        stack = lines.stack_of(each, stack)
    return lines.stack_of(step.equation, stack)


class Habits:
    """It looks only at the ops that lead to a loss."""

    def __init__(self, flow: Dataflow, layout: Layout, listing: Listing) -> None:
        forward = set(ancestors(each.loss.nodes[0] for each in layout.passes))
        self._steps = {each.outputs[0]: each for each in flow.steps if each.outputs and each.outputs[0] in forward}
        self._graph = OpGraph(
            lambda node: _OP_TYPES.get(node.op, node.op),
            lambda node: node.parents,
            lambda node: listing.layers.get(node, ()),
        )
        self.activations = list(self._activations())
        self.double_softmax = list(self._double_softmax())
        predicted = flow.descendants(node for each in layout.passes for node in each.weights.nodes)
        self.broadcasts = list(self._broadcasts(predicted))

    def _activations(self) -> Iterator[Site]:
        """A function that is called from several places has one jaxpr, so its outermost own equation is marked."""
        found = []
        for node, step in self._steps.items():
            kind = _ACTIVATIONS.get(node.op) or ("relu" if node.op == "max" and _is_against_zero(node) else "")
            functions = functions_of(step) if kind else []
            layers = self._graph.layers_behind(node) if kind and _SMOOTH.isdisjoint(functions) else []
            if layers and len(node.aval.shape) > 1:
                point = Point("activation", TensorInfo("", "point", kind), names=tuple(layers))
                found.append(Site(point, [node], *step.outermost(partial(_is_just, step))))
        uses = Counter(id(each.equation) for each in found)
        return (each for each in found if uses[id(each.equation)] == 1 and not each.inside("scan", "while", "cond"))

    def _double_softmax(self) -> Iterator[tuple[str, Line | None]]:
        for node, step in self._steps.items():
            if node.op not in ("reduce_max", "neg") or node.layer:
                continue
            source = node.parents[0]
            while self._graph.type_of(source) == "Identity":
                source = source.parents[0]
            if (
                source.op in ("div", "logistic")
                and source in self._steps
                and not _TAKING_LOGITS.isdisjoint(functions_of(step))
            ):
                is_softmax = source.op == "div" and "softmax" in functions_of(self._steps[source])
                if (is_softmax and node.op == "reduce_max") or source.op == "logistic":
                    yield describe_double_softmax("softmax" if is_softmax else "sigmoid"), user_line(stack_of(step))

    def _broadcasts(self, predicted: set[Node]) -> Iterator[Broadcast]:
        """JAX gives the operand of lower rank its new axis first, so the shape that the user wrote is one op back."""
        for node, step in self._steps.items():
            if (
                node.op == "sub"
                and not node.layer
                and len(node.aval.shape) == 2
                and sum(each in predicted for each in node.parents) == 1
            ):
                given = [each.parents[0] if each.op == "broadcast_in_dim" else each for each in node.parents]
                yield Broadcast("sub", [each.aval.shape for each in given], user_line(stack_of(step)))


def _is_against_zero(node: Node) -> bool:
    return any(each.source().literal is not None and each.source().literal == 0 for each in node.parents)


def _is_just(step: Step, outer: Any) -> bool:
    """Says whether the outer equation does nothing but call the step's op."""
    while (body := private.body_of(outer)) and len(equations := private.opened(body)[0].eqns) == 1:
        outer = equations[0]
    return outer is step.equation
