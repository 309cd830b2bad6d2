"""This hooks PyTorch's classes, never the user's objects, so that models still pickle and copy."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ...agent.contract import Adapter, Agent, Job, ModelCall, Suspect, Trace
from ...agent.demand import Demand
from ...agent.stacks import current_stack, user_frame, user_stack
from ...agent.values import State
from ...schema.catalog import Line, TensorInfo
from ...tensors.dtypes import Array
from ..identity import IdentityMap
from ..layers import Nesting, OptimizerCall, call_layer, emit_labels, watch_info
from ..patches import Patches
from . import private
from .dataflow import leaves_of, target_of
from .health import HealthProbe
from .models import Models, is_keras
from .origins.finder import OriginFinder
from .origins.provenance import Provenance
from .origins.tracer import Tracer
from .tensors import Tensors, is_plain_tensor
from .trainers import optimizer_step, trainer_step
from .updates import Updates
from .values import TorchValue, overwrite

_EAGER = "torch.compile is off while the debugger is asked for something. Rounding and random draws may differ."
_SCRIPTED = "A TorchScript module runs as one piece: the modules inside it have no breakpoints."


class TorchAdapter(Adapter):
    """It is the agent's adapter for PyTorch, and the `layers.Backend` of Keras on torch."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        self.nesting = Nesting()
        self._agent = agent
        self._models = Models(agent)
        self._provenance = Provenance(self._models.weight_names.get)
        self.tracer = Tracer(agent, self.nesting, self._provenance)
        self._finder = OriginFinder(self.tracer, self._provenance, self._models.weight_names)
        self._updates = Updates(agent, self, patches, self._models, self._finder, self.tracer)
        self._tensors = Tensors(agent, self._models.weight_names)
        self._health = HealthProbe(agent, self.nesting)
        self._unscaled: IdentityMap[Any] = IdentityMap()
        self._stance: Any = None
        self._has_compiled = private.compiled_code_exists()
        self._mode_is_on = self._is_dormant = self._has_run_model = False
        self._hook(patches)
        self._sync()

    def _hook(self, patches: Patches) -> None:
        original, call, agent, nesting = torch.nn.Module.__call__, self._call_module, self._agent, self.nesting
        is_compiling, compiler_callback = torch.compiler.is_compiling, private.compiler_callback

        def __call__(module: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (nesting.depth and not ((demand := agent.demand).taps or demand.until_nan)):
                return original(module, *args, **kwargs)
            if compiler_callback() is not None or not patches.active:
                return original(module, *args, **kwargs)
            return call(original, module, args, kwargs)

        private.keep_from_compiler(__call__)
        patches.replace(torch.nn.Module, "__call__", __call__)
        patches.wrap(torch.nn.Module, "__init__", self._module_made)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.autograd, "grad", self._grad)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        patches.wrap(private.LoaderIterator, "__next__", self._next_batch)
        patches.wrap(torch, "compile", self._compile)
        patches.on_undo(self._resume_compiling)
        patches.on_undo(self._sync)
        private.keep_from_compiler(torch.autograd.backward)  # All of `Patches`' wrappers share this code.

    def apply(self, demand: Demand) -> None:
        """Turns op tracing and compilation on or off, which holds for the thread that does it."""
        tracer = self.tracer
        if demand.is_quiet and self._is_dormant:
            return
        if private.in_backward() or private.is_transformed():
            tracer.is_tracing &= demand.until_nan
            return
        if demand.until_nan and not tracer.is_tracing:
            self._finder.saw_whole_step = not self.nesting.depth and not self._has_run_model
        if not demand.until_nan:
            self._models.buffers.forget()
        tracer.is_tracing = demand.until_nan
        tracer.observer = self._health.observe if demand.samples_health else None
        on = bool(tracer.is_tracing or tracer.observer) and not tracer.is_resting
        if on or self._mode_is_on:
            private.set_mode(tracer, on)
            self._mode_is_on = on
        if _needs_eager(demand) and self._stance is None and self._has_compiled:
            self._stance = torch.compiler.set_stance("force_eager")
            self._agent.listing.notice("compile", _EAGER)
        self._is_dormant = demand.is_quiet and not (on or tracer.is_tracing or self._stance)

    def _sync(self) -> None:
        self.apply(self._agent.demand)

    def _resume_compiling(self) -> None:
        """A stop may be inside a compiled call, which raises if compilation comes back on before it returns."""
        if self._stance and not _needs_eager(self._agent.demand):
            self._stance, stance = None, self._stance
            stance.__exit__(None, None, None)
            self._agent.listing.notice("compile", "")

    def state(self) -> Iterator[State]:
        return self._models.state()

    def program_step(self, optimizer: object | None) -> int | None:
        count = trainer_step()
        return optimizer_step(optimizer) if count is None and isinstance(optimizer, torch.optim.Optimizer) else count

    def step_ended(self) -> None:
        if self._agent.demand.samples_health:
            for item in self._models.state():
                if item.kind == "weight_gradient":
                    self._agent.health.computed(item.name.removesuffix(".grad"), item.read())
        self._models.has_gradients = self._has_run_model = False
        self._finder.saw_whole_step = True
        self._resume_compiling()
        self._tensors.dataflow.clear()
        if self.tracer.is_tracing:
            self.tracer.end_step()

    def checkpoint(self) -> None:
        self._models.buffers.checkpoint()

    def restore(self) -> None:
        self._provenance.forget(self._models.buffers.restore())

    def written_weights(self) -> Sequence[Suspect]:
        return self._finder.written_weights()

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        return self._finder.first_nonfinite(suspects)

    def find_origin(self, suspect: Suspect) -> Trace:
        return self._finder.find_origin(suspect)

    def watch(self, name: str, tensor: object) -> bool:
        if not isinstance(tensor, torch.Tensor):
            return False
        if not self.is_untouchable() and is_plain_tensor(tensor) and not private.in_backward():
            self._agent.before_watch(name)
            self.emit(watch_info(self._agent, name, current_stack), tensor, ())
            self._sync()
        return True

    def _compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._has_compiled = True
            with self._agent.error_boundary:
                self._sync()
        return compiled

    def _module_made(self, original: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling() and private.compiler_callback() is None:
            self._models.module_made(module, user_stack(maker_of=module))

    def _call_module(self, original: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        agent = self._agent
        layer = self._models.layers.get(module)
        if layer is None and not is_keras(module) and not self.is_untouchable():
            with agent.error_boundary:
                layer = self._models.add(module)
                if isinstance(module, torch.jit.ScriptModule):
                    agent.listing.notice("script", _SCRIPTED)
        if layer is None or self.is_untouchable() or (not layer.is_model and agent.is_between_steps):
            return original(module, *args, **kwargs)
        if not self.nesting.depth:
            self._models.note_call(module)
        if not private.in_backward():
            if agent.demand.taps and isinstance(module, private.LossModule):
                with agent.error_boundary:
                    emit_labels(agent, self, kwargs.get("target", args[1] if len(args) > 1 else None))
            return call_layer(agent, self, layer, partial(original, module), args, kwargs, module.training)
        self.nesting.depth += 1  # Activation checkpointing computes it again: only its gradient is new.
        try:
            output = original(module, *args, **kwargs)
        finally:
            self.nesting.depth -= 1
        if agent.demand.taps and self.is_tensor(output) and not layer.is_transparent:
            with agent.error_boundary:
                self._tensors.tap_gradient(agent.listing.known(layer.name), output)
        return output

    def is_tensor(self, item: object) -> bool:
        return is_plain_tensor(item)

    def is_untouchable(self) -> bool:
        return private.is_transformed()

    def is_tapping(self) -> bool:
        return self._agent.demand.taps

    def stack(self) -> tuple[Line, ...]:
        return current_stack() if self._agent.demand.lists else ()

    def layer_changed(self) -> None:
        """The tracer reads `nesting` when it needs to."""

    def name_call(self, layer: str) -> str:
        return self._agent.name_call(layer)

    def records_gradients(self) -> bool:
        return bool(torch.is_grad_enabled())

    def model_called(self, call: ModelCall) -> None:
        agent, tracer = self._agent, self.tracer
        if agent.job is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            self._join()
        tracer.optimizer = None
        tracer.is_resting = self._provenance.expects_received = False
        agent.model_called(call)
        self._resume_compiling()
        if agent.moment.batch is None:
            self._has_run_model = True
        else:
            tracer.trim()
            self._tensors.dataflow.clear()

    def _join(self) -> None:
        job = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        timeout = "after init_process_group's timeout (by default 10 minutes with NCCL, else 30)"
        self._agent.joined(Job(job if job.strip(":") else f"parent {os.getppid()}", rank, size), timeout)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        return self._tensors.emit(info, tensor, arguments)

    def add_buffers(self, source: Callable[[], Iterable[Any]]) -> None:
        self._models.buffers.sources.append(source)

    def name_weight(self, weight: Any, name: str) -> None:
        self._models.weight_names[weight] = name

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        self._agent.listing.announce(infos)

    def device_of(self, weight: Any) -> str:
        return str(weight.device)

    def overwrite(self, weight: Any, array: Array) -> None:
        overwrite(weight, array)

    def _scale(self, original: Callable[..., Any], scaler: Any, loss: Any) -> Any:
        scaled = original(scaler, loss)
        if not torch.compiler.is_compiling() and private.compiler_callback() is None:
            self.loss_scaled(loss, scaled)
        return scaled

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        if isinstance(scaled, torch.Tensor) and scaled is not loss:
            self._unscaled[scaled] = loss

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or private.compiler_callback() is not None:
            return original(tensors, *args, **kwargs)
        if self._is_dormant and self._agent.demand.is_quiet and not (private.in_backward() or self.nesting.depth):
            return self._count_backward(original, tensors, args, kwargs)

        def gradients(losses: list[Any], _: Any) -> list[tuple[Any, Any]]:
            return [(leaf, leaf.grad) for loss in losses for leaf in leaves_of(loss)]

        self._differentiate(tensors, lambda: original(tensors, *args, **kwargs), gradients)
        return None

    def _count_backward(self, original: Callable[..., None], tensors: Any, args: Any, kwargs: Any) -> None:
        """This is all that a backward pass costs while nothing is asked for."""
        with self._agent.error_boundary:
            self._agent.backward_began()
        original(tensors, *args, **kwargs)
        self._models.has_gradients = True
        with self._agent.error_boundary:
            self._agent.backward_ended()

    def _grad(self, original: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or private.compiler_callback() is not None:
            return original(outputs, inputs, *args, **kwargs)
        if kwargs.get("create_graph") or any(args[2:3]):  # Part of a loss, such as a gradient penalty.
            return self._run_backward(lambda: original(outputs, inputs, *args, **kwargs))
        inputs = inputs if isinstance(inputs, torch.Tensor | dict) else tuple(inputs)
        weights = _listed(inputs)
        return self._differentiate(
            outputs,
            lambda: original(outputs, inputs, *args, **kwargs),
            lambda _, result: list(zip(weights, _listed(result), strict=False)),
        )

    def _run_backward(self, run: Callable[[], Any]) -> Any:
        outer = self.tracer.backward_caller
        self.tracer.backward_caller = user_frame() if self.tracer.is_tracing else None
        try:
            # On a GPU, autograd runs on a thread of its own. A checkpoint's inner backward pass starts on that one.
            may_pause = self._agent.demand.may_pause and not private.in_backward()
            with self._agent.handing_over() if may_pause else nullcontext():
                return run()
        finally:
            self.tracer.backward_caller = outer

    def _differentiate(
        self, outputs: Any, run: Callable[[], Any], gradients: Callable[[list[Any], Any], list[tuple[Any, Any]]]
    ) -> Any:
        agent = self._agent
        if private.in_backward() or self.is_untouchable() or self.nesting.depth:
            return self._run_backward(run)
        losses: list[Any] = []
        with agent.error_boundary:
            agent.backward_began()
            losses = [self._report_loss(each) for each in filter(is_plain_tensor, _listed(outputs))]
            self._provenance.expects_received = agent.job is not None
            self._sync()
        result = self._run_backward(run)
        with agent.error_boundary:
            self._models.has_gradients = True
            self._finder.backward_ended()
            self._tensors.dataflow.clear()
            if not agent.has_optimizer and (agent.demand.until_nan or agent.demand.taps):
                self._updates.check_without_optimizer(gradients(losses, result))
            agent.backward_ended()
            self._sync()
        return result

    def _report_loss(self, scaled: Any) -> Any:
        """Gives the loss as it was before any scaling."""
        agent = self._agent
        loss = scaled if (unscaled := self._unscaled.get(scaled)) is None else unscaled
        if agent.demand.taps:
            if (target := target_of(loss)) is not None:
                emit_labels(agent, self, target, only_first=True)
            self.emit(TensorInfo(agent.name_call("loss"), "loss", "loss", stack=self.stack()), loss, ())
        if agent.demand.samples_health:
            self._health.note_loss(loss)
        if agent.demand.until_nan:
            value = TorchValue(loss).raw
            agent.loss_computed(self, value)
            if agent.job and agent.only_checks and loss.grad_fn:
                # A loss can be bad while its gradients are finite, and then the other ranks would update. The factor
                # is exactly 1 for a finite loss, and else a NaN that the all-reduce takes to them all.
                loss.register_hook(lambda gradient: gradient * (value * 0 + 1))
        return loss

    def apply_gradients(self, call: OptimizerCall) -> Any:
        return self._updates.apply_for_keras(call)

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        """What leaves a data loader is an input, whatever ops made it."""
        if not self._mode_is_on or torch.compiler.is_compiling():
            return original(iterator)
        private.set_mode(self.tracer, False)
        try:
            return original(iterator)
        finally:
            self._sync()


def _needs_eager(demand: Demand) -> bool:
    return demand.until_nan or demand.may_pause or demand.has_views


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
