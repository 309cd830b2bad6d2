"""Noticing training that the debugger cannot see, so that such a run is never called clean."""

import mmap
import multiprocessing.process
import os
from collections.abc import Callable
from typing import Any

import torch

from ....agent.contract import Agent
from ...common.patches import Patches
from .. import private
from ..accelerators import graph_classes
from ..origins.tracer import Tracer

_FORKED = "A forked process computed gradients, and only the process that was started is checked."
_SPAWNED = (
    "A spawned process was given a model or a training function, and only the process that was started is checked."
)
_FUNCTIONAL = "Gradients that torch.func computed went to no optimizer, so they were not checked."
_GRAPH = "A captured {} graph was replayed, and no Python runs inside one, so its work was not checked."


class Gaps:
    """The hooks that tell the agent of each kind of unseen training, however many other steps were checked."""

    def __init__(self, agent: Agent, patches: Patches, tracer: Tracer, is_inside_call: Callable[[], bool]) -> None:
        self._agent = agent
        self._tracer = tracer
        self._is_inside_call = is_inside_call
        self.has_functional = False
        self._process = os.getpid()
        self._child_has_trained = mmap.mmap(-1, 1)  # A forked child shares this byte.
        patches.on_undo(self._watch_forked_child)
        patches.wrap(multiprocessing.process.BaseProcess, "start", self._start_process)
        for kind in graph_classes():
            private.hook(
                patches, kind, "replay", self._graph_hook(kind.__name__.removesuffix("Graph") or "accelerator")
            )

    def functional_gradients_taken(self) -> None:
        self.has_functional |= not self._is_inside_call()

    def look(self, are_gradients_used: bool = False) -> None:
        """Report the gaps so far. Gradients of torch.func are used if an optimizer got them, or they joined a loss."""
        if self.has_functional and not are_gradients_used:
            self._agent.report_gap("functional", _FUNCTIONAL)
        self.has_functional = False
        if self._child_has_trained[0]:
            self._agent.report_gap("forked", _FORKED)

    def _watch_forked_child(self) -> None:
        """Give a forked child this one hook, in the place of all those that it loses."""

        def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not private.is_compiling():
                self._child_has_trained[0] = 1
            return original(*args, **kwargs)

        if os.getpid() != self._process:
            private.hook(Patches(), torch.autograd, private.RUN_BACKWARD, backward)

    def _start_process(self, original: Callable[[Any], None], process: Any) -> None:
        target, args, is_forked = private.process_facts(process)
        is_torch_spawn = getattr(target, "__module__", "") == "torch.multiprocessing.spawn"
        if not is_forked and (is_torch_spawn or any(isinstance(each, torch.nn.Module) for each in args)):
            self._agent.report_gap("spawned", _SPAWNED)
        original(process)

    def _graph_hook(self, device: str) -> Callable[..., Any]:
        def replay(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._is_inside_call():  # As with torch.compile or `make_graphed_callables`, the step is checked.
                self._tracer.active.graph_ran("a CUDA graph" if device == "CUDA" else f"a captured {device} graph")
            else:
                self._agent.report_gap("graph", _GRAPH.format(device))
            return original(*args, **kwargs)

        return replay
