"""Noticing training that the debugger cannot see, so that such a run is never called clean."""

from collections.abc import Callable
from typing import Any

from ....agent.contract import Agent
from ...common.patches import Patches
from .. import private
from ..accelerators import graph_classes
from ..origins.tracer import Tracer

_FUNCTIONAL = "Gradients that torch.func computed went to no optimizer, so they were not checked."
_GRAPH = "A captured {} graph was replayed, and no Python runs inside one, so its work was not checked."


class Gaps:
    """The hooks that tell the agent of each kind of unseen training, however many other steps were checked."""

    def __init__(self, agent: Agent, patches: Patches, tracer: Tracer, is_inside_call: Callable[[], bool]) -> None:
        self._agent = agent
        self._tracer = tracer
        self._is_inside_call = is_inside_call
        self.has_functional = False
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

    def _graph_hook(self, device: str) -> Callable[..., Any]:
        def replay(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._is_inside_call():  # As with torch.compile or `make_graphed_callables`, the step is checked.
                self._tracer.active.graph_ran("a CUDA graph" if device == "CUDA" else f"a captured {device} graph")
            else:
                self._agent.report_gap("graph", _GRAPH.format(device))
            return original(*args, **kwargs)

        return replay
