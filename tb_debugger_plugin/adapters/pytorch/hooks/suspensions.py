"""The hooks that begin and end a suspension: a stretch of the program in which the debugger must do nothing at all.

While a device's graph is captured, a read from the device would fail the capture, and a copy would become part of the
graph. While a pipeline works out its shapes, or `make_graphed_callables` warms up, the model runs on memory that holds
no numbers yet.
"""

import sys
from collections.abc import Callable
from typing import Any

from ....agent.contract import Agent
from ...common.imports import ImportWatcher
from ...common.patches import Patches
from .. import private
from ..accelerators import device_modules, graph_classes
from ..origins.tracer import Tracer


class Suspensions:
    """The keeper of `private.suspensions`, which every hook asks about."""

    def __init__(self, agent: Agent, patches: Patches, tracer: Tracer) -> None:
        self.has_pipeline = False  # This process runs some of a pipeline's stages.
        self._agent = agent
        self._patches = patches
        self._tracer = tracer
        for kind in graph_classes():
            private.hook(patches, kind, "capture_begin", self._begin_capture)
            # Where the end has two halves, a program may call them itself, and the first one ends the capture.
            end = "capture_end_pre" if "capture_end_pre" in vars(kind) else "capture_end"
            private.hook(patches, kind, end, self._end_capture)
        for module in device_modules().values():
            if hasattr(module, "make_graphed_callables"):
                private.hook(patches, module, "make_graphed_callables", self._run_suspended)
        pipelines = ImportWatcher({private.PIPELINE_SCHEDULES: self._hook_pipelines})
        patches.on_undo(pipelines.stop)
        patches.on_undo(private.suspensions.clear)
        pipelines.start()

    def _hook_pipelines(self) -> None:
        with self._agent.error_boundary:
            for owner, name in private.shape_inference(sys.modules[private.PIPELINE_SCHEDULES]):
                private.hook(self._patches, owner, name, self._infer_shapes)

    def _infer_shapes(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.has_pipeline = True
        return self._run_suspended(original, *args, **kwargs)

    def _run_suspended(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin()
        try:
            return original(*args, **kwargs)
        finally:
            self._end()

    def _begin_capture(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin()
        try:
            return original(*args, **kwargs)
        except BaseException:
            self._end()
            raise

    def _end_capture(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self._end()

    def _begin(self) -> None:
        tracer = self._tracer.active
        private.suspensions.append(was_on := private.has_mode(tracer))
        if was_on:
            tracer.turn(False)

    def _end(self) -> None:
        if private.suspensions and private.suspensions.pop():
            self._tracer.active.turn(True)
