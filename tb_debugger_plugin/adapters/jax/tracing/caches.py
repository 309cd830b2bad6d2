"""Keeping the traces that have taps apart from the program's own, in every cache of JAX's."""

from ....agent.contract import Agent
from ...common.patches import Patches
from .. import private

_key = 1  # All attachments share it, so that a loop over `tbdbg.check` blocks compiles nothing again.


def keep_traces_apart(agent: Agent, patches: Patches) -> None:
    """Have JAX cache its traces under another key until the patches are undone.

    Clearing the caches would miss a trace that is under way, which JAX stores later under the key that it began with.
    """

    def undo() -> None:
        global _key
        private.set_cache_key(None)
        if agent.error_boundary.error or not private.is_eager():  # A trace may end up with only some of its taps.
            _key += 1

    private.set_cache_key(_key)
    patches.on_undo(undo)
