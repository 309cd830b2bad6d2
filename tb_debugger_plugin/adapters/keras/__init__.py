"""This adapter hooks Keras 3's layers, weights and optimizers, over the adapter of its backend."""

import sys
from typing import Any, cast

from ...agent.console import warn
from ...agent.contract import Adapter, Agent, RunsKeras
from ...agent.values import Value
from ...saved.reading import StoredStop
from .. import registry
from ..common.patches import Patches


def load(agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter | None:
    name = sys.modules["keras"].backend.backend()
    if not isinstance(framework := loaded.get(name), RunsKeras):
        text = (
            f"Keras is running on its {name} backend, which the debugger does not support: its layers are "
            "not checked. Set KERAS_BACKEND to tensorflow, torch or jax."
        )
        warn(text)
        agent.report_gap("backend", text)
        return None
    if name == "jax":
        from .on_jax import KerasOnJax

        return KerasOnJax(agent, patches, cast(Any, framework))
    from .adapter import KerasAdapter

    return KerasAdapter(agent, patches, framework.keras_backend)


def value_of(tensor: object) -> Value | None:
    return registry.value_of(tensor.value) if isinstance(tensor, sys.modules["keras"].Variable) else None


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    if not isinstance(model, getattr(sys.modules["keras"], "Layer", ())):
        return None
    from .restoring import restore_model

    return restore_model(stop, model, optimizer, prefix)
