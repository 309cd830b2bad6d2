"""An adapter's own work for Health, whose failure must not end the checking."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., None])


def measures(method: _Method) -> _Method:
    """Run a method of an object that has an `_agent` under `HealthEvents.measuring`."""

    @functools.wraps(method)
    def measuring(self: Any, *args: Any, **kwargs: Any) -> None:
        with self._agent.health.measuring():
            method(self, *args, **kwargs)

    return cast(_Method, measuring)
