"""`DataParallel` makes its replicas anew at each call, and runs each on a new thread. This follows them there."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from ...agent.contract import LayerInfo, Layers
from ..common.identity import IdentityMap
from ..common.layers import emit_output
from ..common.patches import Patches
from . import private
from .parts import Parts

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


class Replicas:
    """It gives a replica the name of its module, and takes the tracer and the taps to its thread."""

    def __init__(self, parts: Parts, backend: Layers, patches: Patches) -> None:
        self._parts, self._agent, self._backend = parts, parts.agent, backend
        self._replicas: IdentityMap[_Replica] = IdentityMap()
        self._siblings: dict[int, list[None]] = {}
        self._running = _Running()
        private.hook(patches, torch.nn.Module, private.REPLICATE, self._replicate)

    def _replicate(self, original: Callable[[Any], Any], module: Any) -> Any:
        replica, parts = original(module), self._parts
        is_watched = parts.finder.replay or parts.tracer.is_tracing or self._agent.demand.inspects
        if is_watched and (layer := parts.models.layers.get(module)):
            siblings = self._siblings.setdefault(id(module), [])
            self._replicas[replica] = _Replica(layer, len(siblings), siblings)
            siblings.append(None)
        return replica

    def call(self, run: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        parts, nesting, replica = self._parts, self._parts.nesting, self._replicas.get(module)
        self._siblings = {}  # All the replicas of this call have been made by now.
        outer = nesting.depth, nesting.in_model, nesting.layer
        nesting.depth, nesting.in_model, nesting.layer = outer[0] + 1, True, replica.layer.name if replica else outer[2]
        try:
            with nullcontext() if outer[0] else self._on_own_thread():
                output = run(module, *args, **kwargs)
                if replica is None or parts.finder.replay or not parts.is_tapping() or private.is_transformed():
                    return output
                self._agent.listing.notice("replicas", _IN_PARTS)
                self._running.replica = replica
                return emit_output(self._agent, self._backend, replica.layer, output, args, kwargs)
        finally:
            self._running.replica = None
            nesting.depth, nesting.in_model, nesting.layer = outer

    @contextmanager
    def _on_own_thread(self) -> Iterator[None]:
        """A new thread has no modes."""
        parts, thread = self._parts, threading.get_ident()
        tracer = parts.finder.replay.tracer if parts.finder.replay else parts.tracer
        parts.models.threads.replicas.add(thread)
        try:
            with tracer.on_replica_thread() if tracer.is_tracing else nullcontext():
                yield
        finally:
            parts.models.threads.replicas.discard(thread)

    def name_call(self, layer: str) -> str:
        """Replicas finish in any order, so each counts its own calls, and its numbers are spaced out by its place."""
        if (replica := self._running.replica) is None:
            return self._agent.name_call(layer)
        own = f"{layer} on replica {replica.place}"
        calls = int(self._agent.name_call(own).removeprefix(own).removeprefix("@") or 1)
        number = (calls - 1) * len(replica.siblings) + replica.place + 1
        return layer if number == 1 else f"{layer}@{number}"
