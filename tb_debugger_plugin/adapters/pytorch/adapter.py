"""Hooks PyTorch's classes, never the user's objects, so that models still pickle and copy."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import structs

from ...agent.faults.election import Job
from ...agent.session import Session
from ...agent.stacks import current_stack, user_frame, user_stack
from ...agent.steps import Calls
from ...agent.values import Value
from ...schema.catalog import Line, TensorInfo
from ...tensors.dtypes import Array
from ..identity import IdentityMap
from ..layers import Gradient, Nesting, call_layer
from ..patches import Patches
from . import private
from .dataflow import Dataflow, leaves_of
from .health import Symptoms
from .models import Models, is_keras
from .origins.finder import Guard
from .origins.provenance import Taints
from .origins.tracer import Tracer
from .updates import Updates
from .values import TorchValue, is_readable, overwrite

_EAGER = "torch.compile is off while the debugger is asked for something. Rounding and random draws may differ."
_SCRIPTED = "A TorchScript module runs as one piece: the modules inside it have no breakpoints."


class TorchAdapter:
    def __init__(self, session: Session, patches: Patches) -> None:
        self.nesting = Nesting()
        self._session = session
        self._models = Models(session)
        self._taints = Taints(self._models.weight_names.get)
        self.tracer = Tracer(session, self.nesting, self._taints)
        self._guard = Guard(session, self.tracer, self._taints, self._models.weight_names)
        self._updates = Updates(session, patches, self._models, self._guard, self.tracer, self.sync)
        self._dataflow = Dataflow(self._models.weight_names)
        self._symptoms = Symptoms(session, self.nesting)
        self._unscaled: IdentityMap[Any] = IdentityMap()
        self._stance: Any = None
        self._has_compiled = private.compiled_code_exists()
        self._mode_is_on = self._is_dormant = False
        session.state_sources.append(self._models.state)
        session.at_step_end.append(self._end_step)
        self._hook(patches)
        self.sync()

    def _hook(self, patches: Patches) -> None:
        original, call, session, nesting = torch.nn.Module.__call__, self._call_module, self._session, self.nesting
        is_compiling, compiler_callback = torch.compiler.is_compiling, private.compiler_callback

        def __call__(module: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (nesting.depth and not (session.is_active or session.guard)):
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
        patches.on_undo(self.sync)
        private.keep_from_compiler(torch.autograd.backward)  # All of `Patches`' wrappers share this code.

    def sync(self) -> None:
        """Turns op tracing and compilation on or off, on the training thread, to match what is asked."""
        session, tracer = self._session, self.tracer
        is_quiet = session.is_quiet
        if is_quiet and self._is_dormant:
            return
        if private.in_backward() or private.is_transformed():
            tracer.is_tracing &= session.guard
            return
        if session.guard and not tracer.is_tracing:
            self._guard.saw_whole_step = not self.nesting.depth and not session.has_run_model
        tracer.is_tracing = session.guard
        tracer.observer = self._symptoms.observe if session.is_open and session.health.is_sampling else None
        on = bool(tracer.is_tracing or tracer.observer) and not tracer.is_resting
        if on or self._mode_is_on:
            private.set_mode(tracer, on)
            self._mode_is_on = on
        orders = session.decider.orders
        eager = session.is_open and bool(session.guard or session.may_stop or orders.live or orders.health)
        if eager and self._stance is None and self._has_compiled:
            self._stance = torch.compiler.set_stance("force_eager")
            session.reporter.notice("compile", _EAGER)
        elif self._stance and not eager:
            self._stance, stance = None, self._stance
            stance.__exit__(None, None, None)
            session.reporter.notice("compile", "")
        self._is_dormant = is_quiet and not (on or tracer.is_tracing or self._stance)

    def _compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._has_compiled = True
            with self._session.shield:
                self.sync()
        return compiled

    def _module_made(self, original: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling() and private.compiler_callback() is None:
            self._models.made_at[module] = user_stack(maker_of=module)

    def _call_module(self, original: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        session = self._session
        layer = self._models.layers.get(module)
        if layer is None and not is_keras(module) and not self.is_untouchable():
            with session.shield:
                layer = self._models.add(module)
                if isinstance(module, torch.jit.ScriptModule):
                    session.reporter.notice("script", _SCRIPTED)
        if layer is None or self.is_untouchable() or not (layer.is_model or session.started):
            return original(module, *args, **kwargs)
        if not self.nesting.depth:
            self._models.note_call(module)
        if not private.in_backward():
            return call_layer(session, self, layer, partial(original, module), args, kwargs)
        self.nesting.depth += 1  # Activation checkpointing computes it again: only its gradient is new.
        try:
            output = original(module, *args, **kwargs)
        finally:
            self.nesting.depth -= 1
        if session.is_active and self.is_tensor(output):
            with session.shield:
                self._tap_gradient(session.reporter.catalog.tensors.get(layer.name), output)
        return output

    def is_tensor(self, item: object) -> bool:
        return isinstance(item, torch.Tensor) and is_readable(item)

    def is_untouchable(self) -> bool:
        return private.is_transformed()

    def is_tapping(self) -> bool:
        return self._session.is_active

    def stack(self) -> tuple[Line, ...]:
        return current_stack() if self._session.is_listing else ()

    def layer_changed(self) -> None:
        """The tracer reads `nesting` when it needs to."""

    def calls(self) -> Calls:
        return self._session.calls

    def model_called(self) -> None:
        session = self._session
        if session.job is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            self._join()
        self._guard.check_hand_updates()
        self.tracer.optimizer = None
        self.tracer.is_resting = self._taints.expects_received = False
        if not torch.is_grad_enabled():
            self.tracer.trim()
        session.model_called(torch.is_grad_enabled(), self.sync)

    def _join(self) -> None:
        job = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        timeout = "after init_process_group's timeout (by default 10 minutes with NCCL, else 30)"
        self._session.join(Job(job if job.strip(":") else f"parent {os.getppid()}", rank, size), timeout)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        session = self._session
        known = session.reporter.catalog.tensors.get(info.name)
        if session.is_listing or known is None or known.shape is None:
            value = TorchValue(tensor)
            inputs = self._dataflow.add(info.name, tensor, arguments)
            stack, device = info.stack or (known.stack if known else ()), str(tensor.device)
            known = structs.replace(
                info, dtype=value.dtype, shape=value.shape, inputs=inputs, stack=stack, device=device
            )
            session.reporter.declare(known)
            if tensor.grad_fn and info.kind != "loss":
                session.reporter.declare(structs.replace(known, name=f"{info.name}.grad", kind="gradient", inputs=()))
        if session.wants(info.name):
            key = private.storage_key(tensor) if info.kind == "activation" and tensor.layout == torch.strided else None
            tensor = self._tap(info.name, tensor, key, editable=info.kind in ("input", "activation"))
        self._tap_gradient(known, tensor)
        return tensor

    def _tap(self, name: str, tensor: Any, key: int | None, editable: bool) -> Any:
        """Gives the tensor to go on with."""
        result = [tensor]

        def write(array: Array) -> Value:
            edited = tensor.clone()  # Gradients flow through it, and what the tensor aliases stays as it is.
            overwrite(edited, array)
            result[0] = edited
            return TorchValue(edited).snapshot()

        self._session.tap(name, TorchValue(tensor), key, write if editable else None)
        if self._session.guard != self.tracer.is_tracing:
            self.sync()
        return result[0]

    def _tap_gradient(self, info: TensorInfo | None, tensor: Any) -> None:
        session = self._session
        if info is None or tensor.grad_fn is None or info.kind == "loss":
            return
        name = f"{info.name}.grad"
        # While a stop is possible, a breakpoint may yet be set on it.
        if not (session.may_stop or name in session.live.wanted):
            return
        if name not in session.reporter.catalog.tensors:
            session.reporter.declare(structs.replace(info, name=name, kind="gradient", inputs=()))

        def hook(gradient: Any) -> Any:
            if session.is_active and self.is_tensor(gradient) and not self.is_untouchable() and session.wants(name):
                with session.shield:
                    return self._tap(name, gradient, None, editable=True)
            return None

        tensor.register_hook(hook)

    def watch(self, name: str, tensor: object) -> bool:
        """Whether it was this adapter's to watch."""
        if not isinstance(tensor, torch.Tensor):
            return False
        if not self.is_untouchable() and self.is_tensor(tensor) and not private.in_backward():
            self._session.before_watch(name)
            self.emit(self._session.watch_info(name, current_stack), tensor, ())
            self.sync()
        return True

    def name_weight(self, weight: Any, name: str) -> None:
        self._models.weight_names[weight] = name

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        self._session.reporter.announce(infos)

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
        if self._is_dormant and self._session.is_quiet and self._session.started:
            self._models.has_gradients = True
            self._session.calls.reset()
            return original(tensors, *args, **kwargs)

        def gradients(losses: list[Any], _: Any) -> list[tuple[Any, Any]]:
            return [(leaf, leaf.grad) for loss in losses for leaf in leaves_of(loss)]

        self._differentiate(tensors, lambda: original(tensors, *args, **kwargs), gradients)
        return None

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
            return run()
        finally:
            self.tracer.backward_caller = outer

    def _differentiate(
        self, outputs: Any, run: Callable[[], Any], gradients: Callable[[list[Any], Any], list[tuple[Any, Any]]]
    ) -> Any:
        session = self._session
        if private.in_backward() or self.is_untouchable() or self.nesting.depth:
            return self._run_backward(run)
        losses: list[Any] = []
        with session.shield:
            session.begin_step()
            for each in filter(self.is_tensor, _listed(outputs)):
                unscaled = self._unscaled.get(each)
                losses.append(each if unscaled is None else unscaled)
                self._note_loss(losses[-1])
            self._taints.expects_received = session.job is not None
            self.sync()
        result = self._run_backward(run)
        with session.shield:
            self._models.has_gradients = True
            self._guard.note_backward_ended()
            self._dataflow.clear()
            session.calls.reset()
            if not session.clock.has_optimizer and (session.guard or session.is_active):
                self._updates.check_without_optimizer(gradients(losses, result))
            session.differentiated()
            self.sync()
        return result

    def _note_loss(self, loss: Any) -> None:
        session = self._session
        if session.is_active:
            self.emit(TensorInfo(session.calls.name("loss"), "loss", "loss", stack=self.stack()), loss, ())
        if session.health.is_sampling:
            self._symptoms.note_loss(loss)
        if session.guard:
            self._guard.note_loss(loss)

    def apply_gradients(
        self, optimizer: Any, gradients: list[Gradient], scale: Any, apply: Callable[[list[Any]], Any]
    ) -> Any:
        skip = False
        with self._session.shield:
            skip = self._updates.check(optimizer, gradients, scale)
        result = None if skip else apply([each.gradient for each in gradients])
        with self._session.shield:
            self._updates.finish(optimizer, lambda: gradients)
        return result

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        """What leaves a data loader is an input, whatever ops made it."""
        if not self._mode_is_on or torch.compiler.is_compiling():
            return original(iterator)
        private.set_mode(self.tracer, False)
        try:
            return original(iterator)
        finally:
            self.sync()

    def _end_step(self) -> None:
        self._guard.before_update([])
        if self._session.health.is_sampling:
            for item in self._models.state():
                if item.kind == "weight_gradient":
                    self._session.health.computed(item.name.removesuffix(".grad"), item.read())
        self._models.has_gradients, self._guard.saw_whole_step = False, True
        self._dataflow.clear()
        if self.tracer.is_tracing:
            self.tracer.end_step()


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
