"""This adapter hooks TensorFlow 2, both eager and in a `tf.function`."""

import sys
from typing import Any

from ...agent.contract import Adapter, Agent
from ...agent.values import Value
from ...saved.reading import StoredStop
from ..common.patches import Patches


def load(agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter:
    from .adapter import TensorFlowAdapter

    return TensorFlowAdapter(agent, patches)


def value_of(tensor: object) -> Value | None:
    tf = sys.modules["tensorflow"]
    if not (tf.is_tensor(tensor) or isinstance(tensor, tf.IndexedSlices)):
        return None
    from .values import value_of_tensor

    return value_of_tensor(tensor)


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    if not isinstance(model, sys.modules["tensorflow"].Module):
        return None
    from .restoring import restore_module

    return restore_module(stop, model, optimizer, prefix)
