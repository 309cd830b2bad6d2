"""This runs a call again, op by op and on copies of its variables, without disturbing the program."""

from typing import Any

import tensorflow as tf

from ....tensors.limits import MIB
from ...common.heap import trim_heap
from .. import devices, private
from ..graphs.annotations import Setting
from ..graphs.functions import Function, Key, is_unrepeatable
from ..graphs.interpreter import Interpreter, run_alone
from ..values import has_numbers, read_variable
from .entries import Called

_MOST_OPS = 500_000
# The replay's small records lie between freed tensors, which keeps glibc from using their memory again.
_BYTES_BETWEEN_TRIMS = 128 * MIB


class CannotReplay(Exception):
    """The call does something that is not safe to do twice."""


class Reached(Exception):
    """The wanted tensor is computed, so the rest of the call need not run."""


class Rerun(Interpreter):
    """A variable's copy shares its memory until it is written, so stopping ahead of the update copies no weight."""

    def __init__(self, called: Called) -> None:
        self.called, self.in_xla = called, False
        self.copies: dict[int, Any] = {}  # The key is the id of the variable's handle.
        self._ops = self._untrimmed_bytes = 0
        for place, handle in enumerate(called.inputs):
            if handle.dtype == tf.resource and (dtype := private.variable_dtype(handle)) is not None:
                value = called.earlier[place] if place in called.earlier else read_variable(handle, dtype)
                self.copies[id(handle)] = private.plain_variable(value)

    def call(self, function: Function, args: list[Any], path: Key | None, setting: Setting) -> list[Any]:
        was_in_xla, self.in_xla = self.in_xla, self.in_xla or function.is_xla
        outputs = self.step_through(function, args, path, setting)
        self.in_xla = was_in_xla
        return outputs

    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise CannotReplay(f"it runs over {_MOST_OPS:,} ops")
        if node.op == "OptionalGetValue" and path is not None and setting == Setting():
            outputs = self.recorded(function, node, path) or self._unpack_batch(function, node, inputs, path)
        elif not is_unrepeatable(node):
            outputs = self._execute(function, node, inputs)
        elif (recorded := self.recorded(function, node, path)) is not None:
            outputs = recorded
        elif "seed2" in node.attr:
            outputs = self._execute(function, node, inputs)
        else:
            raise CannotReplay(f"running {node.op} again could disturb the program")
        self._untrimmed_bytes += sum(devices.bytes_of(each) for each in outputs if has_numbers(each.dtype))
        if self._untrimmed_bytes > _BYTES_BETWEEN_TRIMS:
            self._untrimmed_bytes = 0
            trim_heap()
        return outputs

    def recorded(self, function: Function, node: Any, path: Key | None) -> list[Any] | None:
        """Gives what a node that must not run twice gave in the real call, if that was kept."""
        exported = self.called.exported if path is not None else {}
        keys = [(*(path or ()), reference) for reference, _ in function.outputs(node)]
        return [exported[key] for key in keys] if all(key in exported for key in keys) else None

    def _unpack_batch(self, function: Function, node: Any, inputs: list[Any], path: Key) -> list[Any]:
        """`steps_per_execution` hands a batch over as an optional. Its tensors are noted as if they were exported."""
        outputs = self._execute(function, node, inputs)
        keys = [(*path, reference) for reference, _ in function.outputs(node)]
        self.called.exported |= dict(zip(keys, outputs, strict=True))
        return outputs

    def _execute(self, function: Function, node: Any, inputs: list[Any]) -> list[Any]:
        if "Lookup" not in node.op and any(
            each.dtype == tf.resource and id(each) not in self.copies for each in inputs
        ):
            raise CannotReplay(f"{node.op} uses a resource that cannot be copied")
        inputs = [self.copies[id(each)].handle if id(each) in self.copies else each for each in inputs]
        try:
            return run_alone(function, node, inputs, xla=self.in_xla and node.op.startswith("Stateless"))
        except tf.errors.OpError:
            if not self.in_xla:
                raise
            return run_alone(function, node, inputs, xla=True)  # XLA lets pass what a plain kernel refuses.
