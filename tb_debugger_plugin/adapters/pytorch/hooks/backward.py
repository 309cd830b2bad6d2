"""The hooks on backward passes, and on what programs do to gradients between those and the update."""

import math
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ....agent.contract import Agent, Nesting
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..checks.taken import TakenGradients
from ..checks.update import UpdateCheck
from ..dataflow import accumulators_of
from ..health import HealthRules
from ..mode import Mode
from ..models import Models
from ..origins.tracer import Tracer
from ..recording.calls import MadeTensor
from ..recording.recorder import Recorder
from ..switches import Switches
from ..taps import Taps
from ..values import TorchValue, is_readable
from .gaps import Gaps
from .optimizers import OptimizerHooks


@dataclass(eq=False)
class BackwardHooks:
    """The hooks that report each backward pass with its losses, and have it recorded."""

    _agent: Agent
    _nesting: Nesting
    _mode: Mode
    _switches: Switches
    _models: Models
    _recorder: Recorder
    _tracer: Tracer
    _check: UpdateCheck
    _taps: Taps
    _optimizers: OptimizerHooks
    _health: HealthRules
    _gaps: Gaps
    _taken: TakenGradients
    scaler: Callable[[], Any] = lambda: None  # The latest loss scaler to have scaled a loss, while that lives.
    _is_in_engine: bool = False
    _unscaled: IdentityMap[Any] = field(default_factory=IdentityMap)

    def install(self, patches: Patches) -> None:
        private.hook(patches, torch.autograd, "backward", self._backward)
        private.hook(patches, torch.autograd, "grad", self._grad)
        private.hook(patches, torch.amp.GradScaler, "scale", self._grad_scaler_scale)
        self._hook_autograd_engine(patches)
        # These touch every weight, and would be slow if the recorder saw each of their ops.
        hook = partial(private.hook, patches, mode=self._mode)
        hook(torch.Tensor, "backward", self._recorder.run_paused)
        hook(torch.amp.GradScaler, "unscale_", self._recorder.run_paused)
        hook(torch.amp.GradScaler, "update", self._recorder.run_paused)
        hook(torch.optim.Optimizer, "zero_grad", self._zero_grad)
        hook(torch.nn.Module, "zero_grad", self._zero_grad)
        hook(torch.nn.utils, "clip_grad_norm_", self._clip)
        hook(torch.nn.utils, "clip_grad_value_", self._clip)
        hook(torch.nn.utils, "clip_grads_with_norm_", self._clip_with_norm)

    def _hook_autograd_engine(self, patches: Patches) -> None:
        """See the backward passes of code that calls autograd's engine itself, as Megatron's pipeline does."""
        original, hooks = private.AutogradEngine.run_backward, self

        class Engine(private.AutogradEngine):  # type: ignore[misc]
            def run_backward(self, *args: Any, **kwargs: Any) -> Any:
                if sys._getframe(1).f_globals is private.ENGINE_CALLER or not patches.active:
                    return original(self, *args, **kwargs)
                given = dict(zip(private.ENGINE_ARGUMENTS, args, strict=False)) | kwargs
                if not given.get("accumulate_grad"):
                    return original(self, *args, **kwargs)
                others = given["grad_tensors"], given["keep_graph"], given["create_graph"]
                return hooks._backward(lambda *_: original(self, *args, **kwargs), given["tensors"], *others)

        private.keep_from_compiler(Engine.run_backward)
        patches.set(torch.autograd.Variable, private.ENGINE, Engine())

    def by_engine(self, backward: Callable[[Any], Any], loss: Any) -> Any:
        """Take an engine's `backward` for the pass. It scales the loss and moves gradients, which no replay repeats."""
        if private.is_being_compiled():
            return backward(loss)
        results = []  # The recorded call gives nothing, as PyTorch's own does.

        def run(loss: Any) -> None:
            self._is_in_engine = True
            try:
                results.append(backward(loss))
            finally:
                self._is_in_engine = False

        self._backward(run, loss)
        return results[0]

    def _zero_grad(self, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused:
            if not (self._recorder.recording.backward_passes and self._recorder.is_at_top):
                return original(owner, *args, **kwargs)
            groups = [{"params": owner.parameters()}] if isinstance(owner, torch.nn.Module) else owner.param_groups
            with self._agent.error_boundary:
                self._check.before_zero_grad([weight for group in groups for weight in group["params"]])
            return self._on_gradients("zero_grad", partial(original, owner, *args, **kwargs))

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused:
            weights = parameters if isinstance(parameters, torch.Tensor) else list(parameters) or parameters
            norm = self._on_gradients(original.__name__, partial(original, weights, *args, **kwargs))
        self._note_clipping(norm, args[0] if args else kwargs.get("max_norm"))
        return norm

    def _clip_with_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note the norm that Accelerate, and so Hugging Face's Trainer, measures first and then clips with."""
        given = dict(zip(("parameters", "max_norm", "total_norm"), args, strict=False)) | kwargs
        self._note_clipping(given.get("total_norm"), given.get("max_norm"))
        return original(*args, **kwargs)

    def _note_clipping(self, norm: Any, bound: Any) -> None:
        # With an infinite bound the program only measures, perhaps after it has clipped.
        if type(norm) is torch.Tensor and isinstance(bound, int | float) and bound < math.inf:
            self._check.gradients_clipped(norm, bound)

    def _on_gradients(self, name: str, run: Callable[[], Any]) -> Any:
        if self._recorder.recording.backward_passes and self._recorder.is_at_top:
            return self._recorder.record(name, "gradients", run, run, (), {})
        return run()

    def _grad_scaler_scale(self, original: Callable[..., Any], scaler: Any, loss: Any) -> Any:
        if self._models.gradient_takers.entries and not private.is_being_compiled() and scaler.is_enabled():
            self.scaler = weakref.ref(scaler)
        return self.scale(original, scaler, loss)

    def scale(self, original: Callable[..., Any], scaler: Any, loss: Any) -> Any:
        scaled = original(scaler, loss)
        if not private.is_being_compiled():
            self.loss_scaled(loss, scaled)
        return scaled

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        if isinstance(scaled, torch.Tensor) and scaled is not loss:
            self._unscaled[scaled] = loss
            self._check.reads.loss_scaled()

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_engine and not self._mode.replay:
            return original(tensors, *args, **kwargs)
        # Compiled code comes out of its graph to call this, so the debugger can work here if the compiler looks away.
        callback = private.set_compiler_callback(None)
        is_idle = self._mode.is_idle and self._agent.demand.is_quiet
        try:
            if is_idle and private.is_plain_forward() and not self._nesting.depth:
                return self._count(original, tensors, args, kwargs)
            is_kept = kwargs.get("retain_graph") or kwargs.get("create_graph") or any(args[1:3])
            return self._differentiate(original, (tensors, *args), kwargs, None, True, not is_kept)
        finally:
            private.set_compiler_callback(callback and self._optimizers.unless_eager(callback))

    def _count(self, original: Callable[..., None], tensors: Any, args: Any, kwargs: Any) -> None:
        """Run a backward pass while nothing is asked for."""
        with self._agent.error_boundary:
            self._agent.backward_began()
        original(tensors, *args, **kwargs)
        self._mode.gradients_computed()
        with self._agent.error_boundary:
            self._optimizers.by_hand.backward_ended(sets_grad=True)
            self._agent.backward_ended()

    def _grad(self, original: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if private.is_being_compiled():
            return original(outputs, inputs, *args, **kwargs)
        if private.in_func_transform():
            self._gaps.functional_gradients_taken()
        inputs = inputs if isinstance(inputs, torch.Tensor | dict) else tuple(inputs)
        is_loss = not (kwargs.get("create_graph") or any(args[2:3]))  # Else it is part of one, as a penalty is.
        frees_graph = is_loss and not (kwargs.get("retain_graph") or any(args[1:2]))
        return self._differentiate(original, (outputs, inputs, *args), kwargs, inputs, is_loss, frees_graph)

    def _differentiate(self, original: Any, args: Any, kwargs: Any, weights: Any, is_loss: bool, frees: bool) -> Any:
        """Run `backward`, or `grad` if it has `weights` to give the gradients of. Most passes free their graph."""
        agent, mode, recorder = self._agent, self._mode, self._recorder
        outputs = [args[0]] if type(args[0]) is torch.Tensor else _listed(args[0])
        with recorder.paused:
            if not private.is_plain_forward():
                return self._run(original, None, False, *args, **kwargs)
            if mode.replay:
                run = partial(self._run, original, None, False, *args, **kwargs)
                return mode.replay.differentiate(outputs, run, writes_gradients=weights is None)
            losses: list[Any] = [None] * len(outputs)
            if is_step := is_loss and not self._nesting.depth:
                with agent.error_boundary:
                    losses = self._began(outputs, writes_gradients=weights is None)
            run = partial(self._run, original, losses, frees)
            if self._models.gradient_takers.entries and mode.is_checking and weights is None:
                run = self._taken.measuring()(run)
            if not recorder.is_at_top:
                result = run(*args, **kwargs)
            elif weights is None:
                result = recorder.record("backward", "backward", torch.autograd.backward, run, args, kwargs)
            else:
                result = recorder.record("grad", "op", torch.autograd.grad, run, args, kwargs)
            if mode.is_recording and is_loss:
                self._check.backward_ended()
            if is_step:
                with agent.error_boundary:
                    self._ended(outputs, weights, result)
            return result

    def _began(self, outputs: list[Any], writes_gradients: bool) -> list[Any]:
        """Report a step's backward pass, and return those of its losses that are to be checked."""
        agent = self._agent
        self._switches.claim_thread()
        agent.backward_began()
        if agent.demand.samples_health:
            self._health.backward_began(self._optimizers.all(), writes_gradients)
        losses = list(map(self._report_loss, outputs))
        if agent.job:
            self._tracer.provenance.expect_received(True)
        if agent.demand is not self._mode.demand:
            self._switches.set()
        return losses

    def _run(self, original: Callable[..., Any], losses: Any, frees_graph: bool, /, *args: Any, **kwargs: Any) -> Any:
        agent, replay = self._agent, self._mode.replay
        if losses is not None and (call := self._recorder.running):
            call.note_backward(losses, frees_graph, self._check.reads.is_loss_scaled)
        tracer = replay.tracer if replay else self._tracer
        if not (tracer.is_tracing or agent.demand.may_pause):
            return original(*args, **kwargs)
        # On a GPU, autograd runs on a thread of its own. A checkpoint's inner backward pass starts on that one.
        may_pause = agent.demand.may_pause and not (private.in_backward() or replay)
        with tracer.differentiating(), agent.waiting_in_framework() if may_pause else nullcontext():
            return original(*args, **kwargs)

    def _ended(self, outputs: list[Any], weights: Any, result: Any) -> None:
        agent, demand = self._agent, self._agent.demand
        self._mode.gradients_computed()
        if self._tracer.is_on or not demand.is_steady:
            order = self._tracer.note_backward_end()
            for call in self._recorder.recording.calls[-1:]:
                call.note_backward_end(order)
            self._taps.dataflow.clear()
        by_hand = self._optimizers.by_hand
        by_hand.backward_ended(sets_grad=weights is None)
        is_by_hand = not agent.has_optimizer or (by_hand.lead.is_taken and not self._check.reads.is_loss_scaled)
        if (demand.replayable or demand.taps) and is_by_hand:
            if weights is None:
                nodes = (node for each in filter(is_readable, outputs) for node in accumulators_of(each))
                pairs = [(node.variable, node.variable.grad) for node in nodes]
            else:
                pairs = list(zip(_listed(weights), _listed(result), strict=False))
            self._optimizers.check_without_optimizer(pairs)
        agent.backward_ended()
        if agent.demand is not self._mode.demand:
            self._switches.set()
        if self._optimizers.in_compiled:
            self._optimizers.check_ahead()

    def _report_loss(self, scaled: Any) -> Any:
        """Report a loss, and return its value as it was before any scaling if it is to be checked."""
        agent, recording = self._agent, self._recorder.recording
        made = recording.made(scaled)
        if (made is None or made.scalar is None) and _is_emptied(scaled):
            before = next(iter(made.call.inputs), None) if made and made.call.name == "data" else None
            if not isinstance(before, MadeTensor) or before.scalar is None:
                return None
            made, scaled = before, before.scalar
        is_recorded = made is not None and type(made.scalar) is torch.Tensor and not scaled.is_meta
        if not (is_recorded or is_readable(scaled)):
            return None
        loss = unscaled if self._unscaled.entries and (unscaled := self._unscaled.get(scaled)) is not None else scaled
        if agent.demand.taps:
            self._taps.report_loss(loss, loss)
        if agent.demand.samples_health:
            self._health.note_loss(loss, recording.calls)
        if not agent.demand.until_nan:
            return None
        value = made.scalar if loss is scaled and is_recorded and made else TorchValue(loss).raw
        self._check.loss_computed(value)
        is_replica = agent.job and not (self._models.is_sharded or self._models.gradient_takers.entries)
        if is_replica and agent.setup.never_lets_through and loss.grad_fn and self._check.can_stop_all_ranks:
            # A loss can be bad while its gradients are finite, and then the other ranks would update. The factor
            # is exactly 1 for a finite loss, and else a NaN that the all-reduce takes to them all.
            loss.register_hook(lambda gradient: gradient * (value * 0 + 1))
        return value


def _is_emptied(output: Any) -> bool:
    """Return whether its numbers were thrown away to keep only its graph, which leaves stray bytes in their place."""
    if (
        type(output) is not torch.Tensor
        or output.grad_fn is None
        or not private.is_dense(output)
        or output.numel() != 1
    ):
        return False
    return private.output_shapes(output.grad_fn)[int(output.output_nr)] != tuple(output.shape)


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
