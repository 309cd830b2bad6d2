"""The hooks on data loaders."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...common.patches import Patches
from .. import private
from ..mode import Mode
from ..origins.tracer import Tracer
from ..recording.batches import LoadedBatches
from ..recording.recorder import Recorder
from ..switches import Switches


@dataclass(eq=False)
class LoaderHooks:
    """The hooks that keep batches and their indices. A data set's many small ops are traced only after a bad batch."""

    _mode: Mode
    _switches: Switches
    _recorder: Recorder
    _tracer: Tracer
    _batches: LoadedBatches

    def install(self, patches: Patches) -> None:
        private.hook(patches, private.LoaderIterator, "__next__", self._next_batch)
        private.hook(patches, private.LoaderIterator, private.NEXT_INDEX, self._next_index)

    def _next_index(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        indices = original(iterator)
        if not private.is_being_compiled() and self._mode.is_recording:
            self._batches.index_drawn(iterator, indices)
        return indices

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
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
