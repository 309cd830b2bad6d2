"""Which storages hold a NaN or an Inf, and the op that put it there."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ....agent.faults.nonfinite.origins import UNKNOWN_OP, Flow, TracedOp, chain_to, entering, next_order, unseen
from ....agent.spill import Spill
from ....agent.stacks import RawStack, resolved
from ....agent.values import Flaws, Value
from ....schema.catalog import Line
from ....schema.origin import Phase
from ....tensors.limits import MIB
from .. import private
from ..values import TorchValue, is_readable, tensors_in
from .labels import Labels
from .op_kinds import OpKind

_COPIED_BYTES = 1024 * MIB  # Per step, of the inputs and outputs of ops that may turn out to be the origin.
_COPIED_IN_EVALUATION = 16 * MIB  # Past this, the next evaluation batch lets go of the earlier ones' copies.
_LONGEST_MEMORY = 2  # Steps. Of an older chain only the origin is kept.
_BY_KERNEL = (
    "A kernel that bypasses PyTorch's dispatcher, as Triton's, C++'s or NumPy's do, wrote it into the tensor that this "
    "line allocates."
)
_EARLIER = "This call gave it in an earlier step or batch, whose ops were not kept."
_BY_GRAPH = "It came out of a captured graph, whose ops cannot be watched."
_UNRECORDED = "It came with a graph, from ops that a replay cannot reach."

# Given a storage that no op was seen to make non-finite, it says what is known if that is a weight's.
WeightSource = Callable[[int, Flaws, tuple[Line, ...]], TracedOp | None]


@dataclass(frozen=True, slots=True)
class Place:
    """Where in the step, and in the source, an op ran."""

    op: str
    phase: Phase
    stack: tuple[Line, ...]
    layer: str = ""
    order: int = field(default_factory=next_order)


@dataclass(slots=True, frozen=True)
class OpCall:
    """An op with one of its outputs. `versions` are the inputs' at the time, if it is looked at later."""

    kind: OpKind
    inputs: list[Any]
    output: Any
    target_before: Flaws | None  # For an in-place op, if they were looked at before it ran.
    versions: dict[int, int] | None = None


class _Maker(NamedTuple):
    """The maker of a storage whose values no op was seen to compute."""

    storage: StorageWeakRef
    name: str
    stack: RawStack
    phase: Phase | None  # It is given for an allocation.
    layer: str = ""


def storage_under(tensor: Any) -> int:
    """Return the storage that holds the tensor's numbers, whether it is dense, sparse or sharded."""
    return private.storage_key(private.stored(private.local_shard(tensor)))


