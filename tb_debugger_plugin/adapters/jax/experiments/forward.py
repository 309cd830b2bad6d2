"""The part of a jaxpr that leads to its loss or to its models' outputs, and what its ops do with weights and masks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from ....agent.contract import CannotRun
from .. import private
from ..analysis.dataflow import PRODUCTS, Dataflow, Node, Operation, Tap, ancestors
from ..analysis.function import TracedFunction
from ..origins.op_names import ONLY_MOVE
from ..running.interpreter import Interpreter, Values
from ..tracing.taps import TapSpec
from ..values import is_inexact

_PRODUCT = TapSpec("activation")
_MOVES = ONLY_MOVE | {"convert_element_type", "join"}
_THRESHOLDS = ("lt", "le", "gt", "ge", "floor")


class _Reached(Exception):
    """The last of the taps has been visited."""


class _Cut(Interpreter):
    """An interpreter that goes as far as some taps. Of a loop around one, it runs only the first iteration."""

    def __init__(self, ends: Sequence[Tap]) -> None:
        super().__init__(ends)
        self._left = len(ends)
        self._found: Values = []

    def tensors(self, jaxpr: Any, arguments: Sequence[Any]) -> Values:
        with suppress(_Reached):
            self.run(jaxpr, arguments)
        return self._found

    def visit(self, spec: TapSpec, values: Values) -> Values:
        self._found += values
        self._left -= 1
        if not self._left:
            raise _Reached
        return values

    def body(self, equation: Any, jaxpr: Any, inputs: Values) -> Values:
        self.run(jaxpr, inputs)
        raise _Reached


def ends_of(function: TracedFunction) -> list[Tap]:
    """Return its first loss, since a later one may follow an update. An evaluation ends with its models' outputs."""
    flow = function.flow
    ends = [each.loss for each in function.roles.passes[:1]]
    ends = ends or [each for each in flow.taps if each.spec.role == "output"]
    products = [each for each in flow.operations if each.equation.primitive.name in PRODUCTS]
    last = (each for each in products if each.equation is products[-1].equation)
    ends = ends or [Tap(_PRODUCT, each.outputs, each.equation, each.enclosing) for each in last]
    return [each for each in ends if each.is_reachable and not each.inside("while", "cond")]


def forward_part(jaxpr: Any, ends: Sequence[Tap]) -> Any:
    """Return a jaxpr of the same arguments that gives these tensors, without what only a backward pass needs."""
    cut = jax.make_jaxpr(lambda *arguments: _Cut(ends).tensors(jaxpr, arguments))(*jaxpr.in_avals)
    whole, constants = private.opened(cut)
    return ClosedJaxpr(dce_jaxpr(whole, True, instantiate=True)[0], constants)


def refuse_effects(flow: Dataflow) -> None:
    """Raise `CannotRun` for an effect that cannot be left out, as a print can."""
    for equation, outputs, enclosing in flow.operations:
        if equation.effects and (outputs or any(each.primitive.name == "while" for each in enclosing)):
            raise CannotRun(f"its {equation.primitive.name} has a side effect, which must not come twice")


def weights_and_batch(flow: Dataflow, known: Iterable[int], rows: Iterable[int]) -> tuple[set[Node], set[Node]]:
    """Add to the arguments at these places. A frozen weight is known by a product or a look-up that reads it.

    A call without rows picks its batch itself, so what that one looks up is its data set.
    """

    def read_by(names: Collection[str], count: int) -> set[Node]:
        results = (node for each in flow.operations for node in each.outputs if node.op in names)
        read = ancestors((each for node in results for each in node.parents[:count]), lambda node: node.op in _MOVES)
        return {each for each in read if not each.op and each.aval.shape}

    weights, tables = {flow.inputs[each] for each in known}, read_by(("gather", "dynamic_slice"), 1)
    batch = {flow.inputs[each] for each in rows} or tables - weights
    matrices = read_by(PRODUCTS, 2) | {each for each in tables if each.aval.ndim == 2}
    return (weights | {each for each in matrices if each.aval.ndim > 1 and is_inexact(each.aval.dtype)}) - batch, batch


def library_of(operation: Operation) -> str:
    """Return the file that has called into JAX for this op, unless that is the user's."""
    callers = [each for each in operation.stack() if not private.is_in_jax(each.file)]
    return callers[-1].file if callers and callers[-1].library else ""


def dropouts(flow: Dataflow, weights: Collection[Node], batch: Collection[Node]) -> dict[tuple[int, ...], Operation]:
    """Return, by their routes, the ops that apply a random mask of a fixed probability, and are its only use.

    A mask that also picks tokens or weighs the loss is the task's own. So is one that the user puts on the input.
    """
    learnt = flow.descendants(weights)
    data = learnt | flow.descendants(batch)
    results = [(node, each) for each in flow.operations for node in each.outputs]
    drawn = flow.descendants(node for node, _ in results if node.op == "random_bits") - data
    masks = {each for each in drawn if each.op in _THRESHOLDS and is_inexact(each.parents[0].aval.dtype)}
    uses = defaultdict(list)
    for node, operation in (each for each in results if each[0] in data):
        for mask in masks.intersection(ancestors(drawn.intersection(node.parents), lambda each: each not in masks)):
            uses[mask].append((node, operation))
    return {
        tuple(map(id, (*operation.enclosing, operation.equation))): operation
        for (node, operation), *others in uses.values()
        if not others and node.op in ("mul", "select_n") and is_inexact(node.aval.dtype)
        if len(data.intersection(node.parents)) == 1 and (node in learnt or library_of(operation))
    }
