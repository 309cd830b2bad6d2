"""This runs a call again to see what happened inside it, and compares the outcome with the real call's."""

from contextlib import suppress
from typing import Any

import numpy as np

from ....agent.values import Value
from ....schema.moment import Moment
from ....tensors.limits import MIB
from ....tensors.summary import blocks
from .. import devices
from ..graphs.annotations import Setting
from ..graphs.functions import VARIABLE_WRITES, Function, Key, is_unrepeatable
from ..values import TensorValue, read_variable
from .entries import Called, Executed, flaws_of
from .provenance import Provenance
from .rerun import Reached, Rerun
from .xla_witness import XlaWitness

_SHOWN_BYTES = 512 * MIB


class Shown:
    """It keeps on the host, for the stop, the latest replayed value of each tensor that the tab lists."""

    def __init__(self) -> None:
        self.tensors: dict[str, tuple[Value, Moment]] = {}
        self.has_overflowed = False
        self.is_settled = False  # The pass that went wrong is over, so a later one only adds what is missing.
        self._bytes = 0

    @property
    def has_spare_room(self) -> bool:
        """Layers' inputs are kept only so long, as they mostly repeat other tensors."""
        return self._bytes < _SHOWN_BYTES // 8

    def keep(self, name: str, tensor: Any, moment: Moment) -> None:
        if self.is_settled and name in self.tensors:
            return
        if earlier := self.tensors.pop(name, None):
            self._bytes -= earlier[0].nbytes
        if self._bytes + devices.bytes_of(tensor) > _SHOWN_BYTES:
            self.has_overflowed = True
        else:
            self.tensors[name] = TensorValue(devices.on_host(tensor)), moment
            self._bytes += devices.bytes_of(tensor)


class Replay(Rerun):
    """It is one repetition of a call. Each op goes to the provenance as it runs, so no tensor outlives its use."""

    def __init__(
        self, called: Called, provenance: Provenance, shown: Shown | None = None, asks_xla: bool = False
    ) -> None:
        """With `asks_xla`, XLA's word is taken wherever it differs from plain kernels on what is finite."""
        super().__init__(called)
        self.is_reproduced = True  # What the real call gave is finite exactly where the replay's is.
        self.agrees = True  # Its numbers are the replay's too, up to rounding.
        self.met_xla = False
        self.batch: dict[str, Any] = {}  # These are the inputs of its models and the labels of its losses.
        self._provenance, self._asks_xla = provenance, asks_xla
        self._shown = shown if called.moment.batch is None else None
        self._witness: XlaWitness | None = None
        self._awaited: set[Key] = set()

    def run(self, suspect: Any = None) -> None:
        """If the call computed the `suspect` as a loss or a gradient, the replay ends ahead of the last update."""
        called = self.called
        if any(called.exported[key] is suspect for key in called.checked):
            self._awaited = set(called.checked)
        with suppress(Reached):
            for pair in zip(
                called.outputs, self.call(called.function, called.inputs, (), called.setting), strict=False
            ):
                self._compare(*pair)
            for place in called.earlier if called.is_running else ():  # Its variables are still as it left them.
                copy = self.copies[id(called.inputs[place])]
                real = read_variable(called.inputs[place], copy.dtype.as_datatype_enum)
                self.is_reproduced &= not flaws_of(real) or bool(flaws_of(copy.read_value()))

    def call(self, function: Function, args: list[Any], path: Key | None, setting: Setting) -> list[Any]:
        if self.in_xla or not function.is_xla:
            return super().call(function, args, path, setting)
        self.met_xla = True
        if self._asks_xla and path is not None:
            variables = {key: copy.read_value() for key, copy in self.copies.items()}
            self._witness = XlaWitness(function, args, variables, path)
        outputs = super().call(function, args, path, setting)
        self._witness = None
        return outputs

    def computed(self, function: Function, reference: str, tensor: Any, path: Key | None) -> None:
        key = None if path is None else (*path, reference)
        if (real := self.called.exported.get(key) if key else None) is not None:
            self._compare(real, tensor)
            tensor = real  # Showing the replay's would keep a second copy of each gradient.
        for info in function.listed.get(reference, ()):
            if key and info.kind in ("input", "labels"):
                self.batch[info.name] = tensor
            if self._shown is not None and (info.kind != "layer_input" or self._shown.has_spare_room):
                self._shown.keep(info.name, tensor, self.called.moment)
        if key and key in self._awaited:
            self._awaited.remove(key)
            if not self._awaited:
                raise Reached

    def _compare(self, real: Any, replayed: Any) -> None:
        if real is not replayed:
            self._provenance.same(real, replayed)
            self.is_reproduced &= bool(flaws_of(real)) == bool(flaws_of(replayed))
            self.agrees = self.agrees and _agree(real, replayed)

    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        outputs = super().run_node(function, node, inputs, path, setting)
        keys = [(*(path or ()), reference) for reference, _ in function.outputs(node)]
        if self._witness and path is not None and not is_unrepeatable(node):
            outputs = list(map(self._witness.corrected, keys, outputs))
        if not (node.op.startswith(VARIABLE_WRITES) and self._is_finite(inputs[0])):
            self._provenance.add(Executed(node.op, inputs, outputs, setting, function.op(node.name)))
        if path is not None and len(keys) == 1 and keys[0] in self._awaited:
            # The gradients wait for the update, and so would add up to another copy of the model.
            self._compare(real := self.called.exported[keys[0]], outputs[0])
            return [real] if self.is_reproduced else outputs
        return outputs

    def _is_finite(self, handle: Any) -> bool:
        """A write that leaves its variable finite is on no chain."""
        return id(handle) in self.copies and not flaws_of(self.copies[id(handle)].read_value())


@np.errstate(all="ignore")
def _agree(real: Any, replayed: Any) -> bool:
    """They may differ by the rounding that fusing ops changes."""
    if not real.dtype.is_floating:
        return True
    if real.shape != replayed.shape:
        return False
    difference = size = 0.0
    for one, other in zip(blocks(TensorValue(real).numpy()), blocks(TensorValue(replayed).numpy()), strict=True):
        both = np.isfinite(one) & np.isfinite(other)
        difference = max(difference, np.abs(one - other)[both].max(initial=0))
        size = max(size, np.abs(one[both]).max(initial=0))
    return bool(difference <= 0.05 * size + 1e-4)