class Provenance:
    """The links from each op with a non-finite output to the ops that made its non-finite inputs."""

    def __init__(self, weight_source: WeightSource, labels: Labels, earlier: "Provenance | None" = None) -> None:
        """A replay has one of its own, and falls back on the `earlier` one for tensors from before it."""
        # The weak reference keeps a storage's address from being reused while it is a key here.
        self.by_storage: dict[int, tuple[StorageWeakRef, TracedOp]] = {}
        self._expects_received = False  # Gradients may have been all-reduced where no op was seen.
        self.latest: TracedOp | None = None  # This is the step's last op with a NaN, or else with an Inf.
        self.latest_order = 0
        self.raised: TracedOp | None = None  # In a replay, this is the last op to have raised, with its inputs.
        self._labels: tuple[Any, int] | None = None  # These are the latest loss's labels, and the one that it ignores.
        self.sent: TracedOp | None = None  # This made the step's first non-finite tensor to go into a collective op.
        self._graph: Place | None = None  # The step's latest captured graph was replayed here.
        self._weight_source = weight_source
        self.labels = labels
        self._earlier = earlier
        self._allocations: dict[int, _Maker] = {}  # These are the step's own.
        self._makers: dict[int, _Maker] = {}
        self._makers_swept_at = 0
        self._originals: dict[int, int] = {}  # This leads from the storage of a copy to that of its original.
        self._unseen: set[int] = set()
        self._shared: dict[int, StorageWeakRef] = {}
        self._this_step: list[TracedOp] = []
        self._earlier_steps: list[list[TracedOp]] = []
        self._copied = 0
        self._spill: Spill | None = None

    def keep_in(self, spill: Spill) -> None:
        self._spill = spill

    def keep_no_values(self) -> None:
        self._copied = _COPIED_BYTES

    def for_replay(self) -> "Provenance":
        return Provenance(self._weight_source, self.labels.afresh(), self)

    def expect_received(self, is_expected: bool) -> None:
        self._expects_received = is_expected

    def note_labels(self, labels: Any, ignored: int) -> None:
        self._labels = labels, ignored

    def graph_ran(self, place: Place) -> None:
        self._graph = place

    def touches(self, args: Any) -> bool:
        return any(storage_under(each) in self.by_storage for each in tensors_in(args))

    def source_of(self, tensor: Any) -> TracedOp | None:
        entry = self.by_storage.get(storage_under(tensor))
        return entry[1] if entry else None

    def forget(self, tensors: Iterable[Any]) -> None:
        """Forget tensors in which the debugger itself has put clean values."""
        for tensor in tensors:
            self.by_storage.pop(storage_under(tensor), None)

    def shared_with_ranks(self, args: Any) -> None:
        """Note a collective op. What it gives is this rank's own doing if that put something non-finite in."""
        tensors = list(filter(private.is_dense, tensors_in(args)))
        own = next(filter(None, (self.source_of(each) for each in tensors)), None)
        if own and not self.sent and not chain_to(own)[0].received:
            self.sent = own
        for each in tensors:
            self._shared[private.storage_key(each)] = StorageWeakRef(each.untyped_storage())
            if own:
                self.note_source(each, own)

    def allocated(self, tensor: Any, stack: RawStack, phase: Phase, layer: str) -> None:
        storage = StorageWeakRef(tensor.untyped_storage())
        self._allocations[private.storage_key(tensor)] = _Maker(storage, "a custom kernel", stack, phase, layer)

    def written(self, tensor: Any) -> None:
        """Note that an op has filled this tensor, so that no kernel is blamed for what it holds."""
        if self._allocations and private.has_plain_storage(tensor):
            self._allocations.pop(private.storage_key(tensor), None)

    def outlived(self, tensor: Any, name: str, stack: RawStack) -> None:
        """Note a tensor whose call can no longer be replayed."""
        self._makers[private.storage_key(tensor)] = _Maker(StorageWeakRef(tensor.untyped_storage()), name, stack, None)

    def stands_for(self, copy: Any, original: Any, is_unseen: bool) -> None:
        if private.has_plain_storage(copy):
            self._originals[private.storage_key(copy)] = private.storage_key(original)
            self._unseen |= {private.storage_key(copy)} if is_unseen else set()

    def explain(self, tensor: Any, flaws: Flaws, stack: tuple[Line, ...]) -> TracedOp:
        """Return the op that made a tensor non-finite. If none was seen, it gives what is known of the tensor."""
        if source := self.source_of(tensor):
            return source
        key = storage_under(tensor)
        original, earlier = self._originals.get(key, key), self._earlier or self
        maker = self._allocations.get(key) or earlier._allocations.get(original) or earlier._makers.get(original)
        # Gloo reduces in a buffer of its own, and copies the result out when the program waits for it.
        is_waited_for = bool(stack) and stack[-1].file.endswith("distributed_c10d.py")
        is_shared = key in self._shared or original in earlier._shared or is_waited_for
        if original in earlier.by_storage:
            source = earlier.by_storage[original][1]
            if chain_to(source)[0].entered:  # It may since have been loaded into a weight.
                source = self._weight_source(original, flaws, stack) or source
        elif weight := self._weight_source(original, flaws, stack):
            source = weight
        elif maker and maker.phase and not is_shared:
            where, output = resolved(maker.stack), self._copy(tensor, flaws)
            source = TracedOp(maker.name, maker.name, maker.phase, where, flaws, output, layer=maker.layer)
            source.cause = _BY_KERNEL
        elif maker and not is_shared:
            source = unseen(maker.name, "forward", resolved(maker.stack), self._copy(tensor, flaws), flaws, _EARLIER)
        elif key in self._unseen and not is_shared:
            source = unseen(UNKNOWN_OP, "forward", stack, self._copy(tensor, flaws), flaws, _UNRECORDED)
        elif self._graph and not (is_shared or self._expects_received):
            source = unseen(
                self._graph.op, self._graph.phase, self._graph.stack, self._copy(tensor, flaws), flaws, _BY_GRAPH
            )
        else:
            source = entering(self._copy(tensor, flaws), flaws, stack, received=self._expects_received or is_shared)
        self.note_source(tensor, source)
        return source

    def refused(self, kind: OpKind, inputs: list[Any], place: Place) -> None:
        """Note an op that has raised, perhaps because of what it was given."""
        flows = [self._flow(OpCall(kind, inputs, None, None), item, place) for item in inputs]
        if flawed := [flow.flaws for flow in flows if flow.flaws]:
            flaws = max(flawed, key=lambda each: each.nan)
            self.latest = TracedOp(place.op, kind.name, place.phase, place.stack, flaws, None, flows, True, place.layer)

    def note_raised(self, kind: OpKind, inputs: list[Any], place: Place) -> None:
        flows = [Flow(Flaws(), self._copy(each, Flaws())) for each in inputs if isinstance(each, torch.Tensor)]
        self.raised = TracedOp(place.op, kind.name, place.phase, place.stack, Flaws(), None, flows, layer=place.layer)

    def add(self, call: OpCall, flaws: Flaws, place: Place) -> TracedOp:
        flows = [self._flow(call, item, place) for item in call.inputs]
        op = TracedOp(place.op, call.kind.name, place.phase, place.stack, flaws, None, flows, call.kind.role == "moves")
        op.layer, op.order = place.layer, place.order
        if op.computed and self._labels and bool((self._labels[0] == self._labels[1]).all()):
            op.ignored_labels = self._labels[0].numel()
        if op.computed or not op.causes():
            op.output, op.output_overwritten = self._copy(call.output, flaws), self._has_changed(call, call.output)
            for flow, item in zip(flows, call.inputs, strict=True):
                flow.label = self.labels.of(item) if op.computed else ""
                if flow.value is None and not flow.overwritten:
                    flow.value = self._copy(item, flaws)
        self.note_source(call.output, op)
        return op

    def _flow(self, call: OpCall, item: Any, place: Place) -> Flow:
        """Describe an input. One that comes in from outside does so when the op ran, which may be long before now."""
        now = next_order()
        flow = self._flow_at(call, item, place.stack)
        if flow.source and flow.source.order > now:
            flow.source.order = place.order - 1
        return flow

    def _flow_at(self, call: OpCall, item: Any, stack: tuple[Line, ...]) -> Flow:
        if not isinstance(item, torch.Tensor):
            flaws = Flaws() if math.isfinite(item) else Flaws.between(item, item)
            value = Value(np.asarray(item))
            # `x[i] = nan` fills with a number or with a tensor, by PyTorch's version. Either way it is data.
            is_data = call.kind.role != "moves" or call.kind.name == "fill_"
            return Flow(flaws, value, entering(value, flaws, stack) if flaws and is_data else None)
        if not is_readable(item):
            return Flow(Flaws())
        source = self.source_of(item)
        is_written = bool(call.kind.written) and call.output is not None
        is_target = is_written and storage_under(item) == storage_under(call.output)
        if not is_target and not self._has_changed(call, item):
            flaws = TorchValue(item).flaws()
            return Flow(flaws, source=self.explain(item, flaws, stack) if flaws else None)
        flaws = source.flaws if source else Flaws()
        if item is call.output and call.target_before is not None:
            flaws = call.target_before
        if flaws and source is None:
            source = entering(None, flaws, stack, received=self._expects_received)
            source.output_overwritten = True
        return Flow(flaws, source=source, overwritten=True)

    @staticmethod
    def _has_changed(call: OpCall, tensor: Any) -> bool:
        return call.versions is not None and private.version(tensor) > call.versions.get(id(tensor), 0)

    def _copy(self, tensor: Any, flaws: Flaws) -> Value | None:
        """Keep a tensor of an op with these flaws. Healthy steps have Infs too, in masks, and must wait for no disk."""
        if not is_readable(tensor):
            return None
        value = TorchValue(tensor)
        self._copied += value.nbytes
        if self._copied > _COPIED_BYTES:
            return None
        return self._spill.keep(value) if self._spill and (self._earlier or flaws.nan) else value.snapshot()

    def note_source(self, tensor: Any, op: TracedOp) -> None:
        stored = private.stored(private.local_shard(tensor))
        self.by_storage[private.storage_key(stored)] = StorageWeakRef(stored.untyped_storage()), op
        self._this_step.append(op)
        self.latest_order = max(self.latest_order, op.order)
        if op.flaws.nan or not (self.latest and self.latest.flaws.nan):
            self.latest = op

    @property
    def is_crowded(self) -> bool:
        is_long = len(self._this_step) + len(self._allocations) > 100_000
        return is_long or self._copied > _COPIED_IN_EVALUATION or len(self._makers) > self._makers_swept_at + 1000

    def end_step(self) -> None:
        """Forget the storages that are gone, and cut old chains down to their origin, so memory stays flat."""
        if len(self._makers) > self._makers_swept_at:
            self._makers = {key: maker for key, maker in self._makers.items() if not maker.storage.expired()}
            self._makers_swept_at = 2 * len(self._makers) + 16
        self._allocations, self._graph = {}, None
        self._shared, self._copied, self.latest, self.sent, self._labels = {}, 0, None, None, None
        if not (self.by_storage or self._earlier_steps):
            return
        self.labels = self.labels.afresh()
        self.by_storage = {key: entry for key, entry in self.by_storage.items() if not entry[0].expired()}
        self._earlier_steps.append([op for _, op in self.by_storage.values()] if self._this_step else [])
        self._this_step = []
        if len(self._earlier_steps) > _LONGEST_MEMORY:
            for op in self._earlier_steps.pop(0):
                op.shorten()
