"""This adapter hooks PyTorch's modules, autograd and optimizers."""

import sys

from ...agent.contract import Adapter, Agent
from ...agent.values import Value
from ..patches import Patches


def load(agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter:
    from .adapter import TorchAdapter

    return TorchAdapter(agent, patches)


def value_of(tensor: object) -> Value | None:
    if not isinstance(tensor, sys.modules["torch"].Tensor):
        return None
    from .values import TorchValue

    return TorchValue(tensor.detach())
