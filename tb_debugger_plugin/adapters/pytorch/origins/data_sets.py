"""Following a NaN in a batch into the data set, by fetching that batch again under the tracer."""

import math
import re
from collections.abc import Sequence

import numpy as np

from ....agent.contract import OriginTrace
from ....agent.faults.nonfinite.origins import TracedOp, bad_rows, came_through, chain_to
from ....agent.stacks import RawStack, resolved
from ....tensors.dtypes import Array, real
from ..recording.batches import LoadedBatch, named_tensors
from ..replay.guard import CannotReplay, Guard
from ..replay.preserving import preserving
from ..values import TorchValue
from .tracer import Tracer

_IN_WORKER = "It was in the batch that a worker process gave, and the ops in a worker are not seen."
_IN_LOADER = "It was in the batch that the loader gave, and no PyTorch op was seen to compute it there."


def traced_back(trace: OriginTrace, batches: Sequence[LoadedBatch], live: Tracer, may_repeat: bool) -> OriginTrace:
    """Carry a chain that begins with a tensor from outside on into the loader that gave that tensor."""
    entry = chain_to(trace.end)[0]
    if not entry.entered or entry.is_data or entry.received or entry.output is None:
        return trace
    entered = entry.output.numpy()
    found = [
        (_unlikeness(entered, value.numpy()), age, name, batch)
        for age, batch in enumerate(reversed(batches))
        for name, each in batch.living().items()
        if each.is_floating_point() and (value := TorchValue(each)).flaws()
    ]
    unlikeness, _, name, batch = min(found, default=(math.inf, 0, "", None), key=lambda each: each[:2])
    if batch is None or unlikeness == math.inf:
        return trace
    can_fetch = batch.generators and batch.indices is not None
    source = _fetch_again(batch, name, live, may_repeat) if can_fetch else None
    if source and not chain_to(source)[0].entered:
        came_through(entry, "DataLoader", source)
        entry.stack = resolved(batch.stack)
    elif source is None:  # The tensor was not seen being made, so it cannot be said that no op computed it.
        entry.stack = resolved(batch.stack)
        entry.cause = _IN_WORKER if batch.fetcher is None else _IN_LOADER
    return trace


def _unlikeness(entered: Array, loaded: Array) -> float:
    """Rank how unlike they are. The program may have moved, cast or reshaped the batch before any op used it."""
    if entered.shape == loaded.shape and np.array_equal(real(entered), real(loaded), equal_nan=True):
        return 0
    counts = [np.count_nonzero(~np.isfinite(real(each))) for each in (entered, loaded)]
    return 1 if counts[0] == counts[1] else 2 if bad_rows(entered) == bad_rows(loaded) else math.inf


class _NumPyErrors:
    """The log that NumPy writes to when it computes a NaN or an Inf."""

    def __init__(self, tracer: Tracer) -> None:
        self.first: tuple[str, RawStack] | None = None
        self._tracer = tracer

    def write(self, message: str) -> None:
        self.first = self.first or (message.removeprefix("Warning: ").strip(), self._tracer.stack())


def _fetch_again(batch: LoadedBatch, name: str, live: Tracer, may_repeat: bool) -> TracedOp | None:
    guard = Guard()
    tracer = live.for_replay(Tracer, guard)
    errors, roots = _NumPyErrors(tracer), [("the loader", batch.fetcher)]
    try:
        with (
            preserving(roots, may_repeat),
            np.errstate(all="log", under="ignore", call=errors),
        ):
            assert batch.generators is not None
            batch.generators.restore()
            with tracer.replaying(batch.stack):
                tensor = named_tensors(batch.fetcher.fetch(batch.indices))[name]
        value = live.spill.keep(TorchValue(tensor))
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
