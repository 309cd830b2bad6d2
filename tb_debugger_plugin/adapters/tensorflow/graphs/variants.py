"""A variant is a copy of a compiled function that calls back at its tap points, or returns more of its tensors.

They are made from the finished definition, gradients included. So no Python code runs again, nothing has
to be differentiated through a tap, and the function's own trace stays as it is for when nothing is asked.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import tensorflow as tf

from .. import devices, private
from .annotations import TapPoint
from .definitions import add_constant, add_node, add_output, must_run, new_name
from .functions import CALLS, LOOPS, Function, Key, callee_attributes, has_effect, is_variable_op
from .stash import Stash

_BARRIERS = (
    "update",
    "gradients",
    "breakpoint",
    "line",
)  # No variable is written while the program is paused at these.
_POINTS_PER_TAP = 16  # Their tensors stay alive until that tap has run.
_STATEFUL = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessWhile": "While",
    "StatelessIf": "If",
    "StatelessCase": "Case",
}


@dataclass(frozen=True)
class Export:
    """An export is a tensor that a variant returns beside the function's own outputs."""

    key: Key
    dtype: Any
    point: TapPoint | None = None
    name: str = ""
    is_unused_loss: bool = False  # It is a loss that the function does not differentiate.
    is_flag: bool = False  # Only one boolean is returned, which says whether the tensor is finite.
    first_rows: int = 0  # Only so many rows are returned, as a copy, which lets the tensor itself go.


@dataclass(frozen=True)
class Recipe:
    """A recipe says how a variant differs from its function."""

    # The tensors to return from a function. Those inside loops and conditionals cannot be.
    exports: Callable[[Function], Iterable[Export]] = lambda _: ()
    # Gives the Python function for a tap, which takes the tensors of several points. If the graph waits at the last
    # of them, which the second argument says, the function returns that one's tensors, perhaps edited.
    tap: Callable[[Sequence[TapPoint], bool], Callable[..., Any]] | None = None
    waits_at: Callable[[TapPoint], bool] = lambda _: True
    more_points: Callable[[Function], list[TapPoint]] = lambda _: []  # These are tapped beside a function's own.
    stash: Stash | None = None
    seeded_ops: Mapping[Key, Callable[..., Any]] = field(default_factory=dict)


@dataclass
class Variant:
    """This is a registered copy of a function, which can be called by its name."""

    name: str
    outputs: int  # The function's own. The exports follow them.
    exports: list[Export] = field(default_factory=list)
    has_taps: bool = False
    calls_host: bool = False
    left_xla: bool = False
    keep_alive: list[Any] = field(default_factory=list)


def build(function: Function, recipe: Recipe) -> Variant:
    variant = Variant(function.name, len(function.definition.signature.output_arg))
    variant.has_taps = recipe.tap is not None
    variant.name, variant.exports, variant.calls_host = _Rewrite(function, _Place(), recipe, variant).run()
    return variant


class _Place(NamedTuple):
    """This says where a function is called, within the one that the variant is of."""

    path: Key = ()
    can_export: bool = True
    in_loop: bool = False
    in_xla: bool = False


