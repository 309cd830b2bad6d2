"""This hooks the end of a PyTorch step: the optimizer's update, and the loss scaler that may skip it."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...agent.contract import Adapter, Agent, Suspect, Update, Write
from ...agent.values import Value
from ...tensors.dtypes import Array
from ..identity import existing
from ..layers import Gradient, LayerInfo, OptimizerCall
from ..patches import Patches
from . import private
from .models import Models
from .origins.finder import OriginFinder
from .origins.tracer import Tracer
from .values import TorchValue, is_readable, overwrite


class Updates:
    """It reports each update, whether a PyTorch optimizer, a Keras optimizer or the program's own code makes it."""

    def __init__(
        self, agent: Agent, adapter: Adapter, patches: Patches, models: Models, finder: OriginFinder, tracer: Tracer
    ) -> None:
        self._agent, self._adapter, self._models, self._finder, self._tracer = agent, adapter, models, finder, tracer
        self._frame: FrameType | None = None  # Of the outermost `step` that is running.
        self._scaler: Any = None
        self._count = 0
        patches.wrap(torch.optim.Optimizer, "__init__", self._optimizer_made)
        patches.wrap(torch.amp.GradScaler, "step", self._scaler_step)
        for hook in (self._before_step, self._after_step):
            private.keep_from_compiler(hook)
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        for optimizer in existing(torch.optim.Optimizer):
            agent.optimizer_made(optimizer)

    def _optimizer_made(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._agent.optimizer_made(optimizer)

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
        with self._agent.error_boundary:
            self._count += 1
            # A fused optimizer is handed gradients that are still scaled, and skips an overflow itself.
            factor = getattr(optimizer, "grad_scale", None)
            scale = (lambda: 1.0 if factor is None else float(factor)) if self._scaler else None
            if self._check(optimizer, partial(self._gradients, optimizer), scale):
                for each in self._gradients(optimizer):
                    each.weight.grad = None  # An optimizer leaves a weight without a gradient alone.

    def _gradients(self, optimizer: Any) -> list[Gradient]:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        return [Gradient(self._models.name_of(weight), weight, weight.grad) for weight in weights]

    def _check(self, optimizer: Any, read: Callable[[], list[Gradient]], scale: Callable[[], float] | None) -> bool:
        """Does all that comes before an update, and says whether to skip it."""
        agent = self._agent
        agent.update_began(optimizer)
        if isinstance(optimizer, torch.optim.Optimizer) and not self._models.optimizers.get(optimizer):
            self._models.optimizers[optimizer] = True
            self._gradients(optimizer)  # This names the weights that belong to no module.
        if agent.demand.is_quiet:
            return False
        self._models.has_gradients = True
        suspects = self._report(read(), scale)
        was_armed = agent.demand.until_nan
        skip = agent.check(self._adapter, Update(suspects, is_loss_scaled=scale is not None))
        if was_armed:
            self._finder.update_begins(optimizer, were_gradients_checked=bool(suspects) and scale is None)
        self._adapter.apply(agent.demand)
        self._tracer.optimizer = type(optimizer).__name__
        return skip

    def check_without_optimizer(self, pairs: list[tuple[Any, Any]]) -> None:
        """The program will apply these itself, so this is the last chance. Skipping zeroes them."""
        gradients = [Gradient(self._models.name_of(weight), weight, gradient) for weight, gradient in pairs]
        suspects = self._report(gradients, None)
        if self._agent.check(self._adapter, Update(suspects)):
            for suspect in suspects:
                suspect.tensor.data.zero_()

    def apply_for_keras(self, call: OptimizerCall) -> Any:
        skip = False
        with self._agent.error_boundary:
            skip = self._check(call.optimizer, lambda: call.gradients, call.scale)
        result = None if skip else call.apply([each.gradient for each in call.gradients])
        with self._agent.error_boundary:
            self._finish(call.optimizer, lambda: call.gradients, bool(call.is_accumulating and call.is_accumulating()))
        return result

    def _report(self, gradients: list[Gradient], scale: Callable[[], float] | None) -> list[Suspect]:
        """Shows the gradients to breakpoints and views, and gives those that there are to check."""
        present = [each for each in gradients if each.gradient is not None and is_readable(each.gradient)]
        suspects = [Suspect("gradient", f"{each.name}.grad", each.gradient) for each in present]
        demand = self._agent.demand
        if demand.may_pause or demand.live or demand.samples_health or demand.lists:
            taps: dict[str, tuple[Value, Write | None]] = {}
            for _, name, gradient in suspects:
                self._models.declare(name, "weight_gradient", gradient, LayerInfo("", "gradient", ""))
                taps[name] = TorchValue(gradient), partial(_write, gradient)
            self._agent.gradients_ready(taps, [each.name for each in gradients], scale)
        return suspects

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or private.compiler_callback() is not None:
            return
        if sys._getframe(1) is self._frame:
            self._frame = None
            with self._agent.error_boundary:
                self._finish(optimizer, partial(self._gradients, optimizer))

    def _finish(self, optimizer: Any, read: Callable[[], list[Gradient]], is_accumulating: bool = False) -> None:
        agent = self._agent
        self._tracer.optimizer = None
        if self._tracer.is_tracing or agent.demand.until_nan:
            weights = [Suspect("weight", each.name, each.weight) for each in read()]
            if suspects := self._finder.updated_weights(optimizer, weights):
                agent.check(self._adapter, Update(weights=suspects))
        if not is_accumulating:
            agent.update_ended(optimizer)
        self._adapter.apply(agent.demand)

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        count, self._scaler = self._count, scaler if scaler.is_enabled() else None
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._scaler = None
        if self._count == count:  # It skipped the update, which still ends the step.
            with self._agent.error_boundary:
                self._agent.health.scaler_overflowed()
                inner = getattr(optimizer, "optimizer", optimizer)
                self._check(inner, list, None)
                self._finish(inner, list)
        return result


def _write(tensor: Any, array: Array) -> Value:
    overwrite(tensor, array)
    return TorchValue(tensor).snapshot()


def _is_running(wanted: FrameType | None, frame: FrameType | None) -> bool:
    while wanted and frame and frame is not wanted:
        frame = frame.f_back
    return wanted is not None and frame is wanted
