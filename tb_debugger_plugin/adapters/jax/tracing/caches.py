"""Keeping the traces that have taps apart from the program's own, in every cache of JAX's."""

from ...common.patches import Patches
from .. import private

_key = 1  # All attachments share it, so that a loop over `tbdbg.check` blocks compiles nothing again.


def keep_traces_apart(patches: Patches) -> None:
    """Have JAX cache its traces under another key until the patches are undone.

    Clearing the caches would miss a trace that is under way, which JAX stores later under the key that it began with.
    """

    def undo() -> None:
        global _key
        private.set_cache_key(None)
        if private.is_tracing():  # That trace ends up with only some of its taps.
            _key += 1

    private.set_cache_key(_key)
    patches.on_undo(undo)
