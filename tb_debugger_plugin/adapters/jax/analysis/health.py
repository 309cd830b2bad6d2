"""What Health reads from a jaxpr: which ops are activations, and what is wrong with the way its loss is computed."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from ....schema.catalog import Line, TensorInfo, user_line
from ...common.op_graph import OpGraph, describe_double_softmax
from .. import private, stacks
from ..tracing.taps import TapSpec
from .dataflow import CONVERSIONS, PRODUCTS, Dataflow, Node, Operation, Tap, ancestors
from .descriptions import Descriptions
from .roles import ArgumentRoles

_ACTIVATIONS = {"tanh": "tanh", "logistic": "sigmoid"}
_SMOOTH = frozenset(["gelu", "silu", "mish", "glu"])  # These use an activation as a gate, which is meant to saturate.
_TAKING_LOGITS = frozenset(["log_softmax", "logsumexp", "log_sigmoid"])
_SOFTMAXES = frozenset(["softmax", "log_softmax", "logsumexp"])
# The names that `OpGraph` knows such ops by.
_OP_TYPES = dict.fromkeys([*CONVERSIONS, "reshape", "squeeze", "transpose", "broadcast_in_dim"], "Identity")
_OP_TYPES |= {"add": "Add", "mul": "Mul", "div": "Div", "select_n": "SelectV2", "pad": "Pad"}
_OP_TYPES |= {"reduce_window_max": "MaxPool", "reduce_window_sum": "AvgPool"}


def functions_of(operation: Operation) -> list[str]:
    """Return the functions of JAX's that the equation is part of."""
    called = [each.params["name"] for each in operation.enclosing if each.primitive.name == "jit"]
    bodies = (private.opened(body)[0] for each in operation.enclosing if (body := private.body_of(each)))
    sites = (name for each in (*operation.enclosing, operation.equation) for name in stacks.call_site(each)[1])
    return [*called, *(each.debug_info.func_name for each in bodies), *sites]


class HealthAnalysis:
    """The activations, double softmaxes and suspect broadcasts among the ops that lead to a loss."""

    def __init__(self, flow: Dataflow, roles: ArgumentRoles, descriptions: Descriptions) -> None:
        forward = set(ancestors(each.loss.nodes[0] for each in roles.passes))
        with_outputs = (each for each in flow.operations if each.outputs)
        self._operations = {each.outputs[0]: each for each in with_outputs if each.outputs[0] in forward}
        self._graph = OpGraph(
            lambda node: _OP_TYPES.get(node.op, node.op),
            lambda node: node.parents,
            lambda node: descriptions.layers.get(node, ()),
        )
        # No layer follows these, as one does an attention's softmax.
        last = ancestors((each.loss.nodes[0] for each in roles.passes), lambda node: node.op not in PRODUCTS)
        self._scores = dict(each for node in last if node in self._operations for each in self._scores_at(node))
        self.activations = list(self._activations())
        self.double_softmax = list(self._double_softmax())
        predicted = flow.descendants(node for each in roles.passes for node in each.weights.nodes)
        self.broadcasts = list(self._broadcasts(predicted))

    def _activations(self) -> Iterator[Tap]:
        """Yield a tap for each. Calls of one function share a jaxpr, so the op's outermost own equation is tapped."""
        found = []
        for node, operation in self._operations.items():
            kind = _ACTIVATIONS.get(node.op) or ("relu" if node.op == "max" and _is_against_zero(node) else "")
            functions = functions_of(operation) if kind else []
            layers = self._graph.layers_behind(node) if kind and _SMOOTH.isdisjoint(functions) else []
            scores = self._scores.get(node)
            if scores or (layers and len(node.aval.shape) > 1):
                spec = TapSpec("activation", TensorInfo("", "point", scores or kind), names=tuple(layers))
                found.append(Tap(spec, [node], *operation.outermost(partial(_is_just, operation))))
        uses = Counter(id(each.equation) for each in found)
        return (each for each in found if uses[id(each.equation)] == 1 and not each.inside("scan", "while", "cond"))

    def _scores_at(self, node: Node) -> Iterator[tuple[Node, str]]:
        """Yield a classifier's scores with their kind, if the op has any. A softmax first subtracts the maximum."""
        functions = functions_of(self._operations[node]) if node.op in ("sub", "neg") else []
        if node.op == "sub" and not _SOFTMAXES.isdisjoint(functions):
            maximum = next((each for each in ancestors(node.parents[1:]) if each.op.startswith("reduce")), node)
            if maximum.op == "reduce_max" and maximum.equation.params["axes"] == (len(node.aval.shape) - 1,):
                yield node, "logits"
        elif node.op == "neg" and "log_sigmoid" in functions:
            yield node.parents[0], "binary_logits"
        elif node.op == "logistic" and node.aval.shape[1:] in ((), (1,)):
            yield node, "sigmoid"

    def _double_softmax(self) -> Iterator[tuple[str, Line | None]]:
        for node, operation in self._operations.items():
            if node.op not in ("reduce_max", "neg") or node.layer:
                continue
            source = node.parents[0]
            while self._graph.type_of(source) == "Identity":
                source = source.parents[0]
            maker = self._operations.get(source) if source.op in ("div", "logistic") else None
            if maker and not _TAKING_LOGITS.isdisjoint(functions_of(operation)):
                is_softmax = source.op == "div" and "softmax" in functions_of(maker)
                if (is_softmax and node.op == "reduce_max") or source.op == "logistic":
                    text = describe_double_softmax("softmax" if is_softmax else "sigmoid")
                    yield text, user_line(operation.stack())

    def _broadcasts(self, predicted: set[Node]) -> Iterator[tuple[list[Any], Line | None]]:
        """Yield the shapes in each prediction minus a target, from before JAX gave one of them a new axis."""
        for node, operation in self._operations.items():
            is_difference = node.op == "sub" and not node.layer and len(node.aval.shape) == 2
            if is_difference and sum(each in predicted for each in node.parents) == 1:
                given = [each.parents[0] if each.op == "broadcast_in_dim" else each for each in node.parents]
                yield [each.aval.shape for each in given], user_line(operation.stack())


def _is_against_zero(node: Node) -> bool:
    return any(each.source().literal is not None and each.source().literal == 0 for each in node.parents)


def _is_just(operation: Operation, outer: Any) -> bool:
    """Return whether the outer equation does nothing but call the step's op."""
    while (body := private.body_of(outer)) and len(equations := private.opened(body)[0].eqns) == 1:
        outer = equations[0]
    return outer is operation.equation
