"""Tracing on an accelerator without waiting for each op: the ends of the outputs are read together, later."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ....agent.faults.nonfinite.origins import next_order
from ....agent.stacks import resolved
from ....agent.values import Flaws
from ....schema.origin import Phase
from .. import memory, private
from ..reductions import ends_of
from ..values import is_readable
from .forward_ops import SeenOp
from .provenance import OpCall, Place, Provenance, storage_under

_BYTES_PER_OP = 10_000  # A pending op costs about this much besides its tensors.


class _Op(NamedTuple):
    call: OpCall
    ends: Any
    before: Any  # These are the ends that an in-place op's target had.
    phase: Phase
    seen: SeenOp
    order: int  # It is taken when the op runs, so that the op is not placed after later ones.


class Pending:
    """The ops whose outputs have not been looked at. They wait for the update, or until they take too much memory."""

    def __init__(self, provenance: Provenance) -> None:
        self.ops: list[_Op] = []
        self._provenance = provenance
        self._outputs: set[int] = set()  # These are storages.
        self._kept: set[int] = set()  # The ops keep these storages alive, as inputs or as outputs.
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, call: OpCall, before: Any, phase: Phase, seen: SeenOp) -> None:
        if (ends := ends_on_device(call.output)) is None:
            return
        tensors = [each for each in (*call.inputs, call.output) if isinstance(each, torch.Tensor)]
        # An in-place op's own version is counted only once it has returned.
        written = call.output if call.kind.written else None
        versions = {id(each): private.version(each) + (each is written) for each in tensors}
        passing = (each for each in tensors if private.has_plain_storage(each) and type(each) is not torch.nn.Parameter)
        sizes = {private.storage_key(each): min(each.nbytes, each.untyped_storage().nbytes()) for each in passing}
        with self._lock:
            self.ops.append(_Op(replace(call, versions=versions), ends, before, phase, seen, next_order()))
            self._outputs |= {storage_under(call.output)}
            self._bytes += _BYTES_PER_OP + sum(sizes[key] for key in sizes.keys() - self._kept)
            self._kept |= sizes.keys()
        if self._bytes > memory.WAITING_BYTES:
            self.settle()

    def has_output_in(self, storages: Iterable[int | None]) -> bool:
        return not self._outputs.isdisjoint(storages)

    def forget(self) -> None:
        """Drop them, since the step's one read has shown them all to be finite."""
        with self._lock:
            self._take()

    def settle(self) -> None:
        """Read them back, and hand the non-finite ones to the provenance."""
        if not self.ops:
            return
        with self._lock, private.unobserved():
            ops = self._take()
            read: dict[int, Flaws] = {}
            for device in {each.ends.device for each in ops}:
                batch = [each.ends for each in ops if each.ends.device == device]
                for ends, pair in zip(batch, torch.stack(batch).tolist(), strict=True):
                    read[id(ends)] = Flaws.between(*pair)
            for call, ends, before, phase, seen, order in ops:
                if read[id(ends)]:
                    target = Flaws.between(*before.tolist()) if isinstance(before, torch.Tensor) else None
                    place = Place(seen.op, phase, resolved(seen.stack), seen.layer, order)
                    self._provenance.add(replace(call, target_before=target), read[id(ends)], place)

    def _take(self) -> list[_Op]:
        ops, self.ops = self.ops, []
        self._outputs, self._kept, self._bytes = set(), set(), 0
        return ops


def ends_on_device(tensor: Any) -> Any:
    """Return the minimum and the maximum as float32, or None if the tensor cannot hold a NaN."""
    if (ends := ends_of(tensor) if is_readable(tensor) else None) is None:
        return None
    return (ends.clamp(-1, 1).where(ends.isfinite(), ends) if ends.dtype == torch.float64 else ends).float()
