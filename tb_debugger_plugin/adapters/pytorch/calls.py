"""This hooks the calls at a step's top level: of modules, compiled functions, custom Functions, loaders and stages."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ...agent.contract import LayerInfo, Layers, ModelCall
from ...agent.stacks import user_stack
from ..common.layers import call_layer, emit_labels, emit_output
from ..common.patches import Patches
from ..common.recursion import DEEPEST_LAYER
from . import private
from .attention import Attention
from .compiler import CompiledFunction
from .models import is_keras
from .parts import Parts
from .replicas import Replicas
from .tensors import is_plain_tensor
from .updates import Updates

_SCRIPTED = "A TorchScript module runs as one piece: the modules inside it have no breakpoints."
_TOO_DEEP = f"Modules that are nested more than {DEEPEST_LAYER} deep have no breakpoints."
_INSIDE_COMPILED_CODE = ("activation", "gradient", "input", "watch", "attention")


class Calls:
    """It reports each such call, has it recorded, and keeps the recorder off inside it."""

    def __init__(self, parts: Parts, backend: Layers, updates: Updates, replicas: Replicas, patches: Patches) -> None:
        self.reported: str | None = None  # This model's next call has been reported ahead of it.
        self._parts, self._agent, self._backend, self._updates = parts, parts.agent, backend, updates
        self._replicas, self.attention = replicas, Attention(parts, backend)
        self._hook_modules(patches)
        self._hook_custom_functions(patches)
        private.hook(patches, torch.nn.Module, "__init__", self._module_made)
        private.hook(patches, private.LoaderIterator, "__next__", self._next_batch)
        private.hook(patches, private.LoaderIterator, private.NEXT_INDEX, self._next_index)
        if torch.distributed.is_available():
            private.hook(patches, torch.distributed, "batch_isend_irecv", self._exchange)

    def _hook_modules(self, patches: Patches) -> None:
        original, parts = torch.nn.Module.__call__, self._parts
        is_stock, is_compiling = private.is_stock_call(original), private.is_dynamo_compiling
        always = private.out_of_sight((self._agent, parts.nesting, parts.tracer, parts.finder))
        at_top = private.out_of_sight((patches, parts.models.layers.entries, self._call_model, self._call_module))

        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(self, *args, **kwargs)
            agent, nesting, tracer, finder = always.state
            is_watched = agent.demand.inspects or tracer.is_tracing or finder.replay
            if (nesting.depth and not is_watched) or nesting.watched >= DEEPEST_LAYER:
                if is_stock and self._compiled_call_impl is None:  # This frame then takes the place of PyTorch's.
                    return self._call_impl(*args, **kwargs)
                return original(self, *args, **kwargs)
            patches, layers, call_model, call_module = at_top.state
            if private.compiler_callback() is not None or not patches.active:
                return original(self, *args, **kwargs)
            known = None if is_watched else layers.get(id(self))
            if known and known[1].is_model and private.is_plain_forward():
                return call_model(original, self, known[1], args, kwargs)
            nesting.watched += 1
            try:
                if nesting.watched == DEEPEST_LAYER and agent.demand.may_pause:
                    agent.listing.notice("deep", _TOO_DEEP)
                return call_module(original, self, args, kwargs)
            finally:
                nesting.watched -= 1

        private.keep_from_compiler(__call__)
        patches.replace(torch.nn.Module, "__call__", __call__)

    def _hook_custom_functions(self, patches: Patches) -> None:
        recorder, base = self._parts.recorder, private.FunctionBase

        def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = super(base, function).apply  # type: ignore[misc]
            if recorder.running or not recorder.is_armed or private.is_transformed() or not recorder.is_at_top:
                return run(*args, **kwargs)
            with recorder:
                return recorder.call(function.__name__, "call", run, run, args, kwargs)

        private.keep_from_compiler(apply)
        base.apply = classmethod(apply)
        patches.on_undo(lambda: delattr(base, "apply"))

    def _module_made(self, original: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not private.is_being_compiled():
            parts = self._parts
            parts.models.module_made(module, user_stack(maker_of=module))
            if isinstance(module, private.WeightedLayers) and parts.recording.entries and parts.recorder.is_at_top:
                with parts.recorder, self._agent.error_boundary:
                    parts.checks.end_evaluation()

    def _call_model(self, original: Callable[..., Any], model: Any, layer: LayerInfo, args: Any, kwargs: Any) -> Any:
        """This is `_call_module` and `call_layer` cut down to the usual case: a known model, and no tensor wanted."""
        agent, parts, nesting, recorder = self._agent, self._parts, self._parts.nesting, self._parts.recorder
        recorder.pause()
        try:
            with agent.error_boundary:
                parts.models.note_call(model, records_gradients := torch.is_grad_enabled())
                self._backend.model_called(ModelCall(layer.name, records_gradients, model.training, layer.has_weights))
            if agent.demand.inspects or parts.tracer.is_tracing:
                self.reported = layer.name
                return self._call_module(original, model, args, kwargs)
            nesting.depth, nesting.in_model, nesting.layer = 1, True, layer.name
            try:
                if recorder.is_armed:
                    output = self.record(model, layer, partial(original, model), *args, **kwargs)
                else:
                    output = original(model, *args, **kwargs)
            except BaseException:
                agent.pass_abandoned()
                raise
            finally:
                nesting.depth, nesting.in_model, nesting.layer = 0, False, ""
            return emit_output(agent, self._backend, layer, output, args, kwargs) if agent.demand.inspects else output
        finally:
            recorder.resume()

    def _call_module(self, original: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        agent, parts = self._agent, self._parts
        recorder, replay = parts.recorder, parts.finder.replay
        if private.is_replica(module) and not private.in_backward():
            return self._replicas.call(original, module, args, kwargs)
        if replay and threading.get_ident() != recorder.owner and not private.in_backward():
            if replay.has_started(threading.current_thread()):
                return self._replicas.call(original, module, args, kwargs)
            return original(module, *args, **kwargs)
        if replay and isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return private.call_without_ddp(module, args, kwargs)
        layer = parts.models.layers.get(module)
        if layer is None and is_keras(module):
            return original(module, *args, **kwargs)
        with recorder:
            is_transformed = private.is_transformed()
            if layer is None and not (is_transformed or replay):
                with agent.error_boundary:
                    layer = parts.models.add(module)
                    if isinstance(module, torch.jit.ScriptModule):
                        agent.listing.notice("script", _SCRIPTED)
            if layer is None or is_transformed:
                return original(module, *args, **kwargs)
            if private.in_backward():
                return self._recompute(partial(original, module, *args, **kwargs), layer)
            if not parts.nesting.depth:
                parts.models.note_call(module, torch.is_grad_enabled())
            if not layer.is_model and agent.is_between_steps and not replay:
                return self.record(module, layer, partial(original, module), *args, **kwargs)
            if isinstance(module, private.LossModule) and parts.is_tapping():
                with agent.error_boundary:
                    emit_labels(agent, self._backend, kwargs.get("target", args[1] if len(args) > 1 else None))
            run: Callable[..., Any] = partial(self.record, module, layer, partial(original, module))
            with agent.error_boundary:
                run = self.attention.around(module, layer, run)
            waits_for_replicas = agent.demand.may_pause and isinstance(module, torch.nn.DataParallel)
            with agent.waiting_in_framework() if waits_for_replicas else nullcontext():
                return call_layer(agent, self._backend, layer, run, args, kwargs, private.is_training(module))

    def record(self, module: Any, layer: LayerInfo, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It comes after the model's call has been reported, since that may arm the recorder or edit the inputs."""
        recorder = self._parts.recorder
        if not recorder.is_at_top:
            return run(*args, **kwargs)
        name = layer.type if layer.name == "output" or not layer.is_model else layer.name
        input_name = layer.input_name if layer.is_model else ""
        # A saved stop needs the generators as the pass began, even if only its loss draws from them.
        draws = layer.is_model and self._agent.demand.keeps_watched
        return recorder.call(name, "call", module, run, args, kwargs, draws=draws, module=module, input_name=input_name)

    def _recompute(self, run: Callable[[], Any], layer: LayerInfo) -> Any:
        """Activation checkpointing computes a layer again in the backward pass. Only its gradient is new."""
        agent, parts = self._agent, self._parts
        parts.nesting.depth += 1
        outer, parts.nesting.layer = parts.nesting.layer, layer.name
        try:
            output = run()
        finally:
            parts.nesting.depth, parts.nesting.layer = parts.nesting.depth - 1, outer
        if agent.demand.inspects and is_plain_tensor(output) and not (layer.is_transparent or parts.finder.replay):
            with agent.error_boundary:
                parts.tensors.tap_gradient(agent.listing.known(layer.name), output)
        return output

    def call_compiled(self, compiled: CompiledFunction, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        parts = self._parts
        if self._agent.demand.decider.follows_lines and not (private.is_transformed() or parts.finder.replay):
            parts.compiler.allow(False)
            parts.is_dormant = False
        is_idle_inside_model = parts.is_dormant and parts.nesting.depth and self._agent.demand.is_quiet
        if is_idle_inside_model or run is compiled.function or private.is_transformed():
            return run(*args, **kwargs)
        if replay := parts.finder.replay:
            result = run(*args, **kwargs)
            replay.compiled_code_ran(compiled.name, [args, kwargs], result)
            return result
        is_top = not (parts.nesting.depth or parts.recorder.is_updating or private.in_backward())
        with parts.recorder:
            model = None
            with self._agent.error_boundary:
                model = self._report_model(compiled, args) if is_top else None
                if self._is_looked_into() and compiled.reaches(torch.nn.Module, args):
                    parts.compiler.allow(False)
            if not parts.compiler.is_off:
                self.reported = None
                run = partial(self._run_compiled, compiled, run)
                if not is_top:
                    return run(*args, **kwargs)
                with self._updates.around_compiled(compiled, args):
                    if not parts.recorder.is_at_top:
                        return run(*args, **kwargs)
                    again = compiled.wrapper()
                    return parts.recorder.call(compiled.name, "call", again, run, args, kwargs, module=model)
        try:
            return compiled.function(*args, **kwargs)
        finally:
            self.reported = None

    def _run_compiled(self, compiled: CompiledFunction, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Compiled code refuses to run under a dispatch mode."""
        parts = self._parts
        if entry := parts.recorder.running:
            entry.is_compiled = True
        was_on = parts.tracer.is_on and private.has_mode(parts.tracer)
        if was_on:
            parts.tracer.turn(False)
        try:
            return run(*args, **kwargs)
        finally:
            if was_on:
                parts.tracer.turn(parts.tracer.is_tracing)

    def _report_model(self, compiled: CompiledFunction, args: Any) -> Any:
        """No hook runs inside a compiled function, so the model that it holds is reported as it is entered."""
        models = self._parts.models
        reached = [each for each in compiled.reaches(torch.nn.Module, args) if not is_keras(each)]
        layers = [(each, models.layers.get(each) or models.add(each)) for each in reached]
        model, layer = next(((each, layer) for each, layer in layers if layer.has_weights), (None, None))
        if model is not None and layer is not None:
            models.note_call(model, torch.is_grad_enabled())
            self._backend.model_called(ModelCall(layer.name, torch.is_grad_enabled(), model.training))
            self.reported = layer.name
        return model

    def _is_looked_into(self) -> bool:
        """Says whether Live or Health wants a tensor of this step that compiled code would hide."""
        demand, known = self._agent.demand, self._agent.listing.known
        kinds = (info.kind for name in demand.live if (info := known(name)))
        return (demand.samples_health and not demand.samples_unasked) or any(
            kind in _INSIDE_COMPILED_CODE for kind in kinds
        )

    def _exchange(self, original: Callable[..., Any], p2p_op_list: Any) -> Any:
        """A pipeline's stages talk through this, which PyTorch 2.7 does not show to a function mode."""
        works, parts = original(p2p_op_list), self._parts
        if parts.recorder.is_armed and not private.is_transformed():
            with parts.recorder, self._agent.error_boundary:
                received = [each.tensor for each in p2p_op_list if each.op is torch.distributed.irecv]
                parts.tracer.provenance.shared_with_ranks(received)
        return works

    def _next_index(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        indices = original(iterator)
        if not private.is_being_compiled() and self._parts.recorder.is_armed:
            self._parts.loaders.index_drawn(iterator, indices)
        return indices

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        """A data set runs many small ops, so they are looked at only if a batch turns out to be bad."""
        parts = self._parts
        recorder, tracer = parts.recorder, parts.tracer
        if (
            private.is_being_compiled()
            or parts.is_dormant
            or parts.finder.replay
            or recorder.is_loading
            or private.blind
        ):
            return original(iterator)
        is_owner = threading.get_ident() == recorder.owner
        with recorder.loading():
            if is_owner:
                tracer.is_tracing = False
                tracer.turn(False)
            try:
                if not recorder.is_armed:
                    return original(iterator)
                return parts.loaders.fetch(iterator, partial(original, iterator), tracer if is_owner else None)
            finally:
                if is_owner:
                    parts.sync()
