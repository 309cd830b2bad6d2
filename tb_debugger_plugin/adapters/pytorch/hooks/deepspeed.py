"""The hooks on DeepSpeed's engine, whose `backward` and update stand in for PyTorch's.

ZeRO moves each gradient into buffers of its own as soon as it is there, and steps the optimizer once for each part of
them, or not at all. So a gradient is measured on its way in, on the rank that computed it, and the engine's update
counts as one. A skip leaves the optimizer inside uncalled, and lets the engine do all of its own bookkeeping.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ....agent.contract import Agent, Gradient
from ...common.identity import existing
from ...common.imports import ImportWatcher
from ...common.names import require
from ...common.patches import Patches
from .. import private
from ..checks.taken import TakenGradients
from ..foreign import ForeignCode
from ..models import Models
from .backward import BackwardHooks
from .optimizers import EngineUpdate, OptimizerHooks

_PACKAGE = "deepspeed"
_ENGINE = "deepspeed.runtime.engine"  # The package itself may be what is importing PyTorch.
# In these, all that an update changes is changed inside `step` of a PyTorch optimizer.
_SKIPPABLE = (
    "DeepSpeedZeroOptimizer",
    "DeepSpeedZeroOptimizer_Stage3",
    "BF16_Optimizer",
    "FP16_Optimizer",
    "FP16_UnfusedOptimizer",
)
_NOTICE = "DeepSpeed keeps the weights' gradients in its own buffers. They are checked, but the tab cannot show them."
_UNSEEN = "DeepSpeed skipped an update whose gradients were finite on every rank until it had reduced them."


@dataclass(eq=False)
class DeepSpeedHooks:
    """The hooks, which are set once the program has made an engine. Many a program only imports DeepSpeed."""

    _agent: Agent
    _models: Models
    _foreign: ForeignCode
    _taken: TakenGradients
    _backward: BackwardHooks
    _optimizers: OptimizerHooks

    def install(self, patches: Patches) -> None:
        self._patches = patches
        self._is_hooked = False
        watcher = ImportWatcher({_ENGINE: self._imported})
        patches.on_undo(watcher.stop)
        watcher.start()

    def _imported(self) -> None:
        with self._agent.error_boundary:
            kind = sys.modules[_ENGINE].DeepSpeedEngine
            self._patches.wrap(kind, "__init__", partial(self._made, kind))
            for engine in existing(kind):
                self._note(kind, engine)

    def _made(self, kind: type, original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        with private.suspended():  # It steps its optimizer on zeros, and moves the weights about.
            original(engine, *args, **kwargs)
        with self._agent.error_boundary:
            self._note(kind, engine)

    def _note(self, kind: type, engine: Any) -> None:
        if not self._is_hooked:
            self._is_hooked = True
            require(kind, "_get_optimizer_loss_scale", "fp16_enabled", "was_step_applied", "zero_optimization_stage")
            private.hook(self._patches, kind, "_take_model_step", self._update)
            private.hook(self._patches, kind, "backward", self._engine_backward)
            if hasattr(kind, "scale"):  # Without it, a program cannot call a scaled loss's own `backward`.
                private.hook(self._patches, kind, "scale", self._backward.scale)
            self._foreign.adapt(_PACKAGE)
            self._agent.listing.notice(_PACKAGE, _NOTICE)
        self._models.gradient_takers[engine] = torch.nn.Module.parameters
        if engine.zero_optimization_stage() == 3:
            self._models.note_sharded(why_never_replayed="ZeRO-3 follows the order in which the layers run")
        elif engine.pipeline_parallelism:
            self._models.why_never_replayed = "it is one stage of a DeepSpeed pipeline"

    def _engine_backward(self, original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        return self._backward.by_engine(lambda loss: original(engine, loss, *args, **kwargs), loss)

    def _update(self, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        update, run = None, partial(original, engine, *args, **kwargs)
        if not (private.is_being_compiled() or private.suspensions):
            with self._agent.error_boundary:
                norms, weights = self._taken.take(engine), partial(self._weights_of, engine)
                update = EngineUpdate(engine.optimizer, norms, weights, self._scale_of(engine), _why_no_skip(engine))
        if update is None:
            return run()
        result, was_clean = self._optimizers.by_engine(update, run)
        with self._agent.error_boundary:
            if was_clean and update.scale is None and not engine.was_step_applied():
                self._agent.report_gap(_PACKAGE, _UNSEEN)
        return result

    def _scale_of(self, engine: Any) -> Callable[[], float] | None:
        """Return what reads the loss scale, if there is one. Under autocast, DeepSpeed uses PyTorch's scaler."""
        if engine.fp16_enabled():
            return lambda: float(engine._get_optimizer_loss_scale())
        return scaler.get_scale if (scaler := self._backward.scaler()) else None

    def _weights_of(self, engine: Any) -> list[Gradient]:
        """Return the trained weights. Between steps ZeRO-3 empties them, and keeps this rank's part beside them."""
        is_partitioned = engine.zero_optimization_stage() == 3
        weights = (each for each in engine.parameters() if each.requires_grad)
        return [Gradient(self._models.name_of(it), it.ds_tensor if is_partitioned else it, None) for it in weights]


def _why_no_skip(engine: Any) -> str:
    kind = type(engine.optimizer)
    is_known = kind.__name__ in _SKIPPABLE or not kind.__module__.startswith(f"{_PACKAGE}.runtime")
    return "" if is_known else f"DeepSpeed's {kind.__name__} updates the weights in a way of its own"
