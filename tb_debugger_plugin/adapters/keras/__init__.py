"""The adapter for Keras 3, which runs over the adapter of its backend.

It knows names, and the backend knows tensors. `adapter.py` hooks the calls of layers, losses and optimizers, and hands
each to the contract's `KerasBackend`, which reports its tensors, checks the update and finds origins. `models.py` names
each layer and weight when its model is first called, and lists the state of the layers and optimizers.

After a fault it adds what only Keras knows: the seeds that the guilty pass began with (`seeds.py`), and the places of
the guilty rows in the arrays that `fit` was given (`fit_arrays.py`). On JAX, where a step is handed its variables'
values as arguments, `on_jax.py` tells the backend which is which.
"""

import sys
from typing import Any, cast

from ...agent.console import warn
from ...agent.contract import Adapter, Agent, RunsKeras
from ...agent.values import Value
from ...saved.reading import StoredStop
from .. import registry
from ..common.patches import Patches
from .variable_history import SeedHistory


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
    from .private import check_names

    check_names()
    if name == "jax":
        from .on_jax import KerasOnJax

        return KerasOnJax(agent, patches, cast(Any, framework))
    from .adapter import KerasAdapter
    from .seeds import FirstDraws

    backend = framework.keras_backend
    seeds = backend if isinstance(backend, SeedHistory) else FirstDraws(agent, patches, backend)
    return KerasAdapter(agent, patches, backend, seeds)


def value_of(tensor: object) -> Value | None:
    return registry.value_of(tensor.value) if isinstance(tensor, sys.modules["keras"].Variable) else None


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    if not isinstance(model, getattr(sys.modules["keras"], "Layer", ())):
        return None
    from .restoring import restore_model

    return restore_model(stop, model, optimizer, prefix)
