"""The hooks on data loaders."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ....agent.containers import leaves
from ....agent.contract import Agent
from ....agent.values import Value
from ...common.patches import Patches
from .. import private
from ..mode import Mode
from ..origins.tracer import Tracer
from ..recording.batches import LoadedBatches, named_tensors
from ..recording.recorder import Recorder
from ..switches import Switches
from ..values import TorchValue, is_readable


@dataclass(eq=False)
class LoaderHooks:
    """The hooks that keep batches and their indices. A data set's many small ops are traced only after a bad batch."""

    _agent: Agent
    _mode: Mode
    _switches: Switches
    _recorder: Recorder
    _tracer: Tracer
    _batches: LoadedBatches

    def install(self, patches: Patches) -> None:
        private.keep_from_compiler(LoaderHooks._fetch)
        private.hook(patches, private.LoaderIterator, "__next__", self._next_batch)
        private.hook(patches, private.LoaderIterator, private.NEXT_INDEX, self._next_index)

    def _next_index(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        indices = original(iterator)
        if not private.is_being_compiled() and self._mode.is_recording:
            self._batches.index_drawn(iterator, indices)
        return indices

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        """Report the first batches even while nothing is asked for, since a program starts before Health is opened."""
        batch = self._fetch(original, iterator)
        count, workers = private.loader_progress(iterator)
        if workers > 1 and count <= workers + 2 and not (private.is_being_compiled() or self._mode.replay):
            with self._recorder.paused, self._agent.attempt("compare the workers' batches"):
                self._agent.health.data.batch_loaded(id(iterator), count - 1, workers, _values_of(batch))
        return batch

    def _fetch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        mode, loading, thread = self._mode, self._recorder.loading, threading.get_ident()
        if private.is_being_compiled() or private.suspensions or mode.is_idle or mode.replay or thread in loading:
            return original(iterator)
        tracer = self._tracer if thread == mode.thread else None
        with self._recorder.paused, loading:
            if tracer:
                tracer.trace(False)
            try:
                fetch = partial(original, iterator)
                return self._batches.fetch(iterator, fetch, tracer) if mode.is_recording else fetch()
            finally:
                if tracer:
                    self._switches.set()


def _values_of(batch: Any) -> Iterator[Value]:
    """Yield a batch's tensors. One that is meant for another framework has NumPy's arrays."""
    yield from map(TorchValue, filter(is_readable, named_tensors(batch).values()))
    arrays = leaves(batch, lambda each: not isinstance(each, list | tuple | dict))
    yield from (Value(np.asarray(each)) for _, each in arrays if isinstance(each, np.ndarray | str | int | float))
