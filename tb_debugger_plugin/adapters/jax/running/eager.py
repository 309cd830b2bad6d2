"""This makes a call of each gradient that eager code computes."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ....agent.contract import Agent
from ....agent.stacks import user_variables
from ..analysis.names import Signature
from ..analysis.program import Program
from ..paths import Path, numbered
from ..tracing.gradients import Differentiation
from ..tracing.tape import Tape
from ..tracing.taps import sight
from .call import Call
from .holdings import Model
from .runner import Runner

_MOST_MODELS = 64
_MOST_PARTS = 16


class EagerGradients:
    """The gradient is computed as ever, on a tape while anything is asked for. Its call comes after the fact."""

    def __init__(self, agent: Agent, runner: Runner) -> None:
        self.has_requests = False  # The program has called `tbdbg` under a gradient, so that is always taped.
        self._agent, self._runner = agent, runner
        # A model is known by its weights' paths and shapes. It comes with their places in its own order.
        self._models: dict[Hashable, tuple[Model, list[int]]] = {}

    def differentiate(self, asked: Differentiation) -> Any:
        agent, runner, weights = self._agent, self._runner, list(asked.weights.values())
        key = tuple((name, np.shape(each)) for name, each in asked.weights.items())
        if known := self._models.get(key):
            with agent.error_boundary:
                runner.begin_ahead(known[0], [weights[place] for place in known[1]])
        if known and not (agent.demand.replayable or agent.demand.inspects or self.has_requests):
            with sight:
                computed = asked.compute(False)
            with agent.error_boundary:
                runner.end_unwatched(known[0])
            return computed
        tape, call = Tape(weights), None
        with sight, tape.recording():
            computed = asked.compute(True)
        leaves, structure = jax.tree.flatten(computed)
        with agent.error_boundary:
            call = _call_of(tape, [each for each in leaves if isinstance(each, jax.Array)])
            call.has_begun = known is not None
        if call is None:
            return computed
        arrays = iter(runner.run(call))
        if call.program.model and call.program.layout.weights and len(self._models) < _MOST_MODELS:
            self._models[key] = call.program.model, [each.place for each in call.program.layout.weights]
        return structure.unflatten([next(arrays) if isinstance(each, jax.Array) else each for each in leaves])


def _call_of(tape: Tape, outputs: list[Any]) -> Call:
    jaxpr = tape.jaxpr(outputs)
    signature = Signature(_paths_of(tape.arguments), numbered("result", len(outputs)))
    return Call(Program("grad", jaxpr, signature, None), tape.arguments, lambda: outputs)


def _paths_of(arguments: Sequence[Any]) -> list[Path]:
    """An array goes by the variable that the user has for it. A scalar without one is not shown."""
    names: dict[int, Path] = {}
    for name, item in user_variables():
        names.setdefault(id(item), (name,))
        if type(item) in (dict, tuple) and len(item) <= _MOST_PARTS:
            for key, part in item.items() if type(item) is dict else enumerate(item):
                names.setdefault(id(part), (name, str(key)))
    spare = iter(numbered("argument", len(arguments)))
    return [names.get(id(each)) or (next(spare) if np.ndim(each) else ()) for each in arguments]
