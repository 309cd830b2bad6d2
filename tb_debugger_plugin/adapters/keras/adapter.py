"""Hooking Keras's layers, losses and optimizers, and handing their tensors to the backend."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras

from ...agent import contract
from ...agent.contract import Agent, Batch, Gradient, KerasBackend, OptimizerCall
from ...agent.values import State, Value
from ...schema.catalog import TensorInfo
from ...schema.origin import Examples
from ..common.identity import existing, with_subclasses
from ..common.layers import emit_labels
from ..common.patches import Patches
from ..common.recursion import DEEPEST_LAYER
from ..registry import value_of
from . import private
from .attention import watch_attention
from .fit_arrays import FitArrays
from .health import MODAL_LAYERS, KerasHealth
from .loads import watch_loads
from .models import Models, is_built_in
from .variable_history import SeedHistory, VariableHistory

_TOO_DEEP = f"Layers that are nested more than {DEEPEST_LAYER} deep have no breakpoints."
_SYMBOLIC = "tbdbg.watch({!r}) was given a KerasTensor, which has no value. Call it inside a layer's call()."


class _Inside(threading.local):
    """Which of the hooked calls this thread is inside, since an optimizer or a loss may call another."""

    apply = loss = total_loss = False
    gradients: Sequence[Gradient] = ()  # An optimizer has been handed these, and has not returned yet.


class KerasAdapter(
    contract.ReadsVariables,
    contract.NamesLayers,
    contract.Restorable,
    contract.CountsUpdates,
    contract.JudgesSamples,
    contract.CompletesBatches,
    contract.FindsModels,
):
    """The agent's adapter for Keras. It names the layers and the state, which the backend runs and checks."""

    def __init__(self, agent: Agent, patches: Patches, backend: KerasBackend, seeds: SeedHistory | None = None) -> None:
        """Without `seeds`, they are among a step's arguments, as on JAX, and so are in its batch already."""
        self._agent, self._backend, self._seeds = agent, backend, seeds
        self._history = backend if isinstance(backend, VariableHistory) else None
        self._models = Models(agent, patches, backend)
        self._inside = _Inside()
        self._fit_arrays = FitArrays(agent, patches)
        self._health = KerasHealth(agent, patches, backend, self._models.known_name)
        patches.wrap(private.Operation, private.LAYER_CALL, self._call)
        patches.wrap(private.BaseOptimizer, "__init__", self._optimizer_made)
        patches.wrap(keras.losses.Loss, "__call__", self._call_loss)
        for name in private.COMPUTE_LOSS:
            patches.wrap(keras.Model, name, self._compute_loss)
        for kind in with_subclasses(private.BaseOptimizer):
            for name, around in (("apply", self._apply), ("scale_loss", self._scale_loss)):
                if name in vars(kind):
                    patches.wrap(kind, name, around)
        watch_attention(agent, patches, backend)
        watch_loads(agent, patches)
        backend.add_buffers(self._models.buffers)
        for optimizer in existing(private.BaseOptimizer):
            agent.optimizer_made(optimizer)

    def state(self) -> Iterator[State]:
        yield from self._models.state()
        # TensorFlow's adapter keeps the gradients for a fault itself. PyTorch's does so only for a breakpoint.
        if not (self._history or self._agent.demand.may_pause):
            yield from self._models.state_of_gradients(self._inside.gradients)

    def unlisted_state(self) -> Iterator[State]:
        if not self._seeds:  # On JAX, `state` has only what the steps returned, and nothing that was assigned since.
            yield from self._models.state()
        yield from self._models.unlisted_state()

    def state_before_step(self) -> Mapping[str, Value]:
        """Return what the backend remembers. PyTorch's adapter reports its copies of the buffers itself."""
        return self._history.values_before(self._models.variables()) if self._history else {}

    def settings(self) -> Mapping[str, Any]:
        return self._models.settings(self._history.name_of_plain if self._history else str)

    def complete_batch(self, batch: Batch, examples: Examples | None) -> tuple[Batch, Examples | None]:
        seeds = self._seeds.seeds_before(self._models.seeds(), batch.moment) if self._seeds else {}
        examples = examples and self._fit_arrays.with_indices(examples, batch, self._agent.moment.part + 1)
        return batch._replace(generators={**batch.generators, **seeds}), examples

    def sample_ended(self, updated: Collection[str]) -> None:
        self._health.sample_ended(updated)

    def program_step(self, optimizer: Any) -> int | None:
        return _count(optimizer.iterations) if isinstance(optimizer, private.BaseOptimizer) else None

    def names_of(self, layer: object) -> tuple[str, str] | None:
        info = self._models.info_of(layer)
        return (info.name, info.input_name) if info else (layer.name, "") if isinstance(layer, keras.Layer) else None

    def peek(self, item: Any) -> Value | str | None:
        if issubclass(type(item), keras.KerasTensor):
            return f"a symbol for {item.dtype} {list(item.shape)}"
        if not issubclass(type(item), private.Variable):
            return None
        return "not built yet" if (raw := private.backend_variable(item)) is None else value_of(raw)

    def runs_eagerly(self) -> bool:
        return not private.in_symbolic_scope()

    def entry_points(self) -> Sequence[tuple[type, str]]:
        loops = [(keras.Model, name) for name in ("fit", "evaluate", "predict", "train_on_batch")]
        return [*loops, (keras.Layer, "__call__"), (private.BaseOptimizer, "apply_gradients")]

    def watch(self, name: str, tensor: object) -> bool:
        if is_symbolic := isinstance(tensor, keras.KerasTensor):
            self._agent.listing.notice(f"watch {name}", _SYMBOLIC.format(name))
        return is_symbolic

    def _optimizer_made(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self._agent.error_boundary:
            self._agent.optimizer_made(optimizer)

    def _call(self, original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, keras.Layer):
            return self._call_op(partial(original, layer, *args, **kwargs), layer)
        info = None
        if self._backend.nesting.depth >= DEEPEST_LAYER:
            if self._agent.demand.may_pause:
                self._agent.listing.notice("deep", _TOO_DEEP)
        elif not private.is_symbolic_call(args, kwargs) and not self._backend.is_untouchable():
            with self._agent.error_boundary:
                info = self._models.layer_called(layer, with_weights=self._backend.is_tapping())
                is_model = info.is_model and not self._backend.nesting.depth
                if (is_model or isinstance(layer, MODAL_LAYERS)) and self._backend.records_gradients():
                    self._health.called_with_gradients(layer, kwargs, is_model)
        if info is None:
            return original(layer, *args, **kwargs)
        return self._backend.call_keras_layer(layer, info, partial(original, layer), args, kwargs)

    def _call_loss(self, original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        backend = self._backend
        is_real = not (private.in_symbolic_scope() or backend.is_untouchable())
        if is_real and backend.is_tapping():
            with self._agent.error_boundary:
                emit_labels(self._agent, backend, args[0] if args else kwargs.get("y_true"))
                self._health.loss_called(loss, args[1] if args[1:] else kwargs.get("y_pred"))
        # JAX's adapter would report each part of a validation's total as its `loss`.
        if self._inside.loss or not is_real or (self._inside.total_loss and not self._seeds):
            return original(loss, *args, **kwargs)
        self._inside.loss = True
        try:
            return backend.call_keras_loss(loss, partial(original, loss), args, kwargs)
        finally:
            self._inside.loss = False

    def _compute_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Report a validation batch's `loss`. A training step's is reported as it is differentiated."""
        backend, is_inner = self._backend, self._inside.total_loss
        self._inside.total_loss = True
        try:
            loss = original(*args, **kwargs)
        finally:
            self._inside.total_loss = is_inner
        if backend.is_tapping() and not (is_inner or private.in_symbolic_scope() or backend.is_untouchable()):
            with self._agent.error_boundary:
                if backend.is_tensor(loss) and not backend.records_gradients():
                    backend.emit(TensorInfo(backend.name_call("loss"), "loss", "loss", stack=backend.stack()), loss, ())
        return loss

    def _call_op(self, run: Callable[[], Any], op: Any) -> Any:
        """Run one of `keras.ops` in a functional model. It is named while it runs, for the sake of an origin in it."""
        nesting = self._backend.nesting
        if not (line := self._models.wired_at(op)) or not is_built_in(op) or self._backend.is_untouchable():
            return run()
        try:
            with nesting.at(nesting.depth, nesting.in_model, f"{nesting.layer}/{op.name}"):
                with self._agent.error_boundary:
                    self._agent.layer_wired(nesting.layer, line)
                self._backend.layer_changed()
                return run()
        finally:
            self._backend.layer_changed()

    def _scale_loss(self, original: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
        scaled = original(optimizer, loss)
        if not self._backend.is_untouchable():
            with self._agent.error_boundary:
                self._backend.loss_scaled(loss, scaled)
        return scaled

    def _apply(self, original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if self._inside.apply or private.in_symbolic_scope() or self._backend.is_untouchable():
            return original(optimizer, grads, trainable_variables)
        grads = list(grads)
        given = None if trainable_variables is None else list(trainable_variables)

        def apply(edited: list[Any]) -> Any:
            self._inside.apply = True
            try:
                return original(optimizer, edited, given)
            finally:
                self._inside.apply = False

        call = None
        with self._agent.error_boundary:
            weights = private.built_for(optimizer) if given is None else given
            if grads and len(grads) == len(weights):  # Else Keras has the error to raise.
                facts = _scale_of(optimizer), _accumulation_of(optimizer), private.rate_variable(optimizer)
                call = OptimizerCall(optimizer, self._models.gradients(optimizer, grads, weights), apply, *facts)
        if call is None:
            return apply(grads)
        self._inside.gradients = call.gradients
        try:
            return self._backend.apply_gradients(call)
        finally:
            self._inside.gradients = ()


def _scale_of(optimizer: Any) -> Callable[[], float] | None:
    """Return a reader of the loss scale, if the optimizer skips an update whose gradients overflowed."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return None
    scaler = weakref.proxy(optimizer)  # A graph's annotations keep the reader.
    return lambda: float(scaler.dynamic_scale if scaler.built else scaler.initial_scale)


def _accumulation_of(optimizer: Any) -> Callable[[], bool] | None:
    inner = private.inner_optimizer(optimizer)
    if not (batches := inner.gradient_accumulation_steps):
        return None
    counter = private.gradient_batches(inner)
    return lambda: bool(_count(counter) % batches)


def _count(counter: Any) -> int:
    return int(value_of(counter).numpy())
