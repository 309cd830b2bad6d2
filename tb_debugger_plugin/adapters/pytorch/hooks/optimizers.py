"""The hooks on the end of a step: the optimizer's update, and the loss scaler that may skip it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ....agent.contract import Agent, Gradient, OptimizerCall
from ...common.identity import IdentityMap, existing
from ...common.patches import Patches
from .. import private
from ..checks.update import Gradients, PendingUpdate, Scale, UpdateCheck
from ..compiler import CompiledFunction
from ..health import HealthRules
from ..mode import Mode
from ..models import Models
from ..recording.recorder import Recorder
from ..replay.replay import CaughtUp
from ..switches import Switches
from ..taps import Taps
from .by_hand import HandUpdates
from .gaps import Gaps
from .skips import Skips


class _Stepping(threading.local):
    """The update that this thread is making."""

    frame: FrameType | None = None  # That of the outermost `step`.
    scaler: Any = None


class EngineUpdate(NamedTuple):
    """An update that an engine makes, in which it may step any optimizer any number of times."""

    optimizer: Any  # The engine's own.
    norms: list[tuple[Any, Any]]  # Each weight with the norm of the gradient that this rank has computed for it.
    weights: Gradients
    scale: Scale
    why_no_skip: str


@dataclass(eq=False)
class OptimizerHooks:
    """The hooks that report each update: a PyTorch optimizer's, a Keras optimizer's, or the program's own."""

    _agent: Agent
    _mode: Mode
    _switches: Switches
    _models: Models
    _recorder: Recorder
    _check: UpdateCheck
    _taps: Taps
    _health: HealthRules
    _gaps: Gaps
    by_hand: HandUpdates

    def install(self, patches: Patches) -> None:
        self.count = 0  # So many updates have begun, which is the same on every rank.
        self.in_compiled: tuple[list[Any], Scale] | None = None  # These may step inside the running compiled function.
        # The rest of that function runs eagerly, so that its bad gradients are checked at the update.
        self.runs_eagerly = False
        self._held_callback: Any = None  # Meanwhile the compiler is on only for the optimizer's own step.
        self._checked_ahead: dict[Any, bool] = {}  # Whether the update of each of them is skipped.
        self._updating_functions: IdentityMap[bool] = IdentityMap()  # An optimizer has stepped inside these.
        self._optimizers: IdentityMap[bool] = IdentityMap()
        self._hooked: set[type] = set()
        self._stepping = _Stepping()
        self._patches = patches
        self._skips = Skips(patches)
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
            private.hook(self._patches, kind, "step", self._step, self._mode)
        self._agent.optimizer_made(optimizer)

    def all(self) -> list[Any]:
        return [each for each, _ in self._optimizers.items()]

    def list_all(self) -> None:
        """Give a stop the state of optimizers that have yet to update too, which may have come from a checkpoint."""
        for optimizer in self.all():
            if any(map(self._models.weight_names.get, _weights_of(optimizer))):
                self._models.add_optimizer(optimizer)

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keep the profiler's ops from the recorder, under which they are slow. A closure does have to be recorded."""
        with nullcontext() if kwargs.get("closure") or args[1:] else self._recorder.paused:
            return original(*args, **kwargs)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if private.is_dynamo_compiling() or private.compiler_callback() is not None or private.suspensions:
            return None
        if self._mode.replay:
            raise CaughtUp
        if self._stepping.frame and self._is_wrapped():
            return None
        self._stepping.frame = sys._getframe(1)
        closure = (kwargs and kwargs.get("closure")) or (args[1:] and args[1])
        if not callable(closure):
            self._begin_update(optimizer)
            if self._held_callback and not (self._skips.uncalled or self._mode.wants_tracer(runs_compiled=True)):
                private.set_compiler_callback(self._held_callback)  # So the update rounds as it would have.
            return None

        version = None
        with self._agent.error_boundary:
            if not self._agent.demand.is_quiet:
                self._skips.guard(optimizer)
                self._skips.end(optimizer)
                with self._recorder.paused:
                    version = _version_of(optimizer)

        def closure_then_check() -> Any:
            self.leave_update()
            loss = closure()
            self._begin_update(optimizer)
            # An optimizer that has moved the weights to probe them, as L-BFGS does, must go on and settle them.
            if self._skips.uncalled and self._skips.has(optimizer) and _version_of(optimizer) == version:
                self._skips.abandon(loss)
            return loss

        if kwargs.get("closure"):
            return args, {**kwargs, "closure": closure_then_check}
        return (args[0], closure_then_check, *args[2:]), kwargs

    def _is_wrapped(self) -> bool:
        """Return whether the caller runs inside the update of an engine, or of an optimizer that wraps another."""
        wanted, frame = self._stepping.frame, sys._getframe().f_back
        while wanted and frame and frame is not wanted:
            frame = frame.f_back
        return wanted is not None and frame is wanted

    def _begin_update(self, optimizer: Any) -> None:
        carried = excused = None
        with self._agent.error_boundary:
            if scaler := self._stepping.scaler:
                # A fused optimizer is handed gradients that are still scaled, and skips an overflow itself.
                carried = partial(float, 1.0 if (scale := getattr(optimizer, "grad_scale", None)) is None else scale)
                excused = scaler.get_scale if hasattr(optimizer, "found_inf") else None
            if self._mode.is_idle and self._agent.demand.is_quiet:
                self._check_optimizer(optimizer, carried, excused)
                self._mode.update_began(is_risky=False)
                return
            with self._recorder.paused:
                self._enter_update(optimizer, self._check_optimizer(optimizer, carried, excused))

    def _check_optimizer(self, optimizer: Any, carried: Scale, excused: Scale, shows: bool = True) -> bool:
        """Report and check an optimizer's update, and return whether it is skipped.

        `carried` reads the scale that the gradients still carry. `excused` reads that of a scaler which judges them.
        """
        agent = self._agent
        self.count += 1
        if self._skips.uncalled:
            self._skips.end(optimizer)
        if self.by_hand.is_pending:
            self.by_hand.optimizer_stepped(optimizer)
        agent.update_began(optimizer)
        if id(optimizer) not in self._models.optimizers.entries:
            self._models.add_optimizer(optimizer)
        if agent.demand.is_quiet:
            return False
        named = partial(self._gradients, optimizer)
        if agent.demand.samples_health:
            self._health.update_began(optimizer, self.all())
        if (
            self.in_compiled
            and not excused
            and agent.demand.inspects
            and self._mode.is_checking
            and self._check.puts_off(named())
        ):
            return False  # Health is to judge the gradients that the update gets.
        if shows and (agent.demand.inspects or not self._mode.has_gradients):
            self._taps.report_gradients(named, carried)
        groups = optimizer.param_groups
        gradients = [each for group in groups for weight in group["params"] if (each := weight.grad) is not None]
        factor: Any = 1.0
        if carried:  # Inside compiled code, only a read from the device would tell the scale.
            scale = getattr(optimizer, "grad_scale", None)
            factor = None if self.in_compiled else 1.0 if scale is None else scale
        trailing = self._trailing(optimizer) if len(self._optimizers.entries) > 1 else ()
        rate = groups[0].get("lr") if groups else None
        pending = PendingUpdate(
            self.count, gradients, named, excused, rate, factor, trailing, None, "", bool(self.in_compiled)
        )
        if skips := self._is_skipped(pending):
            self._skips.skip([optimizer], gradients)
        return skips

    def _trailing(self, optimizer: Any) -> list[Any]:
        """Return the weights of the other optimizers, which may go on to apply gradients of the same backward pass.

        Under a scaler their gradients may still overflow, and under FSDP one rank cannot replay by itself.
        """
        is_unsafe = self._check.reads.is_loss_scaled or self._models.is_sharded or self._models.threads.are_several
        if is_unsafe or not self._recorder.recording.backward_passes:
            return []
        return [each for other in self.all() if other is not optimizer for each in _weights_of(other)]

    def _gradients(self, optimizer: Any) -> list[Gradient]:
        return [Gradient(self._models.name_of(weight), weight, weight.grad) for weight in _weights_of(optimizer)]

    def _is_skipped(self, pending: PendingUpdate) -> bool:
        if self._agent.demand is not self._mode.demand or self._models.has_new_weights:
            self._switches.set()
        if not (self._mode.is_recording and self._agent.demand.until_nan):
            return self._check.pass_over()
        has_backward = self._recorder.recording.backward_passes
        skips = self._check.check(pending)
        if self._gaps.has_functional:
            self._gaps.look(are_gradients_used=not has_backward or self._check.met_unseen_ops)
        return skips

    def _enter_update(self, optimizer: Any, is_skipped: bool) -> None:
        """Prepare for the optimizer's own ops."""
        mode = self._mode
        is_judged = mode.is_checking and not is_skipped
        mode.update_began(is_judged and self._check.weights.judge_update(optimizer, self._check.norm))
        if mode.demand is None:
            self._switches.set()

    def leave_update(self) -> None:
        """Go back to the step, because the update has raised or is running its closure."""
        self._mode.update_ended()
        self._switches.set()

    def check_without_optimizer(self, pairs: list[tuple[Any, Any]], why_no_skip: str = "") -> None:
        """Check the gradients of weights that the program updates itself. Skipping zeroes them."""
        self.count += 1
        gradients = [Gradient(self._models.name_of(weight), weight, gradient) for weight, gradient in pairs]
        self._taps.report_gradients(lambda: gradients, None)
        present = [each.gradient for each in gradients if each.gradient is not None]
        if self._is_skipped(PendingUpdate(self.count, present, lambda: gradients, why_no_skip=why_no_skip)):
            self._skips.skip((), present)

    def by_engine(self, update: EngineUpdate, run: Callable[[], Any]) -> tuple[Any, bool]:
        """Check an engine's update and `run` it. Return its result, and whether it was checked and found finite."""
        agent, optimizer, skips, is_finite = self._agent, update.optimizer, False, False
        with self._recorder.paused:
            with agent.error_boundary:
                self.count += 1
                agent.update_began(optimizer)
                if not agent.demand.is_quiet:
                    self._mode.gradients_computed()
                    named = [Gradient(self._models.name_of(weight), weight, norm) for weight, norm in update.norms]
                    norms, rate = [each.gradient for each in named], optimizer.param_groups[0].get("lr")
                    pending = PendingUpdate(self.count, norms, lambda: named, update.scale, rate, taken=update.norms)
                    skips = self._is_skipped(pending._replace(why_no_skip=update.why_no_skip))
                    is_finite = self._mode.is_checking and self._check.was_clean
                self._enter_update(optimizer, skips)
                self._skips.skip(self.all() if skips else (), ())
            self._stepping.frame = sys._getframe()
            try:
                result = run()
            finally:
                self._stepping.frame = None
                self._skips.uncalled.clear()
            with agent.error_boundary:
                self._finish(optimizer, update.weights)
        return result, is_finite

    def apply_for_keras(self, call: OptimizerCall) -> Any:
        agent, skips = self._agent, False
        if self._mode.replay:
            raise CaughtUp
        if private.suspensions:
            return call.apply([each.gradient for each in call.gradients])
        with self._recorder.paused:
            with agent.error_boundary:
                self.count += 1
                if self.by_hand.is_pending:
                    self.by_hand.optimizer_stepped(call.optimizer)
                agent.update_began(call.optimizer)
                if not agent.demand.is_quiet:
                    self._taps.report_gradients(lambda: call.gradients, call.scale)
                    present = [each.gradient for each in call.gradients if each.gradient is not None]
                    carried = None if call.scale or call.is_accumulating else 1.0  # Then the norm is not known.
                    scale, rate = call.scale, call.learning_rate
                    skips = self._is_skipped(
                        PendingUpdate(self.count, present, lambda: call.gradients, scale, rate, carried)
                    )
                self._enter_update(call.optimizer, skips)
            result = None if skips else call.apply([each.gradient for each in call.gradients])
            with agent.error_boundary:
                is_accumulating = bool(call.is_accumulating and call.is_accumulating())
                self._finish(call.optimizer, lambda: call.gradients, is_accumulating)
        return result

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if private.is_dynamo_compiling():
            return
        if self._held_callback:
            private.set_compiler_callback(None)
        if private.compiler_callback() is not None:
            return
        if sys._getframe(1) is self._stepping.frame:
            self._stepping.frame = None
            with self._agent.error_boundary:
                self._finish(optimizer, partial(self._gradients, optimizer))

    def _finish(self, optimizer: Any, named: Gradients | None, is_accumulating: bool = False) -> None:
        """End an update. Without `named` gradients, it has changed no weight."""
        mode = self._mode
        mode.update_ended()
        self.by_hand.version = None
        if self._skips.uncalled:
            self._skips.end(optimizer)
        if mode.is_idle and self._agent.demand.is_quiet and not is_accumulating:
            self._agent.update_ended(optimizer)
            return
        with self._recorder.paused:
            if named and mode.is_checking:
                self._check.check_weights(named)
            if not is_accumulating:
                self._models.buffers.update_ended()
                self._agent.update_ended(optimizer)
            elif mode.is_recording:  # This pass has been checked, so a replay or a skip goes back only to here.
                self._models.buffers.snapshot()
            if self._agent.demand is not mode.demand:
                self._switches.set()

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if private.is_being_compiled() or private.suspensions or not scaler.is_enabled() or self._is_wrapped():
            return original(scaler, optimizer, *args, **kwargs)
        count = self.count
        self._stepping.scaler = scaler
        with self._recorder.paused:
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
        """Report the updates that compiled code makes in the block, where no hook of an optimizer runs.

        Their gradients are checked as soon as they are there, and the weights' versions tell whether one has stepped.
        If they are bad, the block must run eagerly from there on, since it may yet clean them.
        """
        versions: dict[Any, int] = {}
        with self._agent.error_boundary:
            reached = compiled.reaches(torch.optim.Optimizer, args)
            optimizers = reached if self._models.threads.are_several else self.all()  # Leave other threads' alone.
            versions = {each: _version_of(each) for each in optimizers}
            self._checked_ahead = {}
            if reached or self._updating_functions.get(compiled):
                scalers = [each for each in compiled.reaches(torch.amp.GradScaler, args) if each.is_enabled()]
                self.in_compiled = optimizers, scalers[0].get_scale if scalers else None
                if self._mode.has_gradients:
                    self.check_ahead()
        try:
            yield
        finally:
            ran_eagerly, self.runs_eagerly = self.runs_eagerly, False
            self.in_compiled = self._held_callback = None
        with self._agent.error_boundary:
            for optimizer, version in () if ran_eagerly else versions.items():
                has_stepped = self._mode.has_gradients and _version_of(optimizer) != version
                if has_stepped or self._checked_ahead.get(optimizer):
                    self._updating_functions[compiled] = True
                    if optimizer not in self._checked_ahead:
                        self._check_optimizer(optimizer, None, None)
                    if self._mode.is_checking:
                        self._check.weights.judge_update(optimizer, self._check.norm)
                    self._finish(optimizer, partial(self._gradients, optimizer))
            self._checked_ahead = {}

    def unless_eager(self, callback: Any) -> Any:
        """Return the compiler's callback that the running function is to go on with."""
        if not self.runs_eagerly:
            return callback
        self._held_callback = callback
        return None

    def check_ahead(self) -> None:
        """Check the gradients of the optimizers that the running compiled function may go on to step."""
        optimizers, scale = self.in_compiled or ((), None)
        for optimizer in optimizers:
            if any(weight.grad is not None for weight in _weights_of(optimizer)):
                self._checked_ahead[optimizer] = self._check_optimizer(optimizer, scale, scale)
                if self._mode.is_checking and self._check.was_put_off:
                    self.in_compiled, self.runs_eagerly = None, True
                    return


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _version_of(optimizer: Any) -> int:
    return sum(map(private.version, _weights_of(optimizer)))
