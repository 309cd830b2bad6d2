"""This runs a call again, op by op and on copies of its variables, to see what happened inside it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ....schema.moment import Moment
from .. import private
from ..graphs.annotations import Setting
from ..graphs.functions import Function, Key, is_unrepeatable
from ..graphs.interpreter import Interpreter, run_alone
from ..graphs.variants import Export, Recipe, build
from ..values import read_variable

_MOST_OPS = 500_000


@dataclass(slots=True, eq=False)
class Executed:
    """This op has run. `where` is its graph op, or the code and line of the user's that ran it eagerly."""

    type: str
    inputs: Any
    outputs: Any
    setting: Setting
    where: Any
    thread: int = 0


@dataclass(eq=False)
class Called:
    """This call of a compiled function has run."""

    function: Function
    inputs: list[Any]
    outputs: list[Any]
    setting: Setting
    moment: Moment
    is_running: bool = False  # Python has not returned from the call yet, so its stack can still be read.
    is_judged: bool = False  # Its losses have been looked at.
    has_raised: bool = False
    named: dict[str, Any] = field(default_factory=dict)  # These are the exported tensors that have a name.
    exported: dict[Key, Any] = field(default_factory=dict)
    earlier: dict[int, Any] = field(default_factory=dict)  # What each variable held, by its argument's position.


class CannotReplay(Exception):
    """The call does something that is not safe to do twice."""


class Replay(Interpreter):
    """It is one repetition of a call, with every op that it ran."""

    def __init__(self, called: Called) -> None:
        self.ops: list[Executed] = []
        self.pairs: list[tuple[Any, Any]] = []  # Each tensor that the real call gave, and the replay's.
        self.named: dict[str, Any] = {}  # These are the replay's values of the tensors that the tab lists.
        self.called = called
        self._known: dict[Key, Any] = {}
        self._in_xla = False
        self._copies: dict[int, Any] = {}
        for place, handle in enumerate(called.inputs):
            if handle.dtype == tf.resource and (dtype := private.variable_dtype(handle)) is not None:
                value = called.earlier[place] if place in called.earlier else read_variable(handle, dtype)
                self._copies[id(handle)] = private.plain_variable(value)

    def run(self) -> None:
        called = self.called
        self.pairs += zip(called.outputs, self.call(called.function, called.inputs, (), called.setting), strict=False)

    def call(self, function: Function, args: list[Any], path: Key | None, setting: Setting) -> list[Any]:
        was_in_xla, self._in_xla = self._in_xla, self._in_xla or function.is_xla
        if function.is_xla and not was_in_xla and path is not None:
            self._ask_xla(function, args, path)
        outputs, values = self.step_through(function, args, path, setting)
        self._in_xla = was_in_xla
        exported = self.called.exported
        self.pairs += [(real, values[key[-1]]) for key, real in exported.items() if key[:-1] == path]
        for point in function.points:
            if point.role in ("tensor", "gradients", "update"):
                dense = (slot for slot in point.slots if len(slot.tensors) == 1)
                self.named |= {slot.info.name: values[function.references[slot.tensors[0].name]] for slot in dense}
        return outputs

    def _ask_xla(self, function: Function, args: list[Any], path: Key) -> None:
        """Some NaNs exist only under XLA, and its random numbers are its own: take its word for each tensor."""
        variant = build(function, Recipe(_float_outputs))
        spare = {key: private.plain_variable(copy.read_value()) for key, copy in self._copies.items()}
        inputs = [spare[id(each)].handle if id(each) in spare else each for each in args]
        try:
            results = private.call(variant.name, inputs, variant.outputs + len(variant.exports))
        except tf.errors.OpError:
            return  # Plain kernels may still reproduce it. The comparison at the end tells.
        self._known |= {
            (*path, *e.key): each for e, each in zip(variant.exports, results[variant.outputs :], strict=True)
        }

    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        if len(self.ops) > _MOST_OPS:
            raise CannotReplay(f"it runs over {_MOST_OPS:,} ops")
        keys = [(*(path or ()), reference) for reference, _ in function.outputs(node)]
        source = self.called.exported if is_unrepeatable(node) else self._known
        if keys and path is not None and all(key in source for key in keys):
            outputs = [source[key] for key in keys]
        elif is_unrepeatable(node) and not keys:
            return []
        elif is_unrepeatable(node) and "seed2" not in node.attr:
            raise CannotReplay(f"running {node.op} again could disturb the program")
        else:
            outputs = self._execute(function, node, inputs)
        self.ops.append(Executed(node.op, inputs, outputs, setting, function.op(node.name)))
        return outputs

    def _execute(self, function: Function, node: Any, inputs: list[Any]) -> list[Any]:
        if "Lookup" not in node.op and any(
            each.dtype == tf.resource and id(each) not in self._copies for each in inputs
        ):
            raise CannotReplay(f"{node.op} uses a resource that cannot be copied")
        inputs = [self._copies[id(each)].handle if id(each) in self._copies else each for each in inputs]
        try:
            return run_alone(function, node, inputs, xla=self._in_xla and node.op.startswith("Stateless"))
        except tf.errors.OpError:
            if not self._in_xla:
                raise
            return run_alone(function, node, inputs, xla=True)  # XLA lets pass what a plain kernel refuses.


def _float_outputs(function: Function) -> Iterator[Export]:
    for node in function.nodes:
        outputs = function.outputs(node)
        is_plain = not function.callees(node) and node.op not in ("Const", "Identity") and not is_unrepeatable(node)
        if is_plain and all(dtype.is_floating for _, dtype in outputs):
            yield from (Export((reference,), dtype) for reference, dtype in outputs)
