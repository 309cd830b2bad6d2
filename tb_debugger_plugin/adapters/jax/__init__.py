"""The adapter for JAX, and for Flax, Optax and Equinox on top of it.

JAX has no model or optimizer to hook, and a jitted step runs no Python. So the adapter works on jaxprs:

1. `tracing/` puts *taps* into each jaxpr as JAX traces it: on a layer's input and output, and on the weights, loss and
   gradients of each `jax.grad`. A tap compiles to nothing, so new orders need no new trace. An eager gradient is
   written down as a jaxpr while it runs, and is then treated alike.
2. `analysis/` reads each jaxpr once, into a `TracedFunction`. The differentiated arguments are its weights, those whose
   next value it returns are state, and the rest are data. That gives its *role*, such as step or evaluation.
3. `running/` makes a `Call` of each run (`dispatch.py`), and computes it in the cheapest way that meets the demand
   (`runner.py`). If nothing is asked for, the program's own function runs. Otherwise a *variant* does: the jaxpr
   compiled again, to return the wanted tensors and a short *summary* of the loss, the gradients and the new weights.
   Stops are made afterwards, from those tensors. Edits and line breakpoints need the *interpreter*, which runs one
   equation at a time. Between calls, `state.py` follows the arrays by weak references.
4. `origins/` reads the summary before the call returns. If that is not finite, the interpreter replays the call to find
   the op. No argument has been donated by then, so skipping the update only means returning the old state.
5. `audit/` finds the state that no call has shown, such as a moving average, in the program's variables.
"""

import sys
from typing import Any

from ...agent.contract import Adapter, Agent
from ...agent.values import Value
from ...saved.reading import StoredStop
from ..common.patches import Patches


def load(agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter:
    from .adapter import JaxAdapter

    return JaxAdapter(agent, patches)


def value_of(tensor: object) -> Value | None:
    if not isinstance(tensor, sys.modules["jax"].Array):
        return None
    from .values import value_of_array

    return value_of_array(tensor)


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    from .restoring import restore_trees

    return restore_trees(stop, model, optimizer, prefix)
