"""Replaying a call to see which ops gave non-finite values, and comparing the outcome with the real call's."""

from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from ....agent.faults.nonfinite import replays
from ....agent.stacks import current_stack
from ....tensors.summary import blocks
from ..graphs.functions import VARIABLE_WRITES, Function, Key, is_unrepeatable
from ..graphs.interpreter import Scope
from ..recording.records import RecordedCall, RecordedOp
from ..values import TensorValue, flaws_of, is_bad_output, read_variable
from .call_replay import CallReplay, CannotReplay, Reached, ShownTensors
from .decisions import deciding_input
from .provenance import Provenance
from .xla_finiteness import XlaFiniteness

NOT_REPRODUCED = (
    f"{replays.NOT_REPRODUCED} The step depends on something that cannot be replayed, such as random draws inside a "
    "loop."
)


class OriginReplay(CallReplay):
    """A replay that hands each op to the provenance as it runs, so that no tensor outlives its use."""

    def __init__(
        self, call: RecordedCall, provenance: Provenance, shown: ShownTensors | None, is_running: bool, asks_xla: bool
    ) -> None:
        """With `asks_xla`, XLA's word is taken wherever it differs from plain kernels on what is finite.

        While a call `is_running`, Python has not returned from it, and its variables are as it left them.
        """
        super().__init__(call, shown if call.moment.batch is None else None)
        self.is_reproduced = True  # What the real call gave is finite exactly where the replay's is.
        self.met_xla = False
        self._agrees = True  # Its numbers are the replay's too, up to rounding.
        self._provenance, self._is_running, self._asks_xla = provenance, is_running, asks_xla
        self._caller = current_stack() if is_running else ()
        self._xla: XlaFiniteness | None = None
        self._awaited: set[Key] = set()
        self._has_met_output = False

    def run(self, suspect: Any) -> str:
        """Return a caveat, if there is one. If the suspect is a loss or a gradient, stop ahead of the last update."""
        recorded = self._recorded
        if any(recorded.exported[key] is suspect for key in recorded.checked):
            self._awaited = set(recorded.checked)
        try:
            with suppress(Reached):
                for real, replayed in zip(recorded.outputs, self.run_call(), strict=False):
                    self._compare(real, replayed)
                for place in recorded.earlier if self._is_running else ():
                    copy = self._copies[id(recorded.inputs[place])]
                    real = read_variable(recorded.inputs[place], copy.dtype)
                    self.is_reproduced &= not flaws_of(real) or bool(flaws_of(copy.read_value()))
        except (CannotReplay, tf.errors.OpError) as error:
            return replays.could_not_run(getattr(error, "message", error))
        return NOT_REPRODUCED if not self.is_reproduced else "" if self._agrees else replays.DIFFERS

    def call(self, function: Function, args: list[Any], scope: Scope) -> list[Any]:
        if scope.in_xla or not function.is_xla:
            return super().call(function, args, scope)
        self.met_xla = True
        if self._asks_xla and not scope.in_control_flow:
            variables = {key: copy.read_value() for key, copy in self._copies.items()}
            self._xla = XlaFiniteness(function, args, variables, scope.path)
        outputs = super().call(function, args, scope)
        self._xla = None
        return outputs

    def computed(self, function: Function, reference: str, tensor: Any, scope: Scope) -> None:
        key = (*scope.path, reference)
        real = self._recorded.exported.get(key, tensor)
        self._compare(real, tensor)
        self._provenance.label(tensor, function.listed.get(reference, ()))
        self._has_met_output |= reference in function.model_outputs and is_bad_output(tensor)
        super().computed(function, reference, real, scope)  # The replay's would be a second copy of each gradient.
        if key in self._awaited:
            self._awaited.remove(key)
            if not self._awaited:
                raise Reached

    def _compare(self, real: Any, replayed: Any) -> None:
        if real is not replayed:
            self._provenance.same(real, replayed)
            self.is_reproduced &= bool(flaws_of(real)) == bool(flaws_of(replayed))
            self._agrees = self._agrees and _agree(real, replayed)

    def run_node(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        lost = self._recorded.lost_output
        if lost is not None and self._has_met_output and (bad := deciding_input(node, inputs)) is not None:
            self._provenance.same(lost, bad)
            raise Reached
        outputs = super().run_node(function, node, inputs, scope)
        keys = scope.keys(function, node)
        if self._xla and not (scope.in_control_flow or is_unrepeatable(node)):
            outputs = list(map(self._xla.corrected, keys, outputs))
        # A write that leaves its variable finite is on no chain.
        written = self._copies.get(id(inputs[0])) if node.op.startswith(VARIABLE_WRITES) else None
        if written is None or flaws_of(written.read_value()):
            where = function.op(node.name)
            self._provenance.add(RecordedOp(node.op, inputs, outputs, scope.context, where, caller=self._caller))
        if len(keys) == 1 and keys[0] in self._awaited:
            # The gradients wait for the update, and so would add up to another copy of the model.
            self._compare(real := self._recorded.exported[keys[0]], outputs[0])
            return [real] if self.is_reproduced else outputs
        return outputs


@np.errstate(all="ignore")
def _agree(real: Any, replayed: Any) -> bool:
    """Return whether their finite elements are equal, up to the rounding that fusing ops changes."""
    if not real.dtype.is_floating:
        return True
    if real.shape != replayed.shape:
        return False
    difference = size = 0.0
    for one, other in zip(blocks(TensorValue(real).numpy()), blocks(TensorValue(replayed).numpy()), strict=True):
        both = np.isfinite(one) & np.isfinite(other)
        difference = max(difference, np.abs(one - other)[both].max(initial=0))
        size = max(size, np.abs(one[both]).max(initial=0))
    return bool(difference <= replays.TOLERANCE * size + 1e-4)
