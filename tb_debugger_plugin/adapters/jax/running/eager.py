"""Gradients that eager code computes, each of which is made into a call."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from ....agent.containers import parts_of
from ....agent.contract import Agent
from ....agent.stacks import user_variables
from ...common.patches import Patches
from ..analysis.function import TracedFunction
from ..paths import Path, Signature, numbered
from ..tracing.gradients import Compute
from ..tracing.tape import Tape
from ..tracing.taps import handling
from .call import Call
from .models import Model
from .runner import Runner

_MOST_MODELS = 64
_MOST_PARTS = 16


class EagerGradients:
    """The hook for them. Each is computed as ever, on a tape if anything is asked for, and its call comes later."""

    def __init__(self, agent: Agent, patches: Patches, runner: Runner) -> None:
        self._patches = patches
        self._has_requests = False  # The program has called `tbdbg` under a gradient, so that is always taped.
        self._agent = agent
        self._runner = runner
        # A model is known by its weights' paths and shapes. It comes with their places in its own order.
        self._models: dict[Hashable, tuple[Model, list[int]]] = {}

    def note_request(self) -> None:
        self._has_requests = True

    def differentiate(self, named: dict[str, Any], compute: Compute) -> Any:
        agent = self._agent
        weights = list(named.values())
        known = tape = call = None
        with agent.error_boundary:
            key = tuple((name, np.shape(each)) for name, each in named.items())
            if known := self._models.get(key):
                self._runner.begin_pass(known[0], [weights[place] for place in known[1]])
            if not known or agent.demand.replayable or agent.demand.inspects or self._has_requests:
                tape = Tape(weights, agent.error_boundary)
        with handling, tape.recording() if tape else nullcontext():
            computed = compute(tape is not None)
        if not self._patches.active:
            return computed
        with agent.error_boundary:
            if tape:
                leaves, structure = jax.tree.flatten(computed)
                outputs = [each for each in leaves if isinstance(each, jax.Array)]
                jaxpr = tape.jaxpr(outputs)
                signature = Signature(_paths_of(tape.arguments), numbered("result", len(outputs)))
                call = Call(TracedFunction("grad", jaxpr, signature, None), tape.arguments, lambda: outputs)
            elif known:
                agent.backward_began()
                agent.backward_ended()
                known[0].gradients_computed()
        if call is None:
            return computed
        arrays = iter(self._runner.run(call, has_begun=known is not None))
        if call.function.model and call.function.roles.weights and len(self._models) < _MOST_MODELS:
            self._models[key] = call.function.model, [each.place for each in call.function.roles.weights]
        return structure.unflatten([next(arrays) if isinstance(each, jax.Array) else each for each in leaves])


def _paths_of(arguments: Sequence[Any]) -> list[Path]:
    """Name each array by the variable that the user has for it. A scalar without one is not shown."""
    names: dict[int, Path] = {}
    for name, item in user_variables():
        names.setdefault(id(item), (name,))
        if type(item) in (dict, tuple) and len(item) <= _MOST_PARTS:
            for key, part in parts_of(item):
                names.setdefault(id(part), (name, str(key)))
    spare = iter(numbered("argument", len(arguments)))
    return [names.get(id(each)) or (next(spare) if np.ndim(each) else ()) for each in arguments]
