"""This adapter hooks PyTorch's modules, autograd and optimizers."""

import sys
from typing import Any

from ...agent.contract import Adapter, Agent
from ...agent.values import Value
from ...saved.reading import StoredStop
from ..common.patches import Patches


def load(agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter:
    from .adapter import TorchAdapter

    return TorchAdapter(agent, patches)


def value_of(tensor: object) -> Value | None:
    if not isinstance(tensor, sys.modules["torch"].Tensor):
        return None
    from .values import TorchValue

    return TorchValue(tensor)


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    if not isinstance(model, sys.modules["torch"].nn.Module):
        return None
    from .restoring.restore import restore

    return restore(stop, model, optimizer, prefix)
