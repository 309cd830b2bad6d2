"""Measuring the gradients that an engine takes away, while they are still on their way to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ....agent.contract import Agent
from ...common.identity import IdentityMap
from .. import private
from ..models import Models
from ..values import is_readable


class TakenGradients:
    """The sum of the norms of each weight's gradients since its last update.

    Unlike the gradients that an engine has reduced, these are this rank's own, and so tell where a NaN was born.
    """

    def __init__(self, agent: Agent, models: Models) -> None:
        self._agent = agent
        self._takers = models.gradient_takers
        self._norms: IdentityMap[Any] = IdentityMap()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Surround a backward pass. The hooks last no longer, so the weights carry nothing of the debugger's."""
        with ExitStack() as hooks:
            for taker, weights_of in self._takers.items():
                for weight in weights_of(taker):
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

    def take(self, taker: Any = None) -> list[tuple[Any, Any]]:
        """Return each weight that has had a gradient, with that sum, and begin again. A `taker` gets only its own."""
        takers = [each for each in self._takers.items() if taker is None or each[0] is taker]
        weights = (weight for each, weights_of in takers for weight in weights_of(each))
        taken = [(weight, norm) for weight in weights if (norm := self._norms.get(weight)) is not None]
        for weight, _ in taken:
            self._norms.discard(weight)
        return taken
