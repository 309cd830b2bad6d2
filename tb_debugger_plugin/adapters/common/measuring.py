"""An adapter's own work for Health, whose failure must not end the checking."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ...agent.contract import Agent

_Method = TypeVar("_Method", bound=Callable[..., None])


def measures(method: _Method) -> _Method:
    """Run a method of an object that has an `_agent` under `HealthEvents.measuring`."""

    @functools.wraps(method)
    def measuring(self: Any, *args: Any, **kwargs: Any) -> None:
        with self._agent.health.measuring():
            method(self, *args, **kwargs)

    return cast(_Method, measuring)


def looked_at_loss(agent: Agent) -> None:
    """Report that the ops which lead to a loss have been read."""
    agent.health.looked("double_softmax")
    agent.health.looked("broadcast_loss")
