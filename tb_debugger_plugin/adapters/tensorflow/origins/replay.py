"""This runs a call again, op by op and on copies of its variables, to see what happened inside it."""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ....agent.values import Value
from ....schema.moment import Moment
from ....tensors.limits import MIB
from ....tensors.summary import blocks
from .. import devices, private
from ..graphs.annotations import Setting
from ..graphs.functions import VARIABLE_WRITES, Function, Key, is_unrepeatable
from ..graphs.interpreter import Interpreter, run_alone
from ..values import TensorValue, has_numbers, read_variable
from .entries import Called, Executed, flaws_of
from .provenance import Provenance
from .xla_witness import XlaWitness

_MOST_OPS = 500_000
_SHOWN_BYTES = 512 * MIB
# The replay's small records lie between freed tensors, which keeps glibc from using their memory again.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_BYTES_BETWEEN_TRIMS = 128 * MIB


class CannotReplay(Exception):
    """The call does something that is not safe to do twice."""


class Shown:
    """It keeps on the host, for the stop, the latest replayed value of each tensor that the tab lists."""

    def __init__(self) -> None:
        self.tensors: dict[str, tuple[Value, Moment]] = {}
        self.has_overflowed = False
        self._bytes = 0

    def keep(self, name: str, tensor: Any, moment: Moment) -> None:
        if earlier := self.tensors.pop(name, None):
            self._bytes -= earlier[0].nbytes
        if self._bytes + devices.bytes_of(tensor) > _SHOWN_BYTES:
            self.has_overflowed = True
        else:
            self.tensors[name] = TensorValue(devices.on_host(tensor)), moment
            self._bytes += devices.bytes_of(tensor)


class Replay(Interpreter):
    """It is one repetition of a call. Each op goes to the provenance as it runs, so no tensor outlives its use."""

    def __init__(
        self, called: Called, provenance: Provenance, shown: Shown | None = None, asks_xla: bool = False
    ) -> None:
        """With `asks_xla`, XLA's word is taken wherever it differs from plain kernels on what is finite."""
        self.is_reproduced = True  # What the real call gave is finite exactly where the replay's is.
        self.agrees = True  # Its numbers are the replay's too, up to rounding.
        self.met_xla = False
        self._called, self._provenance, self._asks_xla = called, provenance, asks_xla
        self._shown = shown if called.moment.batch is None else None
        self._names: dict[Function, dict[str, list[str]]] = {}
        self._witness: XlaWitness | None = None
        self._in_xla = False
        self._ops = self._untrimmed_bytes = 0
        self._copies: dict[int, Any] = {}
        for place, handle in enumerate(called.inputs):
            if handle.dtype == tf.resource and (dtype := private.variable_dtype(handle)) is not None:
                value = called.earlier[place] if place in called.earlier else read_variable(handle, dtype)
                self._copies[id(handle)] = private.plain_variable(value)

    def run(self) -> None:
        called = self._called
        for pair in zip(called.outputs, self.call(called.function, called.inputs, (), called.setting), strict=False):
            self._compare(*pair)
        for place in called.earlier if called.is_running else ():  # Its variables are still as it left them.
            copy = self._copies[id(called.inputs[place])]
            real = read_variable(called.inputs[place], copy.dtype.as_datatype_enum)
            self.is_reproduced &= not flaws_of(real) or bool(flaws_of(copy.read_value()))

    def call(self, function: Function, args: list[Any], path: Key | None, setting: Setting) -> list[Any]:
        if self._in_xla or not function.is_xla:
            return self.step_through(function, args, path, setting)
        self._in_xla = self.met_xla = True
        if self._asks_xla and path is not None:
            variables = {key: copy.read_value() for key, copy in self._copies.items()}
            self._witness = XlaWitness(function, args, variables, path)
        outputs = self.step_through(function, args, path, setting)
        self._in_xla, self._witness = False, None
        return outputs

    def computed(self, function: Function, reference: str, tensor: Any, path: Key | None) -> None:
        if path is not None and (real := self._called.exported.get((*path, reference))) is not None:
            self._compare(real, tensor)
        if self._shown is not None:
            if function not in self._names:
                self._names[function] = {}
                for each, name in _listed_tensors(function):
                    self._names[function].setdefault(each, []).append(name)
            for name in self._names[function].get(reference, ()):
                self._shown.keep(name, tensor, self._called.moment)

    def _compare(self, real: Any, replayed: Any) -> None:
        if real is not replayed:
            self._provenance.same(real, replayed)
            self.is_reproduced &= bool(flaws_of(real)) == bool(flaws_of(replayed))
            self.agrees = self.agrees and _agree(real, replayed)

    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise CannotReplay(f"it runs over {_MOST_OPS:,} ops")
        keys = [(*(path or ()), reference) for reference, _ in function.outputs(node)]
        if not is_unrepeatable(node):
            outputs = self._execute(function, node, inputs)
            if self._witness and path is not None:
                outputs = list(map(self._witness.corrected, keys, outputs))
        elif not keys:
            return []
        elif path is not None and all(key in self._called.exported for key in keys):
            outputs = [self._called.exported[key] for key in keys]
        elif "seed2" in node.attr:
            outputs = self._execute(function, node, inputs)
        else:
            raise CannotReplay(f"running {node.op} again could disturb the program")
        if not (node.op.startswith(VARIABLE_WRITES) and self._is_finite(inputs[0])):
            self._provenance.add(Executed(node.op, inputs, outputs, setting, function.op(node.name)))
        self._untrimmed_bytes += sum(devices.bytes_of(each) for each in outputs if has_numbers(each.dtype))
        if _trim_heap and self._untrimmed_bytes > _BYTES_BETWEEN_TRIMS:
            self._untrimmed_bytes = 0
            _trim_heap(0)
        return outputs

    def _is_finite(self, handle: Any) -> bool:
        """A write that leaves its variable finite is on no chain."""
        return id(handle) in self._copies and not flaws_of(self._copies[id(handle)].read_value())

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


def _listed_tensors(function: Function) -> Iterator[tuple[str, str]]:
    """Gives the reference and the name of each dense tensor that the tab lists."""
    for point in function.points:
        for slot in point.slots if point.role in ("tensor", "gradients", "update") else ():
            if len(slot.tensors) == 1:
                yield function.references[slot.tensors[0].name], slot.info.name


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
