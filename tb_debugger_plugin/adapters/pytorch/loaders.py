"""This notes the batches that leave a data loader, so that a NaN in one can be followed into the data set."""

import math
import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from ...agent.contract import Trace
from ...agent.faults.origins import TracedOp, bad_rows, came_through, chain_to, listed
from ...agent.stacks import RawStack, raw_stack, resolved
from ...schema.catalog import user_line
from ...tensors.dtypes import Array, real
from ...tensors.limits import MIB
from ..identity import IdentityMap
from . import private
from .origins.tracer import Tracer
from .replay.entries import tensors_in
from .replay.guard import CannotReplay, Guard
from .replay.preserving import preserving
from .replay.surroundings import Generators
from .values import TorchValue, is_readable

_ALWAYS_KEPT = 2  # A trainer fetches one batch ahead.
_KEPT_BYTES = 32 * MIB
_MOST_KEPT = 256


class _Batch(NamedTuple):
    tensors: list[Any]  # These are the floating-point ones.
    indices: Any
    dataset: str
    fetcher: Any  # It is None if the batch cannot be fetched again in this process.
    generators: Generators | None
    has_workers: bool
    stack: RawStack


class Loaders:
    """It keeps the latest batches with their indices, and fetches a bad one again under the tracer."""

    def __init__(self, error_boundary: AbstractContextManager[None]) -> None:
        self._error_boundary = error_boundary
        self._batches: deque[tuple[_Batch, int]] = deque()
        self._bytes = 0
        self._indices: IdentityMap[dict[int, Any]] = IdentityMap()

    def index_drawn(self, iterator: Any, indices: Any) -> None:
        if (drawn := self._indices.get(iterator)) is None:
            drawn = self._indices[iterator] = {}
        drawn[private.next_batch_to_send(iterator)] = indices

    def fetch(self, iterator: Any, run: Callable[[], Any], tracer: Tracer | None) -> Any:
        """An iterable data set cannot give a batch twice, so its ops are shown to the `tracer` as they run."""
        generators, is_stream = None, False
        with self._error_boundary:
            _, fetcher, has_indices = private.loader_facts(iterator)
            generators = Generators(with_host=True) if fetcher and has_indices else None
            is_stream = bool(fetcher) and not has_indices
        batch = tracer.watch_loading(run) if tracer and is_stream else run()
        with self._error_boundary:
            self._keep(iterator, batch, generators)
        return batch

    def _keep(self, iterator: Any, batch: Any, generators: Generators | None) -> None:
        dataset, fetcher, has_indices = private.loader_facts(iterator)
        indices = (self._indices.get(iterator) or {}).pop(private.last_batch_received(iterator), None)
        tensors = _floats_in(batch)
        facts = type(dataset).__name__, fetcher if generators else None, generators, fetcher is None, raw_stack()
        size = sum(each.numel() * each.element_size() for each in tensors)
        self._batches.append((_Batch(tensors, indices if has_indices else None, *facts), size))
        self._bytes += size
        while len(self._batches) > (_ALWAYS_KEPT if self._bytes > _KEPT_BYTES else _MOST_KEPT):
            self._bytes -= self._batches.popleft()[1]

    def step_ended(self) -> None:
        while len(self._batches) > _ALWAYS_KEPT:
            self._bytes -= self._batches.popleft()[1]

    def forget(self) -> None:
        self._batches, self._bytes, self._indices = deque(), 0, IdentityMap()

    def traced_back(self, trace: Trace, new_tracer: Callable[[Guard], Tracer]) -> Trace:
        """Carries a chain that begins with a tensor from outside on into the loader that gave that tensor."""
        entry = chain_to(trace.end)[0]
        if not entry.entered or entry.is_data or entry.received or entry.output is None:
            return trace
        entered = entry.output.numpy()
        found = [
            (_unlikeness(entered, value.numpy()), age, place, batch)
            for age, (batch, _) in enumerate(reversed(list(self._batches)))
            for place, each in enumerate(batch.tensors)
            if (value := TorchValue(each)).flaws()
        ]
        unlikeness, _, place, batch = min(found, default=(math.inf, 0, 0, None), key=lambda each: each[:3])
        if batch is None or unlikeness == math.inf:
            return trace
        source = _fetch_again(batch, place, new_tracer) if batch.fetcher and batch.indices is not None else None
        if source and not chain_to(source)[0].entered:
            came_through(entry, "DataLoader", source)
            entry.stack = resolved(batch.stack)
        elif source is None:  # The tensor was not seen being made, so it cannot be said that no op computed it.
            entry.stack, entry.cause = resolved(batch.stack), _unseen_cause(batch)
        return trace._replace(remark=_whereabouts(batch, bad_rows(TorchValue(batch.tensors[place]).numpy())))


def _floats_in(batch: Any) -> list[Any]:
    """A batch may be a mapping or an object that keeps its tensors in attributes."""
    tensors = list(tensors_in(batch)) or tensors_in(getattr(batch, "__dict__", None))
    return [each for each in tensors if each.is_floating_point() and is_readable(each)]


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


def _fetch_again(batch: _Batch, place: int, new_tracer: Callable[[Guard], Tracer]) -> TracedOp | None:
    guard = Guard(lambda: False, saves=True)
    tracer = new_tracer(guard)
    errors = _NumPyErrors(tracer)
    try:
        with preserving([batch.fetcher]), np.errstate(all="log", under="ignore", call=errors):
            assert batch.generators is not None
            batch.generators.restore()
            with tracer.replaying(batch.stack):
                tensors = _floats_in(batch.fetcher.fetch(batch.indices))
        value = TorchValue(tensors[place]).snapshot()
        source = tracer.provenance.explain(tensors[place], value.flaws(), resolved(batch.stack))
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


def _unseen_cause(batch: _Batch) -> str:
    if batch.has_workers:
        return "It was in the batch that a worker process gave, and the ops in a worker are not seen."
    return "It was in the batch that the loader gave, and no PyTorch op was seen to compute it there."


def _whereabouts(batch: _Batch, rows: list[int]) -> str:
    line = user_line(resolved(batch.stack))
    loader = f"the DataLoader over {batch.dataset}" + (f" at {os.path.basename(line.file)}:{line.line}" if line else "")
    indices = batch.indices
    if isinstance(indices, int):
        return f"It is in example {indices} of {loader}."
    # A collate function may put another axis first, and then rows do not stand for examples.
    is_by_example = isinstance(indices, list) and any(each.shape[:1] == (len(indices),) for each in batch.tensors)
    if is_by_example and max(rows) < len(indices):
        examples = listed("example", [indices[row] for row in rows])
        return f"It is in {examples} of {loader}, which is {listed('row', rows)} of the batch."
    among = f", made of {listed('example', indices)}" if isinstance(indices, list) else ""
    return f"It is in {listed('row', rows)} of a batch from {loader}{among}."
