"""Variants: copies of a compiled function that call back at its tap points, or return more of its tensors.

They are made from the finished definition, gradients included. So no Python code runs again, nothing has
to be differentiated through a tap, and the function's own trace stays as it is for when nothing is asked.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import tensorflow as tf

from ....agent.contract import MarkedLines
from .. import devices, private
from .annotations import TapPoint
from .function_defs import add_constant, add_node, add_op, add_output, must_run, new_name, reduce_all
from .functions import DATASET_LOOPS, LOOPS, Function, Key, callee_attributes, has_effect, is_variable_op
from .interpreter import Scope
from .staging import Staging

_ALWAYS_WAITING = ("update", "gradients", "breakpoint", "line")
_POINTS_PER_TAP = 16  # Their tensors stay alive until that tap has run.
_BOOL = tf.bool.as_datatype_enum
OUTPUTS_ARE_FINE = ("outputs are fine",)  # The key of the export which says that no model gave a NaN or +Inf.
_STATEFUL = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessWhile": "While",
    "StatelessIf": "If",
    "StatelessCase": "Case",
}


@dataclass(frozen=True)
class Export:
    """A tensor that a variant returns beside the function's own outputs."""

    key: Key
    dtype: Any
    point: TapPoint | None = None
    name: str = ""
    is_checked: bool = False  # It is a loss or a weight's gradient.
    is_loss: bool = False  # Without a `point`, it is one that the function does not differentiate.
    first_rows: int = 0  # Only so many rows are returned, as a copy, which lets the tensor itself go.
    is_flag: bool = False  # Only one boolean is returned, which says whether the tensor is finite.


@dataclass(frozen=True)
class VariantSpec:
    """How a variant is to differ from its function."""

    # The tensors to return from a function. Those inside loops and conditionals cannot be.
    exports: Callable[[Function], Iterable[Export]]
    # Gives the Python function for a tap, which takes the tensors of several points. If the graph waits at the last
    # of them, which the second argument says, the function returns that one's tensors, perhaps edited.
    tap: Callable[[Sequence[TapPoint], bool], Callable[..., Any]] | None = None
    waits_at: frozenset[str] = frozenset()  # The names of tensors.
    lines: MarkedLines = frozenset()  # These are tapped beside a function's own points.
    seeded_ops: Mapping[Key, Callable[..., Any]] = field(default_factory=dict)


class Variant(NamedTuple):
    """A registered copy of a function, which can be called by its name. Its exports follow the function's outputs."""

    name: str
    exports: Sequence[Export] = ()
    calls_host: bool = False
    left_xla: bool = False
    keep_alive: Sequence[Any] = ()


