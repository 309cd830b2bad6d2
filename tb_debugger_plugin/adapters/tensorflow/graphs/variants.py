"""A variant is a copy of a compiled function that calls back at its tap points, or returns more of its tensors.

They are made from the finished definition, gradients included. So no Python code runs again, nothing has
to be differentiated through a tap, and the function's own trace stays as it is for when nothing is asked.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from .. import private
from .annotations import TapPoint
from .functions import CALLS, Function, Key, callee_attributes, is_variable_op

_NUMBERS = itertools.count()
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


@dataclass(frozen=True)
class Recipe:
    """A recipe says how a variant differs from its function."""

    # The tensors to return from a function. Those inside loops and conditionals cannot be.
    exports: Callable[[Function], Iterable[Export]] = lambda _: ()
    # Gives the host function for a point. It takes the point's tensors and returns them, perhaps edited.
    tap: Callable[[TapPoint], Callable[..., Any]] | None = None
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


def new_name(function: Function) -> str:
    return f"{function.name}_tb_debugger_{next(_NUMBERS)}"


def add_node(definition: Any, op: str, inputs: Sequence[str], **types: int | Sequence[int]) -> Any:
    node = definition.node_def.add(name=f"tb_debugger/{op}_{len(definition.node_def)}", op=op, input=inputs)
    for name, value in types.items():
        if isinstance(value, int):
            node.attr[name].type = value
        else:
            node.attr[name].list.SetInParent()
            node.attr[name].list.type.extend(value)
    return node


def add_output(definition: Any, reference: str, dtype: int) -> None:
    name = f"tb_debugger_output_{len(definition.signature.output_arg)}"
    definition.signature.output_arg.add(name=name, type=dtype)
    definition.ret[name] = reference


def must_run(definition: Any, node: str) -> None:
    definition.signature.is_stateful = True
    definition.signature.control_output.append("tb_debugger_last")
    definition.control_ret["tb_debugger_last"] = node


def build(function: Function, recipe: Recipe) -> Variant:
    variant = Variant(function.name, len(function.definition.signature.output_arg))
    variant.has_taps = recipe.tap is not None
    variant.name, variant.exports, variant.calls_host = _Rewrite(function, (), recipe, variant, True).run()
    return variant


class _Rewrite:
    def __init__(self, function: Function, path: Key, recipe: Recipe, variant: Variant, can_export: bool) -> None:
        self._function, self._path, self._recipe, self._variant = function, path, recipe, variant
        self._can_export = can_export
        self._definition = private.FunctionDef()
        self._definition.CopyFrom(function.definition)
        self._nodes = {node.name: node for node in self._definition.node_def}
        self._tapped: dict[str, str] = {}  # From a tensor to the latest tap's output for it.
        self._exports: list[tuple[float, str, Export]] = []
        self._last: list[str] = []  # A control input on the latest tap, which keeps the taps in order.
        self._barrier: list[str] = []
        self._uses_host = self._is_changed = False

    def run(self) -> tuple[str, list[Export], bool]:
        """The copy's name, its exports, and whether it calls the host."""
        function, definition = self._function, self._definition
        points = (
            [point for point in reversed(function.points) if point.slots or point.role in ("update", "breakpoint")]
            if self._recipe.tap
            else []
        )
        for original in function.nodes:
            position = function.position(original.name)
            while points and points[-1].position < position and self._is_computed(points[-1]):
                self._add_tap(points.pop())
            self._visit(self._nodes.pop(original.name), original, position)
        for point in reversed(points):
            self._add_tap(point)
        for name, reference in definition.ret.items():
            definition.ret[name] = self._tapped.get(reference, reference)
        for own in self._recipe.exports(function) if self._can_export else ():
            reference, position = own.key[0], own.point.position if own.point else 0
            export = replace(own, key=(*self._path, reference))
            self._exports.append((position, self._tapped.get(reference, reference), export))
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
        return not any(tensor.op.name in self._nodes for slot in point.slots for tensor in slot.tensors)

    def _visit(self, node: Any, original: Any, position: int) -> None:
        node.input[:] = [self._tapped.get(each, each) for each in node.input]
        callees = self._function.callees(original)
        if self._barrier and (callees or (is_variable_op(node.op) and "Read" not in node.op)):
            node.input.extend(self._barrier)
        if draw := self._recipe.seeded_ops.get((*self._path, self._function.name, node.name)):
            self._run_on_host(node, draw)
        for attribute, callee in zip(callee_attributes(node) if callees else (), callees, strict=True):
            path, can_export = (*self._path, node.name), self._can_export and node.op in CALLS
            attribute.name, exports, uses_host = _Rewrite(callee, path, self._recipe, self._variant, can_export).run()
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

    def _host_node(self, host: Callable[..., Any], inputs: list[str], takes: list[Any], gives: list[Any]) -> Any:
        types = {"Tin": [each.as_datatype_enum for each in takes], "Tout": [each.as_datatype_enum for each in gives]}
        node = add_node(self._definition, "PyFunc", inputs, **types)
        node.attr["token"].s = private.host_function_token(host)
        self._variant.keep_alive.append(host)
        self._uses_host = True
        return node

    def _run_on_host(self, node: Any, draw: Callable[..., Any]) -> None:
        op = self._function.op(node.name)
        host = self._host_node(draw, list(node.input), [each.dtype for each in op.inputs], [op.outputs[0].dtype])
        node.op, node.input[:] = "Identity", [f"{host.name}:output:0"]
        node.attr.clear()
        node.attr["T"].type = op.outputs[0].dtype.as_datatype_enum

    def _add_tap(self, point: TapPoint) -> None:
        assert self._recipe.tap is not None
        tensors = [tensor for slot in point.slots for tensor in slot.tensors]
        references = [self._function.references[tensor.name] for tensor in tensors]
        dtypes = [tensor.dtype for tensor in tensors]
        inputs = [self._tapped.get(each, each) for each in references]
        node = self._host_node(self._recipe.tap(point), [*inputs, *self._last], dtypes, dtypes)
        # Later ops take the tap's output, so they wait while it is paused, and see an edit.
        for place, reference in enumerate(references):
            if dtypes[place] != tf.string:
                self._tapped[reference] = f"{node.name}:output:{place}"
        self._last = [f"^{node.name}"]
        if point.role in ("update", "gradients", "breakpoint"):
            self._barrier = self._last
