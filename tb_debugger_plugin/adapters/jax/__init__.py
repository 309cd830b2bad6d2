"""This adapter hooks JAX, and Flax, Optax and Equinox on top of it. docs/development.md says how its parts fit."""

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
