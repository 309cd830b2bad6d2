"""This tracks which storages hold a NaN or an Inf, and the op that put it there."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ....agent.faults.origins import Flow, TracedOp, entering
from ....agent.values import Flaws, Value
from ....schema.catalog import Line
from ....schema.origin import Phase
from ....tensors.limits import MIB
from .. import private
from ..values import TorchValue, is_readable
from .op_kinds import OpKind

_COPIED_BYTES = 1024 * MIB  # Per step, of the inputs and outputs of ops that may turn out to be the origin.
_LONGEST_MEMORY = 2  # Steps. Of an older chain only the origin is kept.


@dataclass(frozen=True, slots=True)
class Place:
    """A place says where in the step, and in the source, an op ran."""

    op: str
    phase: Phase
    stack: tuple[Line, ...]
    layer: str = ""


@dataclass(slots=True)
class Call:
    """This is an op with one of its outputs. `versions` are the inputs' at the time, if it is looked at later."""

    kind: OpKind
    inputs: list[Any]
    output: Any
    target_before: Flaws | None  # For an in-place op, if they were looked at before it ran.
    versions: dict[int, int] | None = None


def flattened(items: Any) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from flattened(item)
        else:
            yield item


def _stored(tensor: Any) -> Any:
    return tensor if tensor.layout == torch.strided else private.sparse_values(tensor)


class Provenance:
    """It links each op with a non-finite output to the ops that made its non-finite inputs."""

    def __init__(self, weight_name: Callable[[Any], str | None]) -> None:
        # The weak reference keeps a storage's address from being reused while it is a key here.
        self.by_storage: dict[int, tuple[StorageWeakRef, TracedOp]] = {}
        self.expects_received = False  # Gradients may have been all-reduced where no op was seen.
        self._weight_name = weight_name
        self._shared: dict[int, StorageWeakRef] = {}
        self._this_step: list[TracedOp] = []
        self._earlier_steps: list[list[TracedOp]] = []
        self._copied = 0

    def touches(self, args: Any) -> bool:
        return any(
            isinstance(each, torch.Tensor) and private.storage_key(_stored(each)) in self.by_storage
            for each in flattened(args)
        )

    def source_of(self, tensor: Any) -> TracedOp | None:
        entry = self.by_storage.get(private.storage_key(_stored(tensor)))
        return entry[1] if entry else None

    def forget(self, tensors: Iterable[Any]) -> None:
        """The debugger itself has put clean values in these."""
        for tensor in tensors:
            self.by_storage.pop(private.storage_key(_stored(tensor)), None)

    def shared_with_ranks(self, args: Any) -> None:
        for each in flattened(args):
            if isinstance(each, torch.Tensor) and each.layout == torch.strided:
                self._shared[private.storage_key(each)] = StorageWeakRef(each.untyped_storage())

    def explain(self, tensor: Any, flaws: Flaws, stack: tuple[Line, ...]) -> TracedOp:
        """The op that made a tensor non-finite. If none was seen, the value came from outside."""
        if source := self.source_of(tensor):
            return source
        weight = self._weight_name(tensor)
        received = self.expects_received or private.storage_key(_stored(tensor)) in self._shared
        source = entering(self._copy(tensor), flaws, stack, f"the weight {weight}" if weight else "", received=received)
        self._note_source(tensor, source)
        return source

    def add(self, call: Call, flaws: Flaws, place: Place) -> None:
        flows = [self._flow(call, item, place.stack) for item in call.inputs]
        op = TracedOp(place.op, call.kind.name, place.phase, place.stack, flaws, None, flows, call.kind.role == "moves")
        op.layer = place.layer
        if op.computed or not op.causes():
            op.output, op.output_overwritten = self._copy(call.output), self._has_changed(call, call.output)
            for flow, item in zip(flows, call.inputs, strict=True):
                if flow.value is None and not flow.overwritten:
                    flow.value = self._copy(item)
        self._note_source(call.output, op)

    def _flow(self, call: Call, item: Any, stack: tuple[Line, ...]) -> Flow:
        if not isinstance(item, torch.Tensor):
            flaws = Flaws() if math.isfinite(item) else Flaws.between(item, item)
            value = Value(np.asarray(item))
            return Flow(flaws, value, entering(value, flaws, stack) if flaws and call.kind.role != "moves" else None)
        if not is_readable(item):
            return Flow(Flaws())
        source = self.source_of(item)
        is_target = bool(call.kind.written) and private.storage_key(_stored(item)) == private.storage_key(
            _stored(call.output)
        )
        if not is_target and not self._has_changed(call, item):
            flaws = TorchValue(item).flaws()
            return Flow(flaws, source=self.explain(item, flaws, stack) if flaws else None)
        flaws = source.flaws if source else Flaws()
        if item is call.output and call.target_before is not None:
            flaws = call.target_before
        if flaws and source is None:
            source = entering(None, flaws, stack, received=self.expects_received)
            source.output_overwritten = True
        return Flow(flaws, source=source, overwritten=True)

    @staticmethod
    def _has_changed(call: Call, tensor: Any) -> bool:
        return call.versions is not None and private.version(tensor) > call.versions.get(id(tensor), 0)

    def _copy(self, tensor: Any) -> Value | None:
        if not is_readable(tensor):
            return None
        value = TorchValue(tensor)
        self._copied += value.nbytes
        return value.snapshot() if self._copied <= _COPIED_BYTES else None

    def _note_source(self, tensor: Any, op: TracedOp) -> None:
        stored = _stored(tensor)
        self.by_storage[private.storage_key(stored)] = StorageWeakRef(stored.untyped_storage()), op
        self._this_step.append(op)

    @property
    def is_crowded(self) -> bool:
        return len(self._this_step) > 100_000

    def end_step(self) -> None:
        """Forgets the storages that are gone, and cuts old chains down to their origin, so memory stays flat."""
        self.by_storage = {key: entry for key, entry in self.by_storage.items() if not entry[0].expired()}
        self._shared, self._copied = {}, 0
        self._earlier_steps.append([op for _, op in self.by_storage.values()] if self._this_step else [])
        self._this_step = []
        if len(self._earlier_steps) > _LONGEST_MEMORY:
            for op in self._earlier_steps.pop(0):
                op.shorten()