class Rewrite:
    """The making of one function's variant, and of variants of the functions that it calls."""

    def __init__(self, function: Function, spec: VariantSpec, staging: Staging | None, scope: Scope) -> None:
        self._verdicts: list[str] | None = None  # On its models' outputs, if it is to give one of them all.
        self._function, self._spec, self._staging = function, spec, staging
        self._scope = scope.within(function)
        self._definition = private.FunctionDef()
        self._definition.CopyFrom(function.definition)
        self._nodes = {node.name: node for node in self._definition.node_def}
        self._tapped: dict[str, str] = {}  # From a tensor to the latest tap's output for it.
        self._exports: list[tuple[float, str, Export]] = []
        self._last: list[str] = []  # A control input on the latest tap, which keeps the taps in order.
        # Where the graph waits, no variable is read or written, so that one which is set there takes effect in turn.
        self._barrier: list[str] = []
        self._variable_ops: list[str] = []  # Control inputs on those since the barrier.
        self._passed: list[TapPoint] = []  # The next tap takes the tensors of these points too.
        self._keep_alive: list[Any] = []
        self._uses_host = self._is_changed = self._left_xla = False

    def judging_outputs(self, in_loop: bool = False, is_condition: bool = False) -> "Rewrite":
        """Have the variant's last output say whether its models' outputs are fine. A loop carries that round."""
        signature, shapes = self._definition.signature, self._definition.attr
        if in_loop:
            signature.input_arg.add(name="tb_debugger_verdict", type=_BOOL)
            if private.INPUT_SHAPES in shapes:
                shapes[private.INPUT_SHAPES].list.shape.add()
        if not is_condition:
            self._verdicts = [
                signature.input_arg[-1].name if in_loop else add_constant(self._definition, True, tf.bool)
            ]
        self._is_changed = True
        return self

    def run(self) -> Variant:
        function, definition = self._function, self._definition
        at_tensors = [point for point in function.points if point.symbols or point.role in ("update", "breakpoint")]
        tapped = [*at_tensors, *function.line_points(self._spec.lines)] if self._spec.tap else []
        points = sorted(tapped, key=lambda point: point.position)[::-1]
        for original in function.nodes:
            position = function.position(original.name)
            while points and points[-1].position < position and self._is_computed(points[-1]):
                self._meet(points.pop())
            self._visit(self._nodes.pop(original.name), original, position)
        for point in reversed(points):
            self._meet(point)
        self._add_tap()
        for output, reference in definition.ret.items():
            definition.ret[output] = self._tapped.get(reference, reference)
        for own in self._spec.exports(function) if not self._scope.in_control_flow else ():
            self._add_export(own)
        self._exports.sort(key=lambda each: each[0])
        for _, reference, export in self._exports:
            add_output(definition, reference, export.dtype.as_datatype_enum)
        exports = [export for _, _, export in self._exports]
        if self._verdicts:
            add_output(definition, self._verdict(self._verdicts), _BOOL)
            exports += [] if self._scope.path else [Export(OUTPUTS_ARE_FINE, tf.bool)]
        if not (self._is_changed or self._uses_host or self._exports):
            return Variant(function.name)
        if self._last:
            must_run(definition, self._last[0][1:])
        if self._uses_host:
            definition.signature.is_stateful = True
            self._left_xla |= function.is_xla
            definition.attr.pop(private.XLA_ATTRIBUTE, None)
        name = definition.signature.name = new_name(function)
        self._keep_alive.append(private.register(definition))
        return Variant(name, exports, self._uses_host, self._left_xla, self._keep_alive)

    def _verdict(self, of_callees: list[str]) -> str:
        definition, own = self._definition, []
        for reference, dtype in self._function.model_outputs.items():
            inputs = [self._tapped.get(reference, reference), add_constant(definition, math.inf, dtype)]
            own.append(
                reduce_all(definition, "All", add_op(definition, "Less", inputs, T=dtype.as_datatype_enum), _BOOL)
            )
        return reduce_all(definition, "All", add_op(definition, "Pack", [*of_callees, *own], T=_BOOL), _BOOL)

    def _is_computed(self, point: TapPoint) -> bool:
        """Return whether its tensors' ops have been visited. A loop that takes a later op comes ahead of its turn."""
        return not any(tensor.op.name in self._nodes for tensor in point.tensors)

    def _visit(self, node: Any, original: Any, position: int) -> None:
        node.input[:] = [self._tapped.get(each, each) for each in node.input]
        callees = self._function.callees(original)
        scope = self._scope
        if draw := self._spec.seeded_ops.get((*scope.path, self._function.whole.name, node.name)):
            self._run_on_host(node, draw)
        if self._staging and has_effect(original) and not scope.in_xla:
            self._is_changed |= self._staging.put_effect(self._definition, self._function, original, scope.in_loop)
        if any(callee.roles for callee in callees):
            self._add_tap()
        if self._spec.tap and (callees or is_variable_op(node.op)):
            node.input.extend(self._barrier)
            self._variable_ops.append(f"^{node.name}")
        is_judged = self._verdicts and node.op not in DATASET_LOOPS and any(each.has_outputs for each in callees)
        is_loop = node.op in LOOPS
        for attribute, callee in zip(callee_attributes(node) if callees else (), callees, strict=True):
            rewrite = Rewrite(callee, self._spec, self._staging, scope.beneath(node))
            inner = (rewrite.judging_outputs(is_loop, is_loop and callee is callees[0]) if is_judged else rewrite).run()
            attribute.name = inner.name
            self._is_changed |= inner.name != callee.name
            self._left_xla |= inner.left_xla
            self._keep_alive += inner.keep_alive
            for export in inner.exports:
                self._exports.append((position - 0.5, _add_result(node, export.dtype.as_datatype_enum), export))
            if inner.calls_host:
                self._uses_host = True
                node.op = _STATEFUL.get(node.op, node.op)
                node.attr.pop(private.XLA_ATTRIBUTE, None)
                node.input.extend({*self._last} - {f"^{node.name}", *node.input})
                self._last = self._barrier = [f"^{node.name}"]
        if is_judged and self._verdicts:
            if is_loop:
                node.input.insert(len(node.attr["T"].list.type), self._verdicts[0])
            self._verdicts.append(_add_result(node, _BOOL))

    def _add_export(self, own: Export) -> None:
        definition = self._definition
        export = replace(own, key=(*self._scope.path, *own.key))
        reference = self._tapped.get(own.key[0], own.key[0])
        dtype = own.dtype.as_datatype_enum
        if own.is_flag:
            finite = add_op(definition, "IsFinite", [reference], T=dtype)
            reference = reduce_all(definition, "All", finite, tf.bool.as_datatype_enum)
            export = replace(export, dtype=tf.bool)
        elif own.first_rows:
            bounds = [add_constant(definition, [each], tf.int32) for each in (0, own.first_rows, 1)]
            rows = add_op(definition, "StridedSlice", [reference, *bounds], T=dtype, Index=tf.int32.as_datatype_enum)
            reference = add_op(definition, "DeepCopy", [rows], T=dtype)
            export = replace(export, key=(*export.key, "first rows"))
        self._exports.append((own.point.position if own.point else 0, reference, export))

    def _host_node(self, op: str, host: Any, inputs: list[str], takes: Any, gives: Any, device: str = "") -> Any:
        takes, gives = ([each.dtype.as_datatype_enum for each in tensors] for tensors in (takes, gives))
        node = add_node(self._definition, op, inputs, device, Tin=takes, Tout=gives)
        node.attr["token"].s = private.host_function_token(host)
        self._keep_alive.append(host)
        self._uses_host = True
        return node

    def _run_on_host(self, node: Any, draw: Callable[..., Any]) -> None:
        op = self._function.op(node.name)
        host = self._host_node("PyFunc", draw, list(node.input), op.inputs, op.outputs[:1])
        node.op = "Identity"
        node.input[:] = [f"{host.name}:output:0"]
        node.attr.clear()
        node.attr["T"].type = op.outputs[0].dtype.as_datatype_enum

    def _meet(self, point: TapPoint) -> None:
        """Add the point to a tap. The graph waits only where a stop may come, and the points between share taps."""
        if self._passed and _device_of(point) != _device_of(self._passed[-1]):
            self._add_tap()
        self._passed.append(point)
        if point.role in _ALWAYS_WAITING or (point.role == "tensor" and point.symbols[0].name in self._spec.waits_at):
            self._add_tap(waits=True)
        elif len(self._passed) == _POINTS_PER_TAP:
            self._add_tap()

    def _add_tap(self, waits: bool = False) -> None:
        points, self._passed = self._passed, []
        if not (points and self._spec.tap):
            return
        references = self._function.references
        tensors = [each for point in points for each in point.tensors]
        inputs = [self._tapped.get(references[each.name], references[each.name]) for each in tensors]
        held = points[-1].tensors if waits else []
        host = private.taking_tensors(self._spec.tap(points, waits), [each.dtype for each in held])
        inputs += dict.fromkeys([*self._last, *(self._variable_ops if waits else ())])
        node = self._host_node("EagerPyFunc", host, inputs, tensors, held, _device_of(points[-1]))
        # Later ops take the tap's output, so they wait while it is paused, and see an edit.
        for place, tensor in enumerate(held):
            self._tapped[references[tensor.name]] = f"{node.name}:output:{place}"
        self._last = [f"^{node.name}"]
        if waits:
            self._barrier, self._variable_ops = self._last, []


def _add_result(node: Any, dtype: int) -> str:
    """Give one more output to a node that calls functions, and return the reference to it."""
    types = node.attr["T" if node.op in LOOPS else "Tout"].list.type
    types.append(dtype)
    if "output_shapes" in node.attr and (shapes := node.attr["output_shapes"].list.shape):
        shapes.add()
    node.attr.pop(private.OUTPUT_SHAPES, None)
    node.ClearField("experimental_type")
    return f"{node.name}:output:{len(types) - 1}"


def _device_of(point: TapPoint) -> str:
    """Return where the point's tap runs: where its tensors are, so that none of them is copied."""
    if any(each.dtype == tf.string for each in point.tensors):
        return devices.HOST
    return str(point.tensors[0].device) if point.tensors else ""
