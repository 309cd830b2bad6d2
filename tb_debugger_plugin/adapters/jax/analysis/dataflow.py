"""A jaxpr as one graph of values, through the functions, loops and branches inside it, and its passes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from jax.extend.core import Literal

from ....schema.catalog import Line
from .. import private, stacks
from ..tracing.backend import LayerScope
from ..tracing.taps import TapSpec, passed_on, tap_p
from ..values import is_inexact

LOOPS = ("scan", "while")
PRODUCTS = ("dot_general", "conv_general_dilated")
# These give their first input's numbers, perhaps in another dtype or on other devices.
CONVERSIONS = frozenset(
    ["convert_element_type", "copy", "copy_p", "sharding_constraint", "reshard", "device_put", "name", "stop_gradient"]
)


@dataclass(eq=False, slots=True)
class Node:
    """One value."""

    aval: Any
    op: str = ""  # The primitive's name. It is `carry` in a loop, and `join` where a body is entered or left.
    parents: list["Node"] = field(default_factory=list)
    equation: Any = None
    layer: str = ""
    place: int | None = None  # It is the jaxpr's input of this number.
    literal: Any = None

    def source(self) -> "Node":
        """Return the earliest node that has the same numbers."""
        node = self
        while node.op in CONVERSIONS and len(node.parents) == 1:
            node = node.parents[0]
        return node


class Tap(NamedTuple):
    """One place in a jaxpr at which the tensors of a `TapSpec` are computed."""

    spec: TapSpec
    nodes: Sequence[Node]
    equation: Any
    enclosing: tuple[Any, ...]  # These equations hold it in their bodies. The outermost comes first.

    def inside(self, *primitives: str) -> bool:
        return any(each.primitive.name in primitives for each in self.enclosing)

    @property
    def is_reachable(self) -> bool:
        """Whether an interpreter can get to it. It cannot enter a body such as a `shard_map`'s."""
        return all(private.body_of(each) or each.primitive.name in (*LOOPS, "cond") for each in self.enclosing)

    @property
    def repeats(self) -> int:
        """How often it is computed in one call. A `while` counts as one iteration, since only running it tells."""
        loops = filter(None, map(private.loop_of, self.enclosing))
        return math.prod(each.length for each in loops if each.length is not None)

    @property
    def is_carried(self) -> bool:
        """Whether its tensors change from one iteration of a loop to the next."""
        leading = ancestors(self.nodes, lambda node: node.op != "carry")
        return self.inside(*LOOPS) and any(node.op == "carry" and node.aval.shape for node in leading)

    def arguments(self) -> set[int]:
        """Return the places of the arguments that its tensors are, or are computed from."""
        leading = ancestors(self.nodes)
        return {node.place for node in leading if node.place is not None and is_inexact(node.aval.dtype)}


class Pass(NamedTuple):
    """The three taps of one differentiation."""

    weights: Tap
    loss: Tap
    gradients: Tap

    @property
    def needs_python_loop(self) -> bool:
        """Whether it is a step in a loop or a branch. Only Python can count those, and check each before the next.

        A `scan` that only adds gradients up is told apart by reading the same weights at every iteration.
        """
        return self.weights.inside("while", "cond") or self.weights.is_carried

    def last_factor(self) -> int | None:
        """Return the place of the argument that the loss was multiplied by last of all, as it is by a loss scale."""
        product = self.loss.nodes[0].source()
        factors = [each.source().place for each in product.parents] if product.op == "mul" else []
        return next((each for each in factors if each is not None), None)


class Operation(NamedTuple):
    """One equation that has no body."""

    equation: Any
    outputs: Sequence[Node]
    enclosing: tuple[Any, ...]

    def outermost(self, stands_for_it: Callable[[Any], bool]) -> tuple[Any, tuple[Any, ...]]:
        """Return the outermost enclosing equation that stands for it, or else its own, and those around that one."""
        depth = next((at for at, each in enumerate(self.enclosing) if stands_for_it(each)), len(self.enclosing))
        return (*self.enclosing, self.equation)[depth], self.enclosing[:depth]

    def stack(self) -> tuple[Line, ...]:
        stack: tuple[Line, ...] = ()
        for each in (*self.enclosing, self.equation):
            stack = stacks.stack_of(each, stack)
        return stack


def has_taps(jaxpr: Any) -> bool:
    return any(
        each.primitive is tap_p or any(map(has_taps, private.inner_jaxprs(each)))
        for each in private.opened(jaxpr)[0].eqns
    )


def layer_of(equation: Any, outer: str) -> str:
    return next((str(each) for each in private.scopes_of(equation)[::-1] if isinstance(each, LayerScope)), outer)


