"""This hooks PyTorch's backward passes, and what programs do to gradients between those and the update."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from ...agent.contract import Layers
from ...agent.faults.origins import next_order
from ...schema.catalog import TensorInfo
from ..common.identity import IdentityMap
from ..common.layers import emit_labels
from ..common.patches import Patches
from . import private
from .dataflow import leaves_of, target_of
from .parts import Parts
from .tensors import is_plain_tensor
from .updates import Updates
from .values import TorchValue


class _Pass(NamedTuple):
    """This is one call of `backward` or of `grad`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    weights: Any  # `grad` gives the gradients of these back. For `backward` it is None.
    is_loss: bool
    frees_graph: bool


class BackwardPasses:
    """It reports each pass with its losses, and has it recorded."""

    def __init__(self, parts: Parts, backend: Layers, updates: Updates, patches: Patches) -> None:
        self._parts, self._agent, self._backend, self._updates = parts, parts.agent, backend, updates
        self._unscaled: IdentityMap[Any] = IdentityMap()
        parts.finder.show_loss = self._show_replayed_loss
        private.hook(patches, torch.autograd, "backward", self._backward)
        private.hook(patches, torch.autograd, "grad", self._grad)
        private.hook(patches, torch.amp.GradScaler, "scale", self._scale)
        # These touch every weight, and would be slow if the recorder saw each of their ops.
        for owner, name in [(torch.Tensor, "backward"), *((torch.amp.GradScaler, n) for n in ("unscale_", "update"))]:
            private.hook_when(patches, owner, name, parts.recorder, self._unrecorded)
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            private.hook_when(patches, owner, "zero_grad", parts.recorder, self._zero_grad)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            private.hook_when(patches, torch.nn.utils, name, parts.recorder, self._clip)
        private.hook_when(patches, torch.nn.utils, "clip_grads_with_norm_", parts.recorder, self._clip_with_norm)

    def _unrecorded(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._parts.recorder:
            return original(*args, **kwargs)

    def _zero_grad(self, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        parts = self._parts
        with parts.recorder:
            if not (parts.recording.backward_passes and parts.recorder.is_at_top):
                return original(owner, *args, **kwargs)
            groups = [{"params": owner.parameters()}] if isinstance(owner, torch.nn.Module) else owner.param_groups
            with self._agent.error_boundary:
                parts.checks.before_zero_grad([weight for group in groups for weight in group["params"]])
            return self._on_gradients("zero_grad", partial(original, owner, *args, **kwargs))

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        with self._parts.recorder:
            weights = parameters if isinstance(parameters, torch.Tensor) else list(parameters) or parameters
            norm = self._on_gradients(original.__name__, partial(original, weights, *args, **kwargs))
        self._note_clipping(norm, args[0] if args else kwargs.get("max_norm"))
        return norm

    def _clip_with_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Accelerate, and so Hugging Face's Trainer, measures the norm first and then clips with this."""
        given = dict(zip(("parameters", "max_norm", "total_norm"), args, strict=False)) | kwargs
        self._note_clipping(given.get("total_norm"), given.get("max_norm"))
        return original(*args, **kwargs)

    def _note_clipping(self, norm: Any, bound: Any) -> None:
        """With an infinite bound the program only measures, perhaps after it has clipped."""
        if type(norm) is torch.Tensor and isinstance(bound, int | float) and bound < math.inf:
            self._parts.checks.clipping = norm, bound

    def _on_gradients(self, name: str, run: Callable[[], Any]) -> Any:
        recorder = self._parts.recorder
        if self._parts.recording.backward_passes and recorder.is_at_top:
            return recorder.call(name, "gradients", run, run, (), {})
        return run()

    def _scale(self, original: Callable[..., Any], scaler: Any, loss: Any) -> Any:
        scaled = original(scaler, loss)
        if not private.is_being_compiled():
            self.loss_scaled(loss, scaled)
        return scaled

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        if isinstance(scaled, torch.Tensor) and scaled is not loss:
            self._unscaled[scaled] = loss
            self._parts.checks.readings.is_loss_scaled = True

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        # Compiled code comes out of its graph to call this, so the debugger can work here if the compiler looks away.
        callback = private.set_compiler_callback(None)
        try:
            parts = self._parts
            if (
                parts.is_dormant
                and self._agent.demand.is_quiet
                and private.is_plain_forward()
                and not parts.nesting.depth
            ):
                return self._count(original, tensors, args, kwargs)
            is_kept = kwargs.get("retain_graph") or kwargs.get("create_graph") or any(args[1:3])
            self._differentiate(_Pass(original, (tensors, *args), kwargs, None, is_loss=True, frees_graph=not is_kept))
            return None
        finally:
            private.set_compiler_callback(callback)

    def _count(self, original: Callable[..., None], tensors: Any, args: Any, kwargs: Any) -> None:
        """This is all that a backward pass costs while nothing is asked for."""
        with self._agent.error_boundary:
            self._agent.backward_began()
        original(tensors, *args, **kwargs)
        self._parts.models.has_gradients = True
        with self._agent.error_boundary:
            self._agent.backward_ended()

    def _grad(self, original: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if private.is_being_compiled():
            return original(outputs, inputs, *args, **kwargs)
        if private.in_func_transform():
            self._parts.gaps.functional_gradients_taken()
        inputs = inputs if isinstance(inputs, torch.Tensor | dict) else tuple(inputs)
        is_loss = not (kwargs.get("create_graph") or any(args[2:3]))  # Else it is part of one, as a penalty is.
        frees_graph = is_loss and not (kwargs.get("retain_graph") or any(args[1:2]))
        return self._differentiate(_Pass(original, (outputs, inputs, *args), kwargs, inputs, is_loss, frees_graph))

    def _differentiate(self, call: _Pass) -> Any:
        agent, parts = self._agent, self._parts
        recorder, outputs = parts.recorder, _listed(call.args[0])
        with recorder:
            if not private.is_plain_forward():
                return self._run(call)
            if replay := parts.finder.replay:
                return replay.differentiate(outputs, partial(self._run, call), writes_gradients=call.weights is None)
            is_step = call.is_loss and not parts.nesting.depth
            losses: list[Any] = [None] * len(outputs)
            if is_step:
                with agent.error_boundary:
                    parts.claim()
                    agent.backward_began()
                    if agent.demand.samples_health:
                        parts.habits.backward_began(self._updates.optimizers(), writes_gradients=call.weights is None)
                    losses = list(map(self._report_loss, outputs))
                    parts.tracer.provenance.expects_received = agent.job is not None
                    parts.follow_demand()
            result = self._record(call, losses)
            if is_step:
                with agent.error_boundary:
                    self._ended(call, outputs, result)
            return result

    def _record(self, call: _Pass, losses: list[Any]) -> Any:
        parts, recorder = self._parts, self._parts.recorder

        def run(*_: Any, **__: Any) -> Any:
            if entry := recorder.running:
                entry.losses = [*entry.losses, *losses]
                entry.frees_graph = call.frees_graph
            return self._run(call)

        if not recorder.is_at_top:
            result = run()
        elif call.weights is None:
            result = recorder.call("backward", "backward", torch.autograd.backward, run, call.args, call.kwargs)
        else:
            result = recorder.call("grad", "op", torch.autograd.grad, run, call.args, call.kwargs)
        if recorder.is_armed and call.is_loss:
            parts.checks.backward_ended()
        return result

    def _run(self, call: _Pass) -> Any:
        replay, tracer = self._parts.finder.replay, self._parts.active_tracer
        if not (tracer.is_tracing or self._agent.demand.may_pause):
            return call.function(*call.args, **call.kwargs)
        # On a GPU, autograd runs on a thread of its own. A checkpoint's inner backward pass starts on that one.
        may_pause = self._agent.demand.may_pause and not (private.in_backward() or replay)
        with tracer.differentiating(), self._agent.waiting_in_framework() if may_pause else nullcontext():
            return call.function(*call.args, **call.kwargs)

    def _ended(self, call: _Pass, outputs: list[Any], result: Any) -> None:
        agent, parts = self._agent, self._parts
        parts.models.has_gradients = True
        if parts.tracer.is_on or not agent.demand.is_steady:
            parts.finder.backward_ended = next_order()
            if parts.recording.entries:
                parts.recording.entries[-1].ended_at = parts.finder.backward_ended
            parts.tensors.dataflow.clear()
        if not agent.has_optimizer and (agent.demand.replayable or agent.demand.taps):
            if call.weights is None:
                pairs = [(leaf, leaf.grad) for each in filter(is_plain_tensor, outputs) for leaf in leaves_of(each)]
            else:
                pairs = list(zip(_listed(call.weights), _listed(result), strict=False))
            self._updates.check_without_optimizer(pairs)
        agent.backward_ended()
        parts.follow_demand()
        if self._updates.compiled:
            self._updates.backward_ended()

    def _report_loss(self, scaled: Any) -> Any:
        """Gives the loss's value as it was before any scaling, if it is to be checked."""
        agent, parts = self._agent, self._parts
        made = parts.recording.made(scaled)
        is_recorded = made is not None and type(made.scalar) is torch.Tensor and not scaled.is_meta
        if not (is_recorded or is_plain_tensor(scaled)):
            return None
        loss = unscaled if self._unscaled.entries and (unscaled := self._unscaled.get(scaled)) is not None else scaled
        if agent.demand.taps and parts.is_tapping():
            self._emit_loss(loss, loss)
        if agent.demand.samples_health:
            parts.health.note_loss(loss, parts.recording.entries)
        if not agent.demand.until_nan:
            return None
        value = made.scalar if loss is scaled and is_recorded and made else TorchValue(loss).raw
        agent.faults.loss_computed(parts.adapter, value)
        parts.checks.losses.append(value)
        if agent.job and agent.setup.never_lets_through and loss.grad_fn and not parts.models.is_sharded:
            # A loss can be bad while its gradients are finite, and then the other ranks would update. The factor
            # is exactly 1 for a finite loss, and else a NaN that the all-reduce takes to them all.
            loss.register_hook(lambda gradient: gradient * (value * 0 + 1))
        return value

    def _show_replayed_loss(self, real: Any, replayed: Any) -> None:
        if self._parts.is_tapping():
            self._emit_loss(real, replayed)

    def _emit_loss(self, loss: Any, with_graph: Any) -> None:
        backend = self._backend
        if (target := target_of(with_graph)) is not None:
            emit_labels(self._agent, backend, target, only_first=True)
        backend.emit(TensorInfo(backend.name_call("loss"), "loss", "loss", stack=backend.stack()), loss, ())


def _listed(tensors: Any) -> list[Any]:
    if type(tensors) is torch.Tensor:
        return [tensors]
    if isinstance(tensors, dict):
        return list(tensors.values())
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
