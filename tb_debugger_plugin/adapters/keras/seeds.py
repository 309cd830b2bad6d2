"""Finding a model's random generators, and the states that they had when a pass began."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import keras

from ...agent.contract import Agent, KerasBackend
from ...schema.moment import Moment
from ...tensors.dtypes import Array
from ..common.identity import IdentityMap
from ..common.patches import Patches
from ..registry import value_of
from . import private
from .variable_history import SeedHistory

GLOBAL_SEED = "generator.keras"


def seeds_in(model: Any) -> list[Any]:
    """Return the state variable of each `SeedGenerator` and `tf.random.Generator` that the model's layers hold."""
    kind = sys.modules["tensorflow"].random.Generator if keras.backend.backend() == "tensorflow" else ()
    found = []
    for layer in private.with_inner_layers(model):
        found += private.seed_states(layer)
        found += [each.state for each in vars(layer).values() if isinstance(each, kind)]
    return list({id(each): each for each in found}.values())


class FirstDraws(SeedHistory):
    """The seeds of a backend that keeps no earlier values, as PyTorch: a draw returns a copy of the state it found."""

    def __init__(self, agent: Agent, patches: Patches, backend: KerasBackend) -> None:
        self._agent, self._backend = agent, backend
        self._first: IdentityMap[dict[Moment, Any]] = IdentityMap()
        patches.wrap(keras.random.SeedGenerator, "next", self._next)

    def _next(self, original: Callable[..., Any], generator: Any, *args: Any, **kwargs: Any) -> Any:
        seed = original(generator, *args, **kwargs)
        if self._agent.demand.replayable and not (self._backend.is_untouchable() or private.in_symbolic_scope()):
            moment = self._agent.moment
            draws = self._first.get(generator.state)
            if moment.batch is None:
                if not draws or next(iter(draws)).step != moment.step:
                    draws = self._first[generator.state] = {}
                draws.setdefault(moment, seed)
        return seed

    def seeds_before(self, states: Mapping[str, Any], moment: Moment) -> dict[str, Array]:
        seeds = {name: (self._first.get(state) or {}).get(moment) for name, state in states.items()}
        return {name: value_of(seed).numpy() for name, seed in seeds.items() if seed is not None}
