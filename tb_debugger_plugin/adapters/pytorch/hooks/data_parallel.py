"""Following `DataParallel`, which makes its replicas anew at each call and runs each on a new thread."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ....agent.contract import Agent, LayerInfo, Layers
from ...common.identity import IdentityMap
from ...common.layers import emit_output
from ...common.patches import Patches
from .. import private
from ..mode import Mode
from ..models import Models
from ..origins.tracer import Tracer

_IN_PARTS = (
    "Under DataParallel each replica computes a part of the batch. A layer's name stands for the first replica's "
    "part, the name with @2 for the second's, and so on."
)


class _Replica(NamedTuple):
    layer: LayerInfo
    place: int
    siblings: list[None]  # It has an item for each replica of the module in this call.


class _Running(threading.local):
    replica: _Replica | None = None  # This one's output is being reported.


@dataclass(eq=False)
class Replicas:
    """The hook that gives a replica the name of its module, and takes the tracer and the taps to its thread."""

    _agent: Agent
    _backend: Layers
    _mode: Mode
    _models: Models
    _tracer: Tracer

    def install(self, patches: Patches) -> None:
        self._replicas: IdentityMap[_Replica] = IdentityMap()
        self._siblings: dict[int, list[None]] = {}
        self._running = _Running()
        private.hook(patches, torch.nn.Module, private.REPLICATE, self._replicate)

    def _replicate(self, original: Callable[[Any], Any], module: Any) -> Any:
        replica = original(module)
        is_watched = self._mode.replay or self._tracer.is_tracing or self._agent.demand.inspects
        if is_watched and (layer := self._models.layers.get(module)):
            siblings = self._siblings.setdefault(id(module), [])
            self._replicas[replica] = _Replica(layer, len(siblings), siblings)
            siblings.append(None)
        return replica

    def call(self, run: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        nesting, replica = self._backend.nesting, self._replicas.get(module)
        self._siblings = {}  # All the replicas of this call have been made by now.
        with ExitStack() as stack:
            if not nesting.depth:  # A new thread has no modes.
                stack.enter_context(self._models.threads.replicas)
                if self._tracer.active.is_tracing:
                    stack.enter_context(self._tracer.active.on_replica_thread())
            stack.enter_context(nesting.at(nesting.depth + 1, True, replica.layer.name if replica else nesting.layer))
            output = run(module, *args, **kwargs)
            if replica is None or self._mode.replay or not self._backend.is_tapping() or private.is_transformed():
                return output
            self._agent.listing.notice("replicas", _IN_PARTS)
            self._running.replica = replica
            stack.callback(setattr, self._running, "replica", None)
            return emit_output(self._agent, self._backend, replica.layer, output, args, kwargs)

    def name_call(self, layer: str) -> str:
        """Name a layer's call. Replicas finish in any order, so each counts its own, spaced out by its place."""
        if self._mode.replay:
            return self._mode.replay.names.name(layer)
        if (replica := self._running.replica) is None:
            return self._agent.name_call(layer)
        own = f"{layer} on replica {replica.place}"
        calls = int(self._agent.name_call(own).removeprefix(own).removeprefix("@") or 1)
        number = (calls - 1) * len(replica.siblings) + replica.place + 1
        return layer if number == 1 else f"{layer}@{number}"
