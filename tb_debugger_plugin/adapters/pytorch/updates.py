"""This hooks the end of a PyTorch step: the optimizer's update, and the loss scaler that may skip it."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...agent.contract import Gradient, LayerInfo, OptimizerCall, Suspect, Update, Write
from ...agent.values import Value
from ...tensors.dtypes import Array
from ..common.identity import IdentityMap, existing
from ..common.patches import Patches
from . import private
from .compiler import CompiledFunction
from .parts import Parts
from .replay.player import CaughtUp
from .values import TorchValue, is_readable, overwrite

_Read: TypeAlias = Callable[[], list[Gradient]]
_Scale: TypeAlias = Callable[[], float] | None
_IN_BACKWARD = "an optimizer steps inside the backward pass"


class _Stepping(threading.local):
    """This is the update that this thread is making."""

    frame: FrameType | None = None  # It is that of the outermost `step`.
    scaler: Any = None


class Updates:
    """It reports each update, whether a PyTorch optimizer, a Keras optimizer or the program's own code makes it."""

    def __init__(self, parts: Parts, patches: Patches) -> None:
        self._parts, self._agent, self._models = parts, parts.agent, parts.models
        self._stepping = _Stepping()
        self.count = 0  # So many updates have begun, which is the same on every rank.
        self._patches = patches
        self._hooked: set[type] = set()
        self._optimizers: IdentityMap[bool] = IdentityMap()
        self.compiled: tuple[list[Any], _Scale] | None = None  # These may step inside the running compiled function.
        self._checked_ahead: dict[Any, bool] = {}  # This says for each of them whether its update is skipped.
        private.hook(patches, torch.optim.Optimizer, "__init__", self._optimizer_made)
        private.hook(patches, torch.amp.GradScaler, "step", self._scaler_step)
        for hook in (self._before_step, self._after_step):
            private.keep_from_compiler(hook)
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        for optimizer in existing(torch.optim.Optimizer):
            self._note(optimizer)

    def _optimizer_made(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self._agent.error_boundary:
            self._note(optimizer)

    def _note(self, optimizer: Any) -> None:
        self._optimizers[optimizer] = True
        if (kind := type(optimizer)) not in self._hooked and "step" in vars(kind):
            self._hooked.add(kind)
            private.hook_when(self._patches, kind, "step", self._parts.recorder, self._step)
        self._agent.optimizer_made(optimizer)

    def optimizers(self) -> list[Any]:
        return [each for each, _ in self._optimizers.items()]

    def list_optimizers(self) -> None:
        """A stop has the state of one that has yet to update too, since that may have come from a checkpoint."""
        for optimizer, _ in self._optimizers.items():
            if any(map(self._models.weight_names.get, _weights_of(optimizer))):
                self._list(optimizer)

    def _list(self, optimizer: Any) -> None:
        self._models.optimizers[optimizer] = True
        self._gradients(optimizer)  # This names the weights that belong to no module.

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The profiler's ops around the hooks are slow under the recorder. A closure does have to be recorded."""
        if kwargs.get("closure") or args[1:]:
            return original(*args, **kwargs)
        with self._parts.recorder:
            return original(*args, **kwargs)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if private.is_dynamo_compiling() or private.compiler_callback() is not None or private.blind:
            return None
        if self._parts.finder.replay:
            raise CaughtUp
        caller, stepping = sys._getframe(1), self._stepping
        if stepping.frame and _is_running(stepping.frame, caller):  # One optimizer wraps another.
            return None
        stepping.frame = caller
        closure = (kwargs and kwargs.get("closure")) or (args[1:] and args[1])
        if not callable(closure):
            self._begin_update(optimizer)
            return None

        def closure_then_check() -> Any:
            self.leave()
            loss = closure()
            self._begin_update(optimizer)
            return loss

        if kwargs.get("closure"):
            return args, {**kwargs, "closure": closure_then_check}
        return (args[0], closure_then_check, *args[2:]), kwargs

    def _begin_update(self, optimizer: Any) -> None:
        carried = excused = None
        with self._agent.error_boundary:
            if scaler := self._stepping.scaler:
                # A fused optimizer is handed gradients that are still scaled, and skips an overflow itself.
                carried = partial(_as_number, getattr(optimizer, "grad_scale", None))
                excused = scaler.get_scale if hasattr(optimizer, "found_inf") else None
            if self._parts.is_dormant and self._agent.demand.is_quiet:
                self._check_optimizer(optimizer, carried, excused)
                self._parts.recorder.is_updating = True
                return
            with self._parts.recorder:
                self._check_optimizer(optimizer, carried, excused)
                self._enter(optimizer)

    def _check_optimizer(self, optimizer: Any, carried: _Scale, excused: _Scale, shows: bool = True) -> bool:
        """`carried` reads the scale that the gradients still carry. `excused` reads that of a scaler judging them."""
        self.count += 1
        self._agent.update_began(optimizer)
        if id(optimizer) not in self._models.optimizers.entries:
            self._list(optimizer)
        if self._agent.demand.is_quiet:
            return False
        read = partial(self._gradients, optimizer)
        if self._agent.demand.samples_health:
            self._parts.habits.update_began(optimizer)
        if shows:
            self._show(read, carried)
        groups = optimizer.param_groups
        gradients = [each for group in groups for weight in group["params"] if (each := weight.grad) is not None]
        rate = groups[0].get("lr") if groups else None
        factor: Any = 1.0
        if carried:  # Inside compiled code, only a read from the device would tell the scale.
            scale = getattr(optimizer, "grad_scale", None)
            factor = None if self.compiled else 1.0 if scale is None else scale
        if skips := self._check(gradients, read, excused, self._trailing(optimizer), rate, factor):
            for weight in _weights_of(optimizer):
                weight.grad = None  # An optimizer leaves a weight without a gradient alone.
        return skips

    def _trailing(self, optimizer: Any) -> list[Any]:
        """Under a scaler their gradients may still overflow, and under FSDP one rank cannot replay by itself."""
        parts = self._parts
        if len(self._optimizers.entries) < 2 or not parts.recording.backward_passes:
            return []
        if parts.checks.readings.is_loss_scaled or self._models.is_sharded or self._models.threads.are_several:
            return []
        return [each for other, _ in self._optimizers.items() if other is not optimizer for each in _weights_of(other)]

    def _gradients(self, optimizer: Any) -> list[Gradient]:
        return [Gradient(self._models.name_of(weight), weight, weight.grad) for weight in _weights_of(optimizer)]

    def _show(self, read: _Read, scale: _Scale) -> None:
        """Shows the gradients to breakpoints and views."""
        demand = self._agent.demand
        self._models.has_gradients = True
        if demand.inspects:
            gradients = read()
            taps: dict[str, tuple[Value, Write | None]] = {}
            for _, name, gradient in _suspects(gradients):
                self._models.declare(name, "weight_gradient", gradient, LayerInfo("", "gradient", ""))
                # A stop at a fault reads a gradient where it lives, so there is no need to keep a copy for one.
                if demand.may_pause or demand.wants(name, can_replay=True):
                    taps[name] = TorchValue(gradient), partial(self._write, gradient)
            if demand.samples_health:
                values = {name: TorchValue(gradient) for _, name, gradient in _suspects(gradients)}
                self._agent.health.updating([each.name for each in gradients], values, scale)
            self._agent.gradients_ready(taps)

    def _write(self, tensor: Any, array: Array) -> Value:
        overwrite(tensor, array)
        self._parts.edited()
        return TorchValue(tensor).snapshot()

    def _check(
        self,
        gradients: list[Any],
        read: _Read,
        scale: _Scale,
        trailing: Sequence[Any] = (),
        rate: Any = None,
        carried: Any = 1.0,
    ) -> bool:
        """Says whether to skip the update."""
        parts = self._parts
        if self._agent.demand is not parts.applied or self._models.has_new_weights:
            parts.sync()
        if not (parts.recorder.is_armed and self._agent.demand.until_nan):
            if parts.recorder.is_armed:
                parts.checks.pass_over()
            return self._agent.faults.check(parts.adapter, Update())
        if private.in_backward():
            parts.recording.obstacle = _IN_BACKWARD
        has_backward = parts.recording.backward_passes
        skips = parts.checks.check(gradients, lambda: _suspects(read()), scale, self.count, trailing, rate, carried)
        if parts.gaps.has_functional:
            parts.gaps.look(are_gradients_accounted_for=not has_backward or parts.checks.met_unseen_ops)
        return skips

    def _enter(self, optimizer: Any) -> None:
        """The optimizer's own ops come next."""
        parts = self._parts
        parts.recorder.is_updating = True
        self._judge(optimizer)
        if parts.tracer.is_on or parts.weights.risk == "risky":
            parts.tracer.optimizer = type(optimizer).__name__
            parts.sync()

    def _judge(self, optimizer: Any) -> None:
        if self._parts.is_checking:
            self._parts.weights.update_begins(optimizer, self._parts.checks.norm)

    def leave(self) -> None:
        parts = self._parts
        parts.recorder.is_updating, parts.tracer.optimizer = False, None
        parts.sync()

    def check_without_optimizer(self, pairs: list[tuple[Any, Any]]) -> None:
        """The program will apply these itself, so this is the last chance. Skipping zeroes them."""
        self.count += 1
        gradients = [Gradient(self._models.name_of(weight), weight, gradient) for weight, gradient in pairs]
        self._show(lambda: gradients, None)
        present = [each.gradient for each in gradients if each.gradient is not None]
        if self._check(present, lambda: gradients, None):
            for gradient in present:
                gradient.data.zero_()

    def apply_for_keras(self, call: OptimizerCall) -> Any:
        agent, skips = self._agent, False
        if self._parts.finder.replay:
            raise CaughtUp
        if private.blind:
            return call.apply([each.gradient for each in call.gradients])
        with self._parts.recorder:
            with agent.error_boundary:
                self.count += 1
                agent.update_began(call.optimizer)
                if not agent.demand.is_quiet:
                    self._show(lambda: call.gradients, call.scale)
                    present = [each.gradient for each in call.gradients if each.gradient is not None]
                    carried = None if call.scale or call.is_accumulating else 1.0  # Then the norm is not known.
                    skips = self._check(present, lambda: call.gradients, call.scale, (), call.learning_rate, carried)
                self._enter(call.optimizer)
            result = None if skips else call.apply([each.gradient for each in call.gradients])
            with agent.error_boundary:
                self._finish(
                    call.optimizer, lambda: call.gradients, bool(call.is_accumulating and call.is_accumulating())
                )
        return result

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if private.is_dynamo_compiling() or private.compiler_callback() is not None:
            return
        if sys._getframe(1) is self._stepping.frame:
            self._stepping.frame = None
            with self._agent.error_boundary:
                self._finish(optimizer, partial(self._gradients, optimizer))

    def _finish(self, optimizer: Any, read: _Read | None, is_accumulating: bool = False) -> None:
        """Without `read`, no weight has been changed."""
        agent, parts = self._agent, self._parts
        recorder, tracer = parts.recorder, parts.tracer
        if parts.is_dormant and agent.demand.is_quiet and not is_accumulating:
            recorder.is_updating = False
            agent.update_ended(optimizer)
            return
        with recorder:
            recorder.is_updating, tracer.optimizer = False, None
            if read and parts.is_checking and (suspects := parts.weights.updated(read)):
                agent.faults.check(parts.adapter, Update(weights=suspects))
            if not is_accumulating:
                self._models.buffers.is_of_this_step = False
                agent.update_ended(optimizer)
            elif recorder.is_armed:  # This pass has been checked, so a replay or a skip goes back only to here.
                self._models.buffers.checkpoint()
            if tracer.is_on or parts.finder.traces_ops or parts.finder.late_start:
                parts.applied = None
            parts.follow_demand()

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if private.is_being_compiled() or private.blind or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        count, self._stepping.scaler = self.count, scaler
        with self._parts.recorder:
            try:
                result = original(scaler, optimizer, *args, **kwargs)
            finally:
                self._stepping.scaler = None
            if self.count == count:  # It skipped the update, which still ends the step.
                with self._agent.error_boundary:
                    self._agent.health.update_skipped()
                    inner = getattr(optimizer, "optimizer", optimizer)
                    self._check_optimizer(inner, None, scaler.get_scale, shows=False)
                    self._finish(inner, None)
        return result

    @contextmanager
    def around_compiled(self, compiled: CompiledFunction, args: Any) -> Iterator[None]:
        """No hook runs when an optimizer steps inside compiled code.

        So its gradients are checked as soon as they are there, and the weights' versions tell whether it has stepped.
        """
        optimizers: list[Any] = []
        versions: list[int] = []
        with self._agent.error_boundary:
            optimizers = [optimizer for optimizer, _ in self._optimizers.items()]
            if self._models.threads.are_several:  # The others' gradients must not be touched.
                optimizers = compiled.reaches(torch.optim.Optimizer, args)
            versions, self._checked_ahead = list(map(_version_of, optimizers)), {}
            if compiled.has_updated or compiled.reaches(torch.optim.Optimizer, args):
                scalers = [each for each in compiled.reaches(torch.amp.GradScaler, args) if each.is_enabled()]
                self.compiled = optimizers, scalers[0].get_scale if scalers else None
                if self._models.has_gradients:
                    self.backward_ended()
        try:
            yield
        finally:
            self.compiled = None
        with self._agent.error_boundary:
            for optimizer, version in zip(optimizers, versions, strict=True):
                has_stepped = self._models.has_gradients and _version_of(optimizer) != version
                if has_stepped or self._checked_ahead.get(optimizer):
                    compiled.has_updated = True
                    if optimizer not in self._checked_ahead:
                        self._check_optimizer(optimizer, None, None)
                    self._judge(optimizer)
                    self._finish(optimizer, partial(self._gradients, optimizer))
            self._checked_ahead = {}

    def backward_ended(self) -> None:
        optimizers, scale = self.compiled or ((), None)
        for optimizer in optimizers:
            if any(weight.grad is not None for weight in _weights_of(optimizer)):
                self._checked_ahead[optimizer] = self._check_optimizer(optimizer, scale, scale)


def _as_number(scale: Any) -> float:
    return 1.0 if scale is None else float(scale)


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _version_of(optimizer: Any) -> int:
    return sum(map(private.version, _weights_of(optimizer)))


def _suspects(gradients: list[Gradient]) -> list[Suspect]:
    present = (each for each in gradients if each.gradient is not None and is_readable(each.gradient))
    return [Suspect("gradient", f"{each.name}.grad", each.gradient) for each in present]


def _is_running(wanted: FrameType | None, frame: FrameType | None) -> bool:
    while wanted and frame and frame is not wanted:
        frame = frame.f_back
    return wanted is not None and frame is wanted
