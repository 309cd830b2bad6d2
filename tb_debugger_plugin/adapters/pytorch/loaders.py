"""This notes the batches that leave a data loader, so that a NaN in one can be followed into the data set."""

import itertools
import math
import re
from collections import UserDict, deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...agent.contract import OriginTrace
from ...agent.faults.origins import TracedOp, bad_rows, came_through, chain_to
from ...agent.stacks import RawStack, raw_stack, resolved
from ...tensors.dtypes import Array, real
from ...tensors.limits import MIB
from ..common.identity import IdentityMap, Reference
from . import private
from .origins.tracer import Tracer
from .replay.entries import PLAIN
from .replay.guard import CannotReplay, Guard
from .replay.preserving import preserving
from .replay.surroundings import Generators
from .values import TorchValue, is_readable

_ALWAYS_KEPT = 2  # A trainer fetches one batch ahead.
_KEPT_BYTES = 32 * MIB
_SMALL = MIB // 16  # Past the budget, a batch still keeps tensors of this size, such as its labels.
_MOST_KEPT = 256
_MOST_TENSORS = 64
_DEEPEST = 4


@dataclass(slots=True, eq=False)
class Loaded:
    """This is a batch as a loader gave it."""

    tensors: dict[str, Any]  # A weak reference stands for one that there was no room to keep.
    versions: list[int]
    size: int  # This many bytes count against the budget.
    has_indices: bool
    indices: Any
    dataset: Any
    collate: Any
    fetcher: Any  # It is None if the batch cannot be fetched again in this process.
    generators: Generators | None
    stack: RawStack

    def living(self) -> dict[str, Any]:
        found = {name: each() if type(each) is Reference else each for name, each in self.tensors.items()}
        return {name: each for name, each in found.items() if each is not None and is_readable(each)}

    def intact(self) -> dict[str, Any]:
        """Leaves out what the program has overwritten since."""
        versions = dict(zip(self.tensors, self.versions, strict=True))
        dense = ((name, each) for name, each in self.living().items() if private.is_dense(each))
        return {name: each for name, each in dense if private.version(each) == versions[name]}


class Loaders:
    """It keeps the latest batches with their indices, and fetches a bad one again under the tracer."""

    def __init__(self, error_boundary: AbstractContextManager[None]) -> None:
        self.batches: deque[Loaded] = deque()
        self._error_boundary = error_boundary
        self._bytes = 0
        self._indices: IdentityMap[dict[int, Any]] = IdentityMap()

    def index_drawn(self, iterator: Any, indices: Any) -> None:
        """A batch sampler may fill the same list again."""
        if (drawn := self._indices.get(iterator)) is None:
            drawn = self._indices[iterator] = {}
        if (number := private.next_batch_to_send(iterator)) is not None:
            drawn[number] = indices.copy() if type(indices) is list else indices

    def fetch(self, iterator: Any, run: Callable[[], Any], tracer: Tracer | None) -> Any:
        """An iterable data set cannot give a batch twice, so its ops are shown to the `tracer` as they run."""
        generators, is_stream = None, False
        with self._error_boundary:
            _, _, fetcher, has_indices = private.loader_facts(iterator)
            generators = Generators(with_host=True) if fetcher and has_indices else None
            is_stream = bool(fetcher) and not has_indices
        batch = tracer.watch_loading(run) if tracer and is_stream else run()
        with self._error_boundary:
            self._keep(iterator, batch, generators)
        return batch

    def _keep(self, iterator: Any, batch: Any, generators: Generators | None) -> None:
        dataset, collate, fetcher, has_indices = private.loader_facts(iterator)
        indices = (self._indices.get(iterator) or {}).pop(private.last_batch_received(iterator), None)
        tensors, batches = named_tensors(batch), self.batches
        versions, size = list(map(private.version, tensors.values())), sum(map(_size_of, tensors.values()))
        facts = has_indices, indices if has_indices else None, dataset, collate, fetcher, generators, raw_stack()
        batches.append(Loaded(tensors, versions, size, *facts))
        self._bytes += size
        if len(batches) > _MOST_KEPT:
            self._bytes -= batches.popleft().size
        for each in list(batches)[:-_ALWAYS_KEPT] if self._bytes > _KEPT_BYTES else ():
            if each.size:
                self._bytes, each.size = self._bytes - each.size, 0
                each.tensors = {name: _weak_if_large(tensor) for name, tensor in each.tensors.items()}

    def step_ended(self) -> None:
        while len(self.batches) > _ALWAYS_KEPT:
            self._bytes -= self.batches.popleft().size

    def forget(self) -> None:
        self.batches, self._bytes, self._indices = deque(), 0, IdentityMap()

    def traced_back(self, trace: OriginTrace, new_tracer: Callable[[Guard], Tracer]) -> OriginTrace:
        """Carries a chain that begins with a tensor from outside on into the loader that gave that tensor."""
        entry = chain_to(trace.end)[0]
        if not entry.entered or entry.is_data or entry.received or entry.output is None:
            return trace
        entered = entry.output.numpy()
        found = [
            (_unlikeness(entered, value.numpy()), age, name, batch)
            for age, batch in enumerate(reversed(list(self.batches)))
            for name, each in batch.living().items()
            if each.is_floating_point() and (value := TorchValue(each)).flaws()
        ]
        unlikeness, _, name, batch = min(found, default=(math.inf, 0, "", None), key=lambda each: each[:2])
        if batch is None or unlikeness == math.inf:
            return trace
        source = _fetch_again(batch, name, new_tracer) if batch.generators and batch.indices is not None else None
        if source and not chain_to(source)[0].entered:
            came_through(entry, "DataLoader", source)
            entry.stack = resolved(batch.stack)
        elif source is None:  # The tensor was not seen being made, so it cannot be said that no op computed it.
            entry.stack, entry.cause = resolved(batch.stack), _unseen_cause(batch)
        return trace


