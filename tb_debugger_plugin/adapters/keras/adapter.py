"""Hooks Keras's layers and optimizers, and hands their tensors to the adapter of the backend."""

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from ...agent.session import Session
from ...agent.stacks import current_stack, user_stack
from ...agent.values import State, Value
from ...schema.catalog import Kind, Line, TensorInfo
from ...tensors.pictures import Layout
from ..identity import IdentityMap, any_exists, unique
from ..layers import Backend, Gradient, LayerInfo, call_layer
from ..patches import Patches
from . import private


class _Applying(threading.local):
    now = False


class KerasAdapter:
    def __init__(self, session: Session, patches: Patches, backend: Backend, value_of: Callable[[Any], Value]) -> None:
        self._session, self._backend, self._value_of = session, backend, value_of
        self._layers: IdentityMap[LayerInfo] = IdentityMap()
        self._made_at: IdentityMap[tuple[Line, ...]] = IdentityMap()
        self._wired_at: IdentityMap[tuple[Line, ...]] = IdentityMap()
        self._weight_names: IdentityMap[str] = IdentityMap()
        self._loose: IdentityMap[str] = IdentityMap()  # Weights of no layer that has been called.
        self._learning: IdentityMap[bool] = IdentityMap()  # Layers of a model that an optimizer has updated.
        self._optimizers: IdentityMap[str] = IdentityMap()
        self._applying = _Applying()
        self._models = 0
        patches.wrap(private.Operation, private.LAYER_CALL, self._call)
        patches.wrap(keras.Layer, "__init__", self._layer_made)
        patches.wrap(private.Node, "__init__", self._layer_wired)
        patches.wrap(private.BaseOptimizer, "__init__", self._optimizer_made)
        for kind in _with_subclasses(private.BaseOptimizer):
            for name, around in (("apply", self._apply), ("scale_loss", self._scale_loss)):
                if name in vars(kind):
                    patches.wrap(kind, name, around)
        session.state_sources.append(self._state)
        if any_exists(private.BaseOptimizer):
            session.optimizer_made()

    def _layer_made(self, original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        self._made_at[layer] = user_stack(maker_of=layer)

    def _layer_wired(self, original: Callable[..., None], node: Any, *args: Any, **kwargs: Any) -> None:
        """A functional model's line is the one that calls the layer, unless Sequential does that."""
        original(node, *args, **kwargs)
        callers = itertools.takewhile(lambda line: line.library, reversed(current_stack()))
        if not any(line.file.endswith("sequential.py") for line in callers):
            self._wired_at[node.operation] = user_stack()

    def _optimizer_made(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._session.optimizer_made()

    def _call(self, original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, keras.Layer):
            return self._call_op(partial(original, layer, *args, **kwargs), layer)
        info = None
        if not private.is_symbolic_call(args, kwargs) and not self._backend.is_untouchable():
            with self._session.shield:
                info = self._layers.get(layer) or self._add_model(layer)
                if self._backend.is_tapping():
                    names = tuple(self._name_weight(weight, info.name) for weight in private.own_weights(layer))
                    info = replace(info, weights=names)
        if info is None:
            return original(layer, *args, **kwargs)
        return call_layer(self._session, self._backend, info, partial(original, layer), args, kwargs)

    def _call_op(self, run: Callable[[], Any], op: Any) -> Any:
        """One of `keras.ops` in a functional model. It is named while it runs, for the sake of an origin in it."""
        nesting = self._backend.nesting
        if not (line := self._wired_at.get(op)) or not _is_built_in(op) or self._backend.is_untouchable():
            return run()
        outer, nesting.layer = nesting.layer, f"{nesting.layer}/{op.name}"
        self._session.wired_at[nesting.layer] = line
        self._backend.layer_changed()
        try:
            return run()
        finally:
            nesting.layer = outer
            self._backend.layer_changed()

    def _add_model(self, model: Any) -> LayerInfo:
        is_model = isinstance(model, keras.Model) or bool(model.weights)
        input_name = f"{model.name}/input" if self._models else "input"
        self._models += is_model
        taken = {info.name for _, info in self._layers.items()}
        info = self._add(model, "", input_name, is_model, taken, "channels_last")
        if is_model:
            self._session.list_again()
            self._backend.announce([TensorInfo(input_name, "input", "input"), *self._outputs(model)])
            list(self._state())
        return info

    def _add(
        self, layer: Any, parent: str, input_name: str, is_model: bool, taken: set[str], layout: Layout
    ) -> LayerInfo:
        name = unique(layer.path or (f"{parent}/{layer.name}" if parent else layer.name), taken)
        taken.add(name)
        if data_format := getattr(layer, "data_format", None):
            layout = "channels_first" if data_format == "channels_first" else "channels_last"
        elif isinstance(layer, keras.layers.Softmax) or "Attention" in type(layer).__name__:
            layout = "channels_first"  # One tile per head.
        elif private.own_weights(layer):
            layout = "channels_last"
        made_at = self._wired_at.get(layer) or self._made_at.get(layer) or ()
        wired_at = self._wired_at.get(layer) or self._session.wired_at.get(parent, ())
        self._session.wired_at[name] = wired_at if _is_built_in(layer) else ()
        info = self._layers[layer] = LayerInfo(name, type(layer).__name__, input_name, made_at, layout, (), is_model)
        inner: Layout = "channels_first" if keras.config.image_data_format() == "channels_first" else "channels_last"
        for child in private.children(layer):
            if self._layers.get(child) is None:
                own_input = f"{child.name}/input"
                inner = self._add(child, name, own_input, is_model, taken, inner).layout
        return info

    def _outputs(self, layer: Any) -> Iterator[TensorInfo]:
        for child in private.children(layer):
            yield from self._outputs(child)
        if (info := self._layers.get(layer)) and not isinstance(layer, keras.layers.InputLayer):
            yield from info.outputs()

    def _name_weight(self, weight: Any, layer: str | None) -> str:
        name = self._weight_names.get(weight)
        if name is None:
            name = f"{layer}/{weight.name}" if layer else weight.path
            name = self._weight_names[weight] = unique(name, {each for _, each in self._weight_names.items()})
            if layer is None:
                self._loose[weight] = name
        if (variable := private.backend_variable(weight)) is not None:
            self._backend.name_weight(variable, name)
        return name

    def _state(self) -> Iterator[State]:
        for layer, info in self._layers.items():
            for weight in private.own_weights(layer):
                # Moving statistics are buffers. A frozen layer's kernel is still a weight.
                kind: Kind = "buffer" if not weight.trainable and layer.trainable else "weight"
                trained = weight.trainable and bool(self._learning.get(layer))
                yield from self._item(self._name_weight(weight, info.name), kind, weight, info, trained)
        for weight, name in self._loose.items():
            yield from self._item(name, "weight", weight, LayerInfo(name, "Variable", ""), weight.trainable)
        for optimizer, prefix in self._optimizers.items():
            for slot in optimizer.variables:
                name = f"{prefix}/{slot.path.rpartition('/')[2]}"
                yield from self._item(name, "optimizer", slot, LayerInfo("", type(optimizer).__name__, ""), False)

    def _item(self, name: str, kind: Kind, variable: Any, layer: LayerInfo, trained: bool) -> Iterator[State]:
        if (raw := private.backend_variable(variable)) is None:
            return
        reporter = self._session.reporter
        if name not in reporter.catalog.tensors:
            shape, device = tuple(variable.shape), self._backend.device_of(raw)
            info = TensorInfo(
                name, kind, layer.type, variable.dtype, shape, (), layer.made_at, device, "kernel_out_last"
            )
            reporter.declare(info)
        yield State(
            name, kind, partial(self._value_of, raw), partial(self._backend.overwrite, raw), layer.name, trained
        )

    def _scale_loss(self, original: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
        scaled = original(optimizer, loss)
        if not self._backend.is_untouchable():
            self._backend.loss_scaled(loss, scaled)
        return scaled

    def _apply(self, original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if self._applying.now or private.in_symbolic_scope() or self._backend.is_untouchable():
            return original(optimizer, grads, trainable_variables)
        grads = list(grads)
        weights = private.built_for(optimizer) if trainable_variables is None else list(trainable_variables)
        gradients = None
        with self._session.shield:
            if len(grads) == len(weights):  # Else Keras has the error to raise.
                gradients = self._gradients(optimizer, grads, weights)

        def apply(edited: list[Any]) -> Any:
            self._applying.now = True
            try:
                return original(optimizer, edited, None if trainable_variables is None else weights)
            finally:
                self._applying.now = False

        return (
            self._backend.apply_gradients(optimizer, gradients, _scale_of(optimizer), apply)
            if gradients
            else apply(grads)
        )

    def _gradients(self, optimizer: Any, grads: list[Any], weights: list[Any]) -> list[Gradient]:
        if self._optimizers.get(optimizer) is None:
            self._optimizers[optimizer] = unique(optimizer.name, {name for _, name in self._optimizers.items()})
            list(self._state())  # Names the weights of layers that were built late.
            self._note_learning({id(weight) for weight in weights})
        return [
            Gradient(self._name_weight(weight, None), private.backend_variable(weight), gradient)
            if isinstance(weight, keras.Variable)
            else Gradient("", weight, gradient)
            for weight, gradient in zip(weights, grads, strict=True)
        ]

    def _note_learning(self, updated: set[int]) -> None:
        """A model that no optimizer touches, such as a teacher, is not expected to learn."""

        def mark(layer: Any) -> None:
            self._learning[layer] = True
            for child in private.children(layer):
                mark(child)

        for layer, _ in self._layers.items():
            if not self._learning.get(layer) and any(id(weight) in updated for weight in layer.weights):
                mark(layer)


def _scale_of(optimizer: Any) -> Callable[[], float] | None:
    """For an optimizer that skips an update whose gradients overflowed: reads its loss scale."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return None
    return lambda: float(optimizer.dynamic_scale if optimizer.built else optimizer.initial_scale)


def _is_built_in(op: Any) -> bool:
    parts = type(op), getattr(op, "activation", None) or type(op)
    holds_users_code = isinstance(op, keras.Model | keras.layers.Lambda)
    return not holds_users_code and all(str(getattr(each, "__module__", "")).startswith("keras.") for each in parts)


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))
