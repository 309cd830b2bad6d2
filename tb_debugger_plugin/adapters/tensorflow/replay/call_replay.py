"""Running a recorded call again, op by op and on copies of its variables, without disturbing the program."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ....agent.faults.nonfinite import replays
from ....agent.spill import Spill
from ....agent.values import Value
from ....schema.catalog import TensorInfo
from ....schema.moment import Moment
from ....tensors.limits import MIB
from ...common.heap import trim_heap
from .. import devices, private
from ..graphs.annotations import PLAIN
from ..graphs.functions import DATASET_LOOPS, Function, is_unrepeatable
from ..graphs.interpreter import Interpreter, Scope, run_alone
from ..recording.records import RecordedCall
from ..values import TensorValue, has_numbers, read_variable
from .pipelines import is_repeatable

_MOST_OPS = 500_000
# The replay's small records lie between freed tensors, which keeps glibc from using their memory again.
_BYTES_BETWEEN_TRIMS = 128 * MIB


class CannotReplay(Exception):
    """The call does something that is not safe to do twice."""


class Reached(Exception):
    """The wanted tensor is computed, so the rest of the call need not run."""


class ShownTensors:
    """The latest replayed value of each tensor that the tab lists, written out for the stop."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self.tensors: dict[str, tuple[str, Value, Moment]] = {}
        self.has_overflowed = False
        self._is_settled = False
        self._bytes = 0

    def settle(self) -> None:
        """Note that the pass that went wrong is over, so that a later one only adds what is missing."""
        self._is_settled = True

    def keep(self, info: TensorInfo, tensor: Any, moment: Moment) -> None:
        """Keep the tensor if it fits. Layers' inputs get only spare room, as they mostly repeat other tensors."""
        is_spare = info.kind == "layer_input" and self._bytes >= replays.SHOWN_BYTES // 8
        if is_spare or (self._is_settled and info.name in self.tensors):
            return
        if earlier := self.tensors.pop(info.name, None):
            self._bytes -= earlier[1].nbytes
        fits = self._bytes + devices.bytes_of(tensor) <= replays.SHOWN_BYTES
        if fits and (kept := self._spill.try_keep(TensorValue(tensor))):
            self.tensors[info.name] = info.name, kept, moment
            self._bytes += kept.nbytes
        else:
            self.has_overflowed = True


class CallReplay(Interpreter):
    """One replay of a call. A variable's copy shares its memory until it is written, so only an update copies any."""

    def __init__(self, recorded: RecordedCall, shown: ShownTensors | None = None) -> None:
        self.batch: dict[str, Any] = {}  # The inputs of its models and the labels of its losses.
        self._recorded, self._shown = recorded, shown
        self._copies: dict[int, Any] = {}  # By the id of the variable's handle.
        self._ops = 0
        self._untrimmed_bytes = 0
        for place, handle in enumerate(recorded.inputs):
            if handle.dtype == tf.resource and (dtype := private.variable_dtype(handle)) is not None:
                value = recorded.earlier[place] if place in recorded.earlier else read_variable(handle, dtype)
                self._copies[id(handle)] = private.plain_variable(value)

    def run_call(self) -> list[Any]:
        """Return the call's outputs, or raise `CannotReplay`, `Reached` or the error of one of its ops."""
        return self.call(self._recorded.function, self._recorded.inputs, Scope(self._recorded.context))

    def computed(self, function: Function, reference: str, tensor: Any, scope: Scope) -> None:
        for info in function.listed.get(reference, ()):
            if info.kind in ("input", "labels") and not scope.in_control_flow:
                self.batch[info.name] = tensor
            if self._shown:
                self._shown.keep(info, tensor, self._recorded.moment)

    def evaluate(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        if node.op in DATASET_LOOPS and not isinstance(inputs[0], Iterator):
            bodies = [each.graph for each in function.callees(node) if private.LOOP_BODY not in each.name]
            if not is_repeatable(inputs[0], bodies):
                raise CannotReplay("going through its dataset again could disturb the program")
        return super().evaluate(function, node, inputs, scope)

    def run_node(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise CannotReplay(f"it runs over {_MOST_OPS:,} ops")
        # `steps_per_execution` hands a batch over as an optional. Its tensors are noted as if they were exported.
        is_batch = node.op == "OptionalGetValue" and not scope.in_control_flow and scope.context == PLAIN
        outputs = self._real_outputs(function, node, scope) if is_batch or is_unrepeatable(node) else None
        if outputs is None:
            if is_unrepeatable(node) and "seed2" not in node.attr:
                raise CannotReplay(f"running {node.op} again could disturb the program")
            outputs = self._execute(function, node, inputs, scope.in_xla)
            if is_batch:
                self._recorded.add_exports(dict(zip(scope.keys(function, node), outputs, strict=True)))
        self._untrimmed_bytes += sum(devices.bytes_of(each) for each in outputs if has_numbers(each.dtype))
        if self._untrimmed_bytes > _BYTES_BETWEEN_TRIMS:
            self._untrimmed_bytes = 0
            trim_heap()
        return outputs

    def _real_outputs(self, function: Function, node: Any, scope: Scope) -> list[Any] | None:
        """Return what a node that must not run twice gave in the real call, if that was kept."""
        exported = self._recorded.exported
        keys = scope.keys(function, node)
        return [exported[key] for key in keys] if all(key in exported for key in keys) else None

    def _execute(self, function: Function, node: Any, inputs: list[Any], in_xla: bool) -> list[Any]:
        resources = (each for each in inputs if each.dtype == tf.resource)
        if "Lookup" not in node.op and any(id(each) not in self._copies for each in resources):
            raise CannotReplay(f"{node.op} uses a resource that cannot be copied")
        inputs = [self._copies[id(each)].handle if id(each) in self._copies else each for each in inputs]
        try:
            return run_alone(function, node, inputs, xla=in_xla and node.op.startswith("Stateless"))
        except tf.errors.OpError:
            if not in_xla:
                raise
            return run_alone(function, node, inputs, xla=True)  # XLA lets pass what a plain kernel refuses.