def named_tensors(batch: Any, name: str = "loaded", depth: int = 0) -> dict[str, Any]:
    """A batch may be a tensor, a sequence, a mapping, or an object that keeps its tensors in attributes."""
    if private.is_tensor(batch):
        return {name: batch}
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(batch, list | tuple):
        parts = enumerate(batch)
    elif isinstance(batch, dict | UserDict):
        parts = batch.items()
    elif not depth:
        parts = getattr(batch, "__dict__", {}).items()
    found = {}
    for key, part in itertools.islice(parts, _MOST_TENSORS if depth < _DEEPEST else 0):
        if type(part) is torch.Tensor:
            found[f"{name}.{key}"] = part
        elif type(part) not in PLAIN:
            found |= named_tensors(part, f"{name}.{key}", depth + 1)
    return found


def _size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _weak_if_large(tensor: Any) -> Any:
    return Reference(tensor) if _size_of(tensor) > _SMALL else tensor


def _unlikeness(entered: Array, loaded: Array) -> float:
    """The program may have moved, cast or reshaped the batch before any op was seen to use it."""
    if entered.shape == loaded.shape and np.array_equal(real(entered), real(loaded), equal_nan=True):
        return 0
    counts = [np.count_nonzero(~np.isfinite(real(each))) for each in (entered, loaded)]
    return 1 if counts[0] == counts[1] else 2 if bad_rows(entered) == bad_rows(loaded) else math.inf


class _NumPyErrors:
    """NumPy writes to this when it computes a NaN or an Inf."""

    def __init__(self, tracer: Tracer) -> None:
        self.first: tuple[str, RawStack] | None = None
        self._tracer = tracer

    def write(self, message: str) -> None:
        self.first = self.first or (message.removeprefix("Warning: ").strip(), self._tracer.stack())


def _fetch_again(batch: Loaded, name: str, new_tracer: Callable[[Guard], Tracer]) -> TracedOp | None:
    guard = Guard(lambda: False, saves=True)
    tracer = new_tracer(guard)
    errors = _NumPyErrors(tracer)
    try:
        with preserving([batch.fetcher]), np.errstate(all="log", under="ignore", call=errors):
            assert batch.generators is not None
            batch.generators.restore()
            with tracer.replaying(batch.stack):
                tensor = named_tensors(batch.fetcher.fetch(batch.indices))[name]
        value = TorchValue(tensor).snapshot()
        source = tracer.provenance.explain(tensor, value.flaws(), resolved(batch.stack))
    except (Exception, CannotReplay):  # The data set's own code has failed, though it worked the first time.
        return None
    finally:
        guard.undo()
    if not value.flaws():
        return None
    if errors.first and chain_to(source)[0].entered:
        message, stack = errors.first
        op = "numpy." + re.sub(r".* in (scalar )?", "", message)
        return TracedOp(op, op, "input", resolved(stack), value.flaws(), value, cause=f"In NumPy: {message}.")
    return source


def _unseen_cause(batch: Loaded) -> str:
    if batch.fetcher is None:
        return "It was in the batch that a worker process gave, and the ops in a worker are not seen."
    return "It was in the batch that the loader gave, and no PyTorch op was seen to compute it there."