def ancestors(nodes: Iterable[Node], goes_past: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Return the nodes and all that they are computed from, nearest first."""
    queue = list(dict.fromkeys(nodes))
    seen = set(queue)
    for node in queue:
        yield node
        for parent in node.parents if goes_past(node) else ():
            if parent not in seen:
                seen.add(parent)
                queue.append(parent)


class Dataflow:
    """The graph, with its taps and operations in order. A tap is no node: its outputs are the nodes it was given."""

    def __init__(self, jaxpr: Any) -> None:
        self.taps: list[Tap] = []
        self.operations: list[Operation] = []
        self.inputs = [Node(aval, place=place) for place, aval in enumerate(jaxpr.in_avals)]
        self.constants: dict[Node, Any] = {}  # The functions have closed over these arrays.
        self._nodes: list[Node] = []
        self.outputs = self._expand(jaxpr, self.inputs, (), "")

    def descendants(self, nodes: Iterable[Node], goes_to: Callable[[Node], bool] | None = None) -> set[Node]:
        found = set(nodes)
        size = -1
        while size != len(found):  # A loop's carry leads back to an earlier node.
            size = len(found)
            for node in self._nodes:
                if not found.isdisjoint(node.parents) and (goes_to is None or node in found or goes_to(node)):
                    found.add(node)
        return found

    def passes(self) -> list[Pass]:
        """Return the passes. A gradient inside another's forward pass is none, and has mostly lost two taps by now."""
        begun: list[Tap] = []
        losses: dict[TapSpec | None, Tap] = {}
        found: list[tuple[int, Pass]] = []
        for tap in self.taps:
            if tap.spec.role == "weights":
                begun.append(tap)
            elif tap.spec.role == "loss":
                losses[tap.spec.source] = tap
            elif tap.spec.role == "gradients" and tap.spec.source in losses:
                places = [place for place, each in enumerate(begun) if each.spec is tap.spec.source]
                if places:
                    found = [each for each in found if each[0] < places[-1]]
                    found.append((places[-1], Pass(begun[places[-1]], losses.pop(tap.spec.source), tap)))
        return [each for _, each in found]

    @cached_property
    def first_readers(self) -> dict[Node, str]:
        """For each input, the layer in which an op first computes with it, in the order of those ops."""
        layers: dict[Node, str] = {}
        origin = {each: each for each in self.inputs}
        for node in self._nodes:
            read = [origin[each] for each in node.parents if each in origin]
            if read and (node.op in CONVERSIONS or node.op in ("join", "carry")):
                origin[node] = read[0]
            else:
                layers.update({each: node.layer for each in read if each not in layers})
        return layers

    def _node(self, aval: Any, op: str, parents: Sequence[Node], equation: Any = None, layer: str = "") -> Node:
        self._nodes.append(Node(aval, op, list(parents), equation, layer))
        return self._nodes[-1]

    def _expand(self, closed: Any, inputs: Sequence[Node], enclosing: tuple[Any, ...], outer: str) -> list[Node]:
        jaxpr, constants = private.opened(closed)
        known = {each: Node(each.aval) for each in jaxpr.constvars} | dict(zip(jaxpr.invars, inputs, strict=True))
        self.constants |= {known[each]: array for each, array in zip(jaxpr.constvars, constants, strict=False)}

        def read(atom: Any) -> Node:
            return Node(atom.aval, literal=atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            outputs = self._equation(equation, list(map(read, equation.invars)), enclosing, layer_of(equation, outer))
            known.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Node], enclosing: tuple[Any, ...], layer: str) -> list[Node]:
        name = equation.primitive.name
        params = equation.params
        inner = (*enclosing, equation)
        if equation.primitive is tap_p:
            spec = params["spec"]
            is_repeat = spec.role != "gradient" and any(map(private.is_recomputation, enclosing))
            if spec.role != "tangent" and not is_repeat:
                self.taps.append(Tap(spec, inputs, equation, enclosing))
            return passed_on(spec, inputs)
        if body := private.body_of(equation):
            return self._expand(body, inputs, inner, layer)
        if loop := private.loop_of(equation):
            return self._loop(loop.body, inputs[loop.tested :], loop.fixed, loop.carried, inner, layer)
        if name == "cond":
            branches = [self._expand(each, inputs[1:], inner, layer) for each in params["branches"]]
            return [self._node(each[0].aval, "join", (*each, inputs[0])) for each in zip(*branches, strict=True)]
        for each in filter(has_taps, private.inner_jaxprs(equation)):
            self._expand(each, [self._node(variable.aval, name, inputs) for variable in each.invars], inner, layer)
        outputs = [self._node(each.aval, name, inputs, equation, layer) for each in equation.outvars]
        self.operations.append(Operation(equation, outputs, enclosing))
        return outputs

    def _loop(self, body: Any, inputs: list[Node], fixed: int, carried: int, inner: Any, layer: str) -> list[Node]:
        jaxpr = body.jaxpr
        given = inputs[:fixed]
        for place, (variable, node) in enumerate(zip(jaxpr.invars[fixed:], inputs[fixed:], strict=True)):
            if place < carried and jaxpr.outvars[place] is variable:
                given.append(node)
            else:
                given.append(self._node(variable.aval, "carry" if place < carried else "join", [node]))
        results = self._expand(body, given, inner, layer)
        for node, result in zip(given[fixed : fixed + carried], results, strict=False):
            node.parents.extend([result] if node is not result else [])
        pairs = zip(inner[-1].outvars, results, strict=True)
        return [self._node(variable.aval, "join", [result]) for variable, result in pairs]