class _Rewrite:
    def __init__(self, function: Function, place: _Place, recipe: Recipe, variant: Variant) -> None:
        self._function, self._recipe, self._variant = function, recipe, variant
        self._place = place._replace(in_xla=place.in_xla or function.is_xla)
        self._definition = private.FunctionDef()
        self._definition.CopyFrom(function.definition)
        self._nodes = {node.name: node for node in self._definition.node_def}
        self._tapped: dict[str, str] = {}  # From a tensor to the latest tap's output for it.
        self._exports: list[tuple[float, str, Export]] = []
        self._last: list[str] = []  # A control input on the latest tap, which keeps the taps in order.
        self._barrier: list[str] = []
        self._passed: list[TapPoint] = []  # The next tap takes the tensors of these points too.
        self._uses_host = self._is_changed = False

    def run(self) -> tuple[str, list[Export], bool]:
        """The copy's name, its exports, and whether it calls the host."""
        function, definition = self._function, self._definition
        at_tensors = [point for point in function.points if point.slots or point.role in ("update", "breakpoint")]
        tapped = [*at_tensors, *self._recipe.more_points(function)] if self._recipe.tap else []
        points = sorted(tapped, key=lambda point: point.position)[::-1]
        for original in function.nodes:
            position = function.position(original.name)
            while points and points[-1].position < position and self._is_computed(points[-1]):
                self._meet(points.pop())
            self._visit(self._nodes.pop(original.name), original, position)
        for point in reversed(points):
            self._meet(point)
        self._add_tap()
        for name, reference in definition.ret.items():
            definition.ret[name] = self._tapped.get(reference, reference)
        for own in self._recipe.exports(function) if self._place.can_export else ():
            reference, position = own.key[0], own.point.position if own.point else 0
            export, reference = replace(own, key=(*self._place.path, reference)), self._tapped.get(reference, reference)
            if export.is_flag:
                export, reference = replace(export, dtype=tf.bool), self._add_flag(reference, export.dtype)
            if export.first_rows:
                export, reference = replace(export, key=(*export.key, "first rows")), self._add_cut(reference, export)
            self._exports.append((position, reference, export))
        self._exports.sort(key=lambda each: each[0])
        for _, reference, export in self._exports:
            add_output(definition, reference, export.dtype.as_datatype_enum)
        if not (self._is_changed or self._uses_host or self._exports):
            return function.name, [], False
        if self._last:
            must_run(definition, self._last[0][1:])
        if self._uses_host:
            definition.signature.is_stateful = True
            self._variant.left_xla |= function.is_xla
            definition.attr.pop(private.XLA_ATTRIBUTE, None)
        definition.signature.name = new_name(function)
        self._variant.keep_alive.append(private.register(definition))
        return definition.signature.name, [export for _, _, export in self._exports], self._uses_host

    def _is_computed(self, point: TapPoint) -> bool:
        """Not so only where a loop was given a later op as an input, which then comes ahead of its turn."""
        return not any(tensor.op.name in self._nodes for tensor in point.tensors)

    def _visit(self, node: Any, original: Any, position: int) -> None:
        node.input[:] = [self._tapped.get(each, each) for each in node.input]
        callees = self._function.callees(original)
        if self._barrier and (callees or (is_variable_op(node.op) and "Read" not in node.op)):
            node.input.extend(self._barrier)
        if draw := self._recipe.seeded_ops.get((*self._place.path, self._function.name, node.name)):
            self._run_on_host(node, draw)
        if self._recipe.stash and has_effect(original) and not self._place.in_xla:
            self._put_aside(self._recipe.stash, original)
        if any(callee.roles for callee in callees):
            self._add_tap()
        outer = self._place
        place = _Place(
            (*outer.path, node.name),
            outer.can_export and node.op in CALLS,
            outer.in_loop or node.op in LOOPS,
            outer.in_xla,
        )
        for attribute, callee in zip(callee_attributes(node) if callees else (), callees, strict=True):
            attribute.name, exports, uses_host = _Rewrite(callee, place, self._recipe, self._variant).run()
            self._is_changed |= attribute.name != callee.name
            for export in exports:
                types = node.attr["Tout"].list.type
                self._exports.append((position - 0.5, f"{node.name}:output:{len(types)}", export))
                types.append(export.dtype.as_datatype_enum)
                node.attr.pop("_output_shapes", None)
                node.ClearField("experimental_type")
            if uses_host:
                self._uses_host = True
                node.op = _STATEFUL.get(node.op, node.op)
                node.attr.pop(private.XLA_ATTRIBUTE, None)
                node.input.extend(each for each in self._last if each != f"^{node.name}")
                self._last = [f"^{node.name}"]

    def _put_aside(self, stash: Stash, node: Any) -> None:
        stash.effects.add(node.name)
        if self._place.in_loop or node.op.startswith(("Collective", "Nccl")):
            stash.misses_effects = True
            return
        results = [(reference, dtype.as_datatype_enum) for reference, dtype in self._function.outputs(node)]
        key = self._function.name, node.name
        stash.put(self._definition, key, results, node.device or devices.HOST, [f"^{node.name}"])
        self._is_changed = True

    def _add_flag(self, reference: str, dtype: Any) -> str:
        definition = self._definition
        finite = add_node(definition, "IsFinite", [reference], T=dtype.as_datatype_enum)
        shape, axis = add_constant(definition, [-1], tf.int32), add_constant(definition, 0, tf.int32)
        flat = add_node(definition, "Reshape", [f"{finite.name}:y:0", shape], T=tf.bool.as_datatype_enum)
        return f"{add_node(definition, 'All', [f'{flat.name}:output:0', axis]).name}:output:0"

    def _add_cut(self, reference: str, export: Export) -> str:
        definition, dtype = self._definition, export.dtype.as_datatype_enum
        bounds = [add_constant(definition, [each], tf.int32) for each in (0, export.first_rows, 1)]
        rows = add_node(definition, "StridedSlice", [reference, *bounds], T=dtype, Index=tf.int32.as_datatype_enum)
        return f"{add_node(definition, 'DeepCopy', [f'{rows.name}:output:0'], T=dtype).name}:y:0"

    def _host_node(
        self, op: str, host: Callable[..., Any], inputs: list[str], takes: list[Any], gives: list[Any], device: str = ""
    ) -> Any:
        takes, gives = ([each.as_datatype_enum for each in dtypes] for dtypes in (takes, gives))
        node = add_node(self._definition, op, inputs, device, Tin=takes, Tout=gives)
        node.attr["token"].s = private.host_function_token(host)
        self._variant.keep_alive.append(host)
        self._uses_host = True
        return node

    def _run_on_host(self, node: Any, draw: Callable[..., Any]) -> None:
        op = self._function.op(node.name)
        takes, gives = [each.dtype for each in op.inputs], [op.outputs[0].dtype]
        host = self._host_node("PyFunc", draw, list(node.input), takes, gives)
        node.op, node.input[:] = "Identity", [f"{host.name}:output:0"]
        node.attr.clear()
        node.attr["T"].type = op.outputs[0].dtype.as_datatype_enum

    def _meet(self, point: TapPoint) -> None:
        """The graph waits only where a stop may come. The points between those share taps, and hold no op up."""
        if self._passed and _device_of(point) != _device_of(self._passed[-1]):
            self._add_tap()
        self._passed.append(point)
        if point.role in _BARRIERS or self._recipe.waits_at(point):
            self._add_tap(waits=True)
        elif len(self._passed) == _POINTS_PER_TAP:
            self._add_tap()

    def _add_tap(self, waits: bool = False) -> None:
        points, self._passed = self._passed, []
        if not (points and self._recipe.tap):
            return
        tensors, references = [each for point in points for each in point.tensors], self._function.references
        inputs = [self._tapped.get(references[each.name], references[each.name]) for each in tensors]
        held = points[-1].tensors if waits else []
        takes, gives = [each.dtype for each in tensors], [each.dtype for each in held]
        host = private.taking_tensors(self._recipe.tap(points, waits), gives)
        node = self._host_node("EagerPyFunc", host, [*inputs, *self._last], takes, gives, _device_of(points[-1]))
        # Later ops take the tap's output, so they wait while it is paused, and see an edit.
        for place, tensor in enumerate(held):
            self._tapped[references[tensor.name]] = f"{node.name}:output:{place}"
        self._last = [f"^{node.name}"]
        if points[-1].role in _BARRIERS:
            self._barrier = self._last


def _device_of(point: TapPoint) -> str:
    """A tap runs where its tensors are, so that none of them is copied."""
    if any(each.dtype == tf.string for each in point.tensors):
        return devices.HOST
    return str(point.tensors[0].device) if point.tensors else ""
