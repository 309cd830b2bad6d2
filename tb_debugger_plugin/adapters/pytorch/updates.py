"""The end of a PyTorch step: the optimizer's update, and the loss scaler that may skip it."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...agent.session import Session, Write
from ...agent.values import Value
from ...tensors.dtypes import Array
from ..identity import any_exists
from ..layers import Gradient, LayerInfo
from ..patches import Patches
from . import private
from .models import Models
from .origins.finder import Guard
from .origins.tracer import Tracer
from .values import TorchValue, is_readable, overwrite


class Updates:
    def __init__(
        self, session: Session, patches: Patches, models: Models, guard: Guard, tracer: Tracer, sync: Callable[[], None]
    ) -> None:
        self._session, self._models, self._guard, self._tracer, self._sync = session, models, guard, tracer, sync
        self._frame: FrameType | None = None  # Of the outermost `step` that is running.
        self._scaler: Any = None
        self._count = 0
        patches.wrap(torch.optim.Optimizer, "__init__", self._optimizer_made)
        patches.wrap(torch.amp.GradScaler, "step", self._scaler_step)
        for hook in (self._before_step, self._after_step):
            private.keep_from_compiler(hook)
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        if any_exists(torch.optim.Optimizer):
            session.optimizer_made()

    def _optimizer_made(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._session.optimizer_made()

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or private.compiler_callback() is not None:
            return None
        caller = sys._getframe(1)
        if _is_running(self._frame, caller):  # One optimizer wraps another.
            return None
        self._frame = caller
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._begin_update(optimizer)
            return None

        def closure_then_check() -> Any:
            self._tracer.optimizer = None
            loss = closure()
            self._begin_update(optimizer)
            return loss

        if kwargs.get("closure"):
            return args, {**kwargs, "closure": closure_then_check}
        return (args[0], closure_then_check, *args[2:]), kwargs

    def _begin_update(self, optimizer: Any) -> None:
        with self._session.shield:
            self._count += 1
            if not self._models.optimizers.get(optimizer):
                self._models.optimizers[optimizer] = True
            gradients = self._gradients(optimizer) if self._is_looking() else []
            # A fused optimizer is handed gradients that are still scaled, and skips an overflow itself.
            factor = getattr(optimizer, "grad_scale", None)
            if self.check(
                optimizer, gradients, (lambda: 1.0 if factor is None else float(factor)) if self._scaler else None
            ):
                for each in gradients:
                    each.weight.grad = None  # An optimizer leaves a weight without a gradient alone.

    def _is_looking(self) -> bool:
        return self._session.guard or self._session.is_active or not self._session.started

    def _gradients(self, optimizer: Any) -> list[Gradient]:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        return [Gradient(self._models.name_of(weight), weight, weight.grad) for weight in weights]

    def check(self, optimizer: Any, gradients: list[Gradient], scale: Callable[[], float] | None) -> bool:
        """All that comes before an update. Returns whether to skip it. With a `scale`, overflows are expected."""
        session = self._session
        session.clock.training_started()
        session.begin_step()
        if session.is_quiet:
            return False
        present = [each for each in gradients if each.gradient is not None and is_readable(each.gradient)]
        if session.is_active:
            self._tap(gradients, present, scale)
        skip = self._guard.before_update([] if scale else [(f"{g.name}.grad", g.gradient) for g in present], optimizer)
        self._sync()
        self._tracer.optimizer = type(optimizer).__name__
        return skip

    def check_without_optimizer(self, pairs: list[tuple[Any, Any]]) -> None:
        """The program will apply these itself, so this is the last chance. Skipping zeroes them."""
        gradients = [Gradient(self._models.name_of(weight), weight, gradient) for weight, gradient in pairs]
        present = [each for each in gradients if each.gradient is not None and is_readable(each.gradient)]
        if self._session.is_active:
            self._tap(gradients, present, None)
        if self._guard.before_update([(f"{each.name}.grad", each.gradient) for each in present]):
            for each in present:
                each.gradient.data.zero_()

    def _tap(self, gradients: list[Gradient], present: list[Gradient], scale: Any) -> None:
        session = self._session
        taps: dict[str, tuple[Value, Write | None]] = {}
        for each in present:
            value = TorchValue(each.gradient)
            self._models.declare(f"{each.name}.grad", "weight_gradient", each.gradient, LayerInfo("", "gradient", ""))
            taps[f"{each.name}.grad"] = value, partial(_write, each.gradient)
        session.before_update(taps, [each.name for each in gradients], scale)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or private.compiler_callback() is not None:
            return
        if sys._getframe(1) is self._frame:
            self._frame = None
            with self._session.shield:
                self.finish(optimizer, lambda: self._gradients(optimizer))

    def finish(self, optimizer: Any, gradients: Callable[[], list[Gradient]]) -> None:
        self._tracer.optimizer = None
        if self._tracer.is_tracing or self._session.guard:
            self._guard.after_update(optimizer, lambda: [(each.name, each.weight) for each in gradients()])
        self._session.after_update(optimizer)
        self._sync()

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        count, self._scaler = self._count, scaler if scaler.is_enabled() else None
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._scaler = None
        if self._count == count:  # It skipped the update, which still ends the step.
            with self._session.shield:
                self._session.health.scaler_overflowed()
                self.check(optimizer, [], None)
                self.finish(getattr(optimizer, "optimizer", optimizer), list)
        return result


def _write(tensor: Any, array: Array) -> Value:
    overwrite(tensor, array)
    return TorchValue(tensor).snapshot()


def _is_running(wanted: FrameType | None, frame: FrameType | None) -> bool:
    while wanted and frame and frame is not wanted:
        frame = frame.f_back
    return wanted is not None and frame is wanted
