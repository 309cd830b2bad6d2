"""The hooks on calls of modules and of custom autograd Functions."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ....agent.contract import Agent, LayerInfo, Layers, ModelCall
from ....agent.faults.nonfinite.origins import tensor_of
from ....agent.stacks import user_stack
from ...common.layers import emit_labels, run_layer
from ...common.patches import Patches
from ...common.recursion import DEEPEST_LAYER
from .. import private
from ..checks.update import UpdateCheck
from ..mode import Mode
from ..models import Models, is_engine, is_keras
from ..origins.tracer import Tracer
from ..recording.recorder import Recorder
from ..replay.replay import Replay
from ..taps import Taps
from ..values import is_readable
from .attention import Attention
from .data_parallel import Replicas

_SCRIPTED = "A TorchScript module runs as one piece: the modules inside it have no breakpoints."
_TOO_DEEP = f"Modules that are nested more than {DEEPEST_LAYER} deep have no breakpoints."


class _Thread(threading.local):
    hooked = 0  # So many of the module calls in progress have frames of the debugger's around them.


@dataclass(eq=False)
class ModuleHooks:
    """The hooks that report a model's call and have it recorded. An inner layer is left alone while nobody looks."""

    _agent: Agent
    _backend: Layers
    _mode: Mode
    _models: Models
    _recorder: Recorder
    _tracer: Tracer
    _check: UpdateCheck
    _taps: Taps
    _attention: Attention
    _replicas: Replicas
    _reported: LayerInfo | None = None  # This model's next call has been reported ahead of it.

    def install(self, patches: Patches) -> None:
        self._hook_modules(patches)
        self._hook_custom_functions(patches)
        private.hook(patches, torch.nn.Module, "__init__", self._module_made)

    def _hook_modules(self, patches: Patches) -> None:
        original = torch.nn.Module.__call__
        is_stock, is_compiling = private.is_stock_call(original), private.is_dynamo_compiling
        always = private.out_of_sight((self._agent, self._backend.nesting, self._tracer, self._mode))
        when_hooked = private.out_of_sight((patches, _Thread(), self._call))

        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(self, *args, **kwargs)
            agent, nesting, tracer, mode = always.state
            if (is_watched := agent.demand.inspects or tracer.is_tracing or mode.replay) or not nesting.depth:
                patches, thread, call = when_hooked.state
                if thread.hooked < DEEPEST_LAYER and private.compiler_callback() is None and patches.active:
                    thread.hooked += 1
                    try:
                        if thread.hooked == DEEPEST_LAYER and agent.demand.may_pause:
                            agent.listing.notice("deep", _TOO_DEEP)
                        return call(original, self, args, kwargs, is_watched)
                    finally:
                        thread.hooked -= 1
            if is_stock and self._compiled_call_impl is None:  # This frame then takes the place of PyTorch's.
                return self._call_impl(*args, **kwargs)
            return original(self, *args, **kwargs)

        private.keep_from_compiler(__call__)
        patches.replace(torch.nn.Module, "__call__", __call__)

    def _hook_custom_functions(self, patches: Patches) -> None:
        mode, recorder, base = self._mode, self._recorder, private.FunctionBase

        def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = private.apply_function.__get__(None, function)
            if mode.replay:
                mode.replay.overwrites.given_to_function(args)
            if recorder.running or not mode.is_recording or private.is_transformed() or not recorder.is_at_top:
                return run(*args, **kwargs)
            with recorder.paused:
                return recorder.record(function.__name__, "python", run, run, args, kwargs)

        private.keep_from_compiler(apply)
        patches.set(base, "apply", classmethod(apply))

    def _module_made(self, original: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not private.is_being_compiled():
            self._models.module_made(module, user_stack(maker_of=module))
            if isinstance(module, private.WeightedLayers) and self._recorder.is_at_top:
                with self._recorder.paused, self._agent.error_boundary:
                    self._check.end_evaluation()

    def _call(self, original: Callable[..., Any], module: Any, args: Any, kwargs: Any, is_watched: object) -> Any:
        """Run a top-level module, or an inner one that is watched."""
        agent, backend, replay = self._agent, self._backend, self._mode.replay
        layer = self._models.layers.get(module)
        run: Callable[..., Any] = partial(original, module)
        if (layer is None or replay) and (other_way := self._other_way(original, module, layer)):
            return other_way(args, kwargs)
        with self._recorder.paused:
            if layer is None or is_watched or not private.is_plain_forward():
                if private.is_transformed() or (layer := layer or self._add(module)) is None:
                    return run(*args, **kwargs)
                if private.in_backward():
                    return self._recompute(partial(run, *args, **kwargs), layer)
            if not backend.nesting.depth:
                with agent.error_boundary:
                    if self._check.outputs.is_busy and self._recorder.is_at_top:
                        self._check.outputs.given(module, args, kwargs)
                    self._report(module, layer)
            if self._mode.is_recording or agent.demand.inspects:  # A stop at its inputs may yet begin the recording.
                run = partial(self.record, module, layer, run)
            if not layer.is_model and agent.is_between_steps and not replay:
                return run(*args, **kwargs)
            if is_watched or agent.demand.inspects:
                with agent.error_boundary:
                    if isinstance(module, private.LossModule) and backend.is_tapping():
                        emit_labels(agent, backend, kwargs.get("target", args[1] if len(args) > 1 else None))
                    run = self._attention.around(module, layer, run)
                if agent.demand.may_pause and isinstance(module, torch.nn.DataParallel):
                    with agent.waiting_in_framework():
                        return run_layer(agent, backend, layer, run, args, kwargs)
            return run_layer(agent, backend, layer, run, args, kwargs)

    def _other_way(self, original: Callable[..., Any], module: Any, layer: LayerInfo | None) -> Any:
        """Return what takes the arguments of a call that is no layer's in this thread's step, or else None."""
        replay, in_backward = self._mode.replay, private.in_backward()
        is_beside_replay = replay and threading.get_ident() != self._mode.thread and not in_backward
        if (private.is_replica(module) and not in_backward) or (replay and is_beside_replay and replay.owns_thread()):
            return partial(self._replicas.call, original, module)
        if is_beside_replay or (layer is None and is_keras(module)):
            return lambda args, kwargs: original(module, *args, **kwargs)
        if replay and is_engine(module):
            return lambda args, kwargs: module.module(*args, **kwargs)
        is_ddp = replay and isinstance(module, torch.nn.parallel.DistributedDataParallel)
        return partial(private.call_without_ddp, module) if is_ddp else None

    def _add(self, module: Any) -> LayerInfo | None:
        """Name a new module, unless a replay has made it."""
        with self._agent.error_boundary:
            if not self._mode.replay:
                layer = self._models.add(module)
                if isinstance(module, torch.jit.ScriptModule):
                    self._agent.listing.notice("script", _SCRIPTED)
                return layer
        return None

    def _report(self, module: Any, layer: LayerInfo) -> None:
        self._models.note_call(module, with_gradients := torch.is_grad_enabled())
        if self._reported and self._reported.name == layer.name:
            self._reported = None
        elif layer.is_model:
            is_training = getattr(module, "training", False)  # A frozen TorchScript module has no mode.
            self._backend.model_called(ModelCall(layer.name, with_gradients, is_training, layer.has_weights))

    def report_first(self, modules: list[Any]) -> Any:
        """Report a call of the first of these modules that has weights, and return that module."""
        models = self._models
        for module, layer in [(m, models.layers.get(m) or models.add(m)) for m in modules if not is_keras(m)]:
            if layer.has_weights:
                self._report(module, layer)
                return module
        return None

    @contextmanager
    def already_reported(self, model: Any) -> Iterator[None]:
        """Leave the model's first call in the block unreported."""
        self._reported = self._models.layers.get(model)
        try:
            yield
        finally:
            self._reported = None

    def record(self, module: Any, layer: LayerInfo, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a layer, and record it if it is at the top level."""
        if not self._recorder.is_at_top:
            replay = self._mode.replay
            return self._replay(replay, layer, run, args, kwargs) if replay else run(*args, **kwargs)
        if self._check.reads.doubt:
            self._check.reads.went_on_with(args, kwargs)
        name = layer.type if layer.name == "output" or not layer.is_model else layer.name
        input_name = layer.input_name if layer.is_model else ""
        # A saved stop needs the generators as the pass began, even if only its loss draws from them.
        draws = layer.is_model and self._agent.demand.keeps_watched
        return self._recorder.record(name, "python", module, run, args, kwargs, draws, module, input_name)

    def _replay(self, replay: Replay, layer: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a layer again, and name its tensors in case the origin op is given one."""
        labels = replay.tracer.provenance.labels
        if self._backend.nesting.depth == 1 and layer.is_model:
            with self._agent.error_boundary, private.unobserved():
                labels.name([args, kwargs], tensor_of(layer.name, "input"))
        output = run(*args, **kwargs)
        with self._agent.error_boundary, private.unobserved():
            labels.name(output, tensor_of(layer.name, "output"))
        return output

    def _recompute(self, run: Callable[[], Any], layer: LayerInfo) -> Any:
        """Run a layer that activation checkpointing computes again in the backward pass. Only its gradient is new."""
        agent, nesting = self._agent, self._backend.nesting
        with nesting.at(nesting.depth + 1, nesting.in_model, layer.name):
            output = run()
        if agent.demand.inspects and is_readable(output) and not (layer.is_transparent or self._mode.replay):
            with agent.error_boundary:
                self._taps.tap_gradient(agent.listing.known(layer.name), output)
        return output
