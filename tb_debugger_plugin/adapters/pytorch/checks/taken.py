"""Measuring the gradients that an engine takes away, while they are still on their way to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ....agent.contract import Agent
from ...common.identity import IdentityMap
from .. import private
from ..values import is_readable


class TakenGradients:
    """The sum of the norms of each weight's gradients since its last update, which stands in for them in the check."""

    def __init__(self, agent: Agent) -> None:
        self.exist = False
        self._agent = agent
        self._models: IdentityMap[bool] = IdentityMap()
        self._norms: IdentityMap[Any] = IdentityMap()

    def take_from(self, model: Any) -> None:
        self.exist = self._models[model] = True

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Surround a backward pass. The hooks last no longer, so the weights carry nothing of the debugger's."""
        with ExitStack() as hooks:
            for model, _ in self._models.items():
                for weight in model.parameters():
                    if weight.requires_grad:
                        hooks.enter_context(weight.register_hook(partial(self._measure, weight)))
            yield

    def _measure(self, weight: Any, gradient: Any) -> None:
        with self._agent.error_boundary:
            if is_readable(gradient):
                values = private.stored(gradient.detach())
                norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
                earlier = self._norms.get(weight)
                self._norms[weight] = norm if earlier is None else earlier + norm

    def take(self, model: Any) -> list[tuple[Any, Any]]:
        """Return each weight that has had a gradient, with that sum, and begin again."""
        weights = model.parameters() if self._norms.entries else ()
        taken = [(weight, norm) for weight in weights if (norm := self._norms.get(weight)) is not None]
        for weight, _ in taken:
            self._norms.discard(weight)
        return taken
