"""Naming Keras's layers, and listing the variables that they and their optimizers keep."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
from msgspec import structs

from ...agent.contract import Agent, Gradient, KerasBackend, LayerInfo
from ...agent.sources import name_of
from ...agent.stacks import current_stack, user_stack, user_variables
from ...agent.values import State
from ...schema.catalog import Kind, Line, TensorInfo
from ...tensors.pictures import Layout
from ..common.identity import IdentityMap, NameMap, free_name
from ..common.patches import Patches
from ..common.rebuilt_models import NamedModel, RebuiltModels
from ..registry import value_of
from . import private
from .seeds import GLOBAL_SEED, seeds_in
from .variables import KerasVariables, has_value

_SEQUENTIAL = name_of(inspect.getfile(keras.Sequential))
_REBUILT = "{} is a rebuilt model. Its layers go by the earlier one's names, so breakpoints carry on."


class Models:
    """Every model that the program has called, with the names of its layers and weights. None is kept alive."""

    def __init__(self, agent: Agent, patches: Patches, backend: KerasBackend) -> None:
        self._agent, self._backend = agent, backend
        self._rebuilt: RebuiltModels[list[LayerInfo]] = RebuiltModels()
        self._named: IdentityMap[NamedModel[list[LayerInfo]]] = IdentityMap()
        self._layers: IdentityMap[LayerInfo] = IdentityMap()
        self._layer_names = NameMap()
        self._made_at: IdentityMap[tuple[Line, ...]] = IdentityMap()
        self._wired_at: IdentityMap[tuple[Line, ...]] = IdentityMap()
        self._weight_names = NameMap()
        self._loose: IdentityMap[str] = IdentityMap()  # Weights of no layer that has been called.
        self._learning: IdentityMap[bool] = IdentityMap()  # Layers of a model that an optimizer has updated.
        self._optimizers = NameMap()
        self._trained: IdentityMap[list[Any]] = IdentityMap()  # Each optimizer was first given these weights.
        self._models = 0
        self._lives = KerasVariables(agent, patches, backend.is_untouchable)
        self.info_of = self._layers.get
        self.wired_at = self._wired_at.get
        self.known_name = self._weight_names.get
        patches.wrap(keras.Layer, "__init__", self._layer_made)
        patches.wrap(private.Node, "__init__", self._layer_wired)

    def _layer_made(self, original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        with self._agent.error_boundary:
            self._made_at[layer] = user_stack(maker_of=layer)
            self._rebuilt.layer_made(layer)

    def _layer_wired(self, original: Callable[..., None], node: Any, *args: Any, **kwargs: Any) -> None:
        """Note the line that calls a layer of a functional model, unless Sequential does that."""
        original(node, *args, **kwargs)
        with self._agent.error_boundary:
            callers = itertools.takewhile(lambda line: line.library, reversed(current_stack()))
            if not any(line.file == _SEQUENTIAL for line in callers):
                self._wired_at[node.operation] = user_stack()

    def layer_called(self, layer: Any, with_weights: bool) -> LayerInfo:
        """Describe a layer. If it is met for the first time, name it and every layer inside it."""
        info = self._layers.get(layer) or self._add_model(layer)
        if named := self._named.get(layer):
            self._rebuilt.model_called(named)
        if not with_weights:
            return info
        return replace(info, weights=tuple(self._name_weight(each, info.name) for each in private.own_weights(layer)))

    def _add_model(self, model: Any) -> LayerInfo:
        is_model = isinstance(model, keras.Model) or bool(model.weights)
        variable = next((name for name, item in user_variables() if item is model and name != "self"), "")
        layers = list(private.with_inner_layers(model))
        structure = [type(layer).__name__ for layer in layers]
        earlier = self._rebuilt.predecessor(model, variable, structure) if is_model else None
        input_name = earlier.names[0].input_name if earlier else f"{model.name}/input" if self._models else "input"
        self._models += is_model
        if earlier and (retired := earlier.model()) is not None:
            self._retire(retired, kept=set(map(id, layers)))
        inherited = self._inherited_names(layers, earlier.names) if earlier and earlier.structure == structure else {}
        info = self._add(model, "", input_name, is_model, "channels_last", inherited)
        if is_model:
            names = [known for layer in layers if (known := self._layers.get(layer))]
            self._named[model] = self._rebuilt.add(model, variable, structure, names)
            self._backend.announce([TensorInfo(input_name, "input", "input"), *self._outputs(model)])
            for layer in layers:
                list(self._state_of(layer))
            self._backend.add_buffers(self.buffers)
            self._agent.model_added(replaces_another=earlier is not None)
        return info

    def _retire(self, model: Any, kept: set[int]) -> None:
        """Forget a model that was rebuilt, except for its `kept` layers. If it comes back, it is named anew."""
        for layer in private.with_inner_layers(model):
            if id(layer) not in kept:
                self._layers.discard(layer)
                self._layer_names.discard(layer)
                for weight in private.own_weights(layer):
                    self._weight_names.discard(weight)
        self._optimizers.discard(getattr(model, "optimizer", None))

    def _inherited_names(self, layers: list[Any], earlier: list[LayerInfo]) -> dict[int, str]:
        """Return the earlier names. Keras would say `dense_2` for `dense`, which no breakpoint would follow."""
        renamed = {
            id(layer): info.name
            for layer, info in zip(layers, earlier, strict=True)
            if _unnumbered(layer.name) == _unnumbered(info.name.rpartition("/")[2])
        }
        if any(not renamed.get(id(layer), layer.name).endswith(layer.name) for layer in layers):
            self._agent.listing.notice("rebuilt", _REBUILT.format(layers[0].name))
        return renamed

    def _add(
        self, layer: Any, parent: str, input_name: str, is_model: bool, layout: Layout, inherited: dict[int, str]
    ) -> LayerInfo:
        own_name = layer.path or (f"{parent}/{layer.name}" if parent else layer.name)
        name = self._layer_names[layer] = free_name(inherited.get(id(layer), own_name), self._layer_names.is_taken)
        if data_format := getattr(layer, "data_format", None):
            layout = "channels_first" if data_format == "channels_first" else "channels_last"
        elif isinstance(layer, keras.layers.Softmax) or "Attention" in type(layer).__name__:
            layout = "channels_first"  # One tile per head.
        elif private.own_weights(layer):
            layout = "channels_last"
        made_at = self._wired_at.get(layer) or self._made_at.get(layer) or ()
        wired_at = self._wired_at.get(layer) or self._agent.wired_at.get(parent, ())
        self._agent.layer_wired(name, wired_at if is_built_in(layer) else ())
        info = LayerInfo(name, type(layer).__name__, input_name, made_at, layout, (), is_model)
        info = self._layers[layer] = replace(info, takes_training=private.takes_training(layer))
        inner: Layout = "channels_first" if keras.config.image_data_format() == "channels_first" else "channels_last"
        for child in private.children(layer):
            if self._layers.get(child) is None:
                inner = self._add(child, name, f"{child.name}/input", is_model, inner, inherited).layout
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
            name = self._weight_names[weight] = free_name(name, self._weight_names.is_taken)
            if layer is None:
                self._loose[weight] = name
        if (variable := private.backend_variable(weight)) is not None:
            self._backend.name_weight(variable, name)
        return name

    def buffers(self) -> Iterator[Any]:
        """Return what a forward pass changes: moving statistics, metrics and the states of seed generators."""
        variables = [each for model, _ in self._named.items() for each in getattr(model, "metrics_variables", ())]
        for layer, _ in self._layers.items():
            variables += [each for each in private.own_weights(layer) if layer.trainable and not each.trainable]
            variables += private.seed_states(layer)
        variables += private.global_seed_states()
        return (raw for each in variables if (raw := private.backend_variable(each)) is not None)

    def state(self) -> Iterator[State]:
        for layer, _ in self._layers.items():
            yield from self._state_of(layer)
        for weight, name in self._loose.items():
            yield from self._item(name, "weight", weight, LayerInfo(name, "Variable", ""), weight.trainable)
        for optimizer, prefix in self._optimizers.items():
            for name, slot in _slots(optimizer, prefix).items():
                yield from self._item(name, "optimizer", slot, LayerInfo("", type(optimizer).__name__, ""), False)

    def unlisted_state(self) -> Iterator[State]:
        return self._lives.unlisted(self._weight_names.get)

    def variables(self) -> dict[str, Any]:
        """Return the backend's variable behind each item of `state`."""
        named = {name: weight for weight, name in self._weight_names.items()}
        for optimizer, prefix in self._optimizers.items():
            named |= _slots(optimizer, prefix)
        return {name: raw for name, each in named.items() if (raw := private.backend_variable(each)) is not None}

    def roles(self) -> dict[int, tuple[str, Kind | None]]:
        """Return the name and the kind of each variable, by its id. A random generator's state has no kind."""
        roles: dict[int, tuple[str, Kind | None]] = {id(each): (name, None) for name, each in self.seeds().items()}
        for layer, info in self._layers.items():
            for each in private.own_weights(layer):
                roles[id(each)] = self._name_weight(each, info.name), _kind_of(each, layer)
        for optimizer, prefix in self._optimizers.items():
            roles |= {id(each): (name, "optimizer") for name, each in _slots(optimizer, prefix).items()}
        return roles

    def _met(self) -> list[Any]:
        """Return the layers that were called, and the models around them that only train those, as a GAN's does."""
        outer = (each for each, _ in self._made_at.items() if isinstance(each, keras.Model) and not self.info_of(each))
        around = [each for each in outer if any(map(self._named.get, private.with_inner_layers(each)))]
        return [*(layer for layer, _ in self._layers.items()), *around]

    def seeds(self) -> dict[str, Any]:
        """Return the state variable of each random generator, under the name that a saved stop has for it."""
        states = {id(each): each for layer in self._met() for each in seeds_in(layer)}
        named = {f"{GLOBAL_SEED}.{place}": each for place, each in enumerate(states.values())}
        return named | dict(zip([GLOBAL_SEED], private.global_seed_states(), strict=False))

    def settings(self, name_of_plain: Callable[[Any], str]) -> dict[str, Any]:
        """Describe the models and optimizers for `restoring`."""
        seeds = {id(each): name for name, each in self.seeds().items()}
        models = []
        for layer in self._met():
            info = self._layers.get(layer)
            weights = [self._weight_names.get(each) for each in layer.weights]
            if (isinstance(layer, keras.Model) or self._named.get(layer)) and weights and all(weights):
                own_seeds = [seeds.get(id(each), "") for each in seeds_in(layer)]
                models.append({"name": info.name if info else layer.name, "weights": weights, "seeds": own_seeds})
        optimizers = [
            {
                "type": type(optimizer).__name__,
                "is_built": optimizer.built,
                "variables": list(_slots(optimizer, prefix)),
                "weights": [
                    self._name_weight(each, None) if isinstance(each, keras.Variable) else name_of_plain(each)
                    for each in private.built_for(optimizer) or self._trained.get(optimizer) or ()
                ],
            }
            for optimizer, prefix in self._optimizers.items()
        ]
        return {"keras.models": models, "keras.optimizers": optimizers} if models or optimizers else {}

    def _state_of(self, layer: Any) -> Iterator[State]:
        if (info := self._layers.get(layer)) is None:
            return
        for weight in private.own_weights(layer):
            trained = weight.trainable and bool(self._learning.get(layer))
            yield from self._item(self._name_weight(weight, info.name), _kind_of(weight, layer), weight, info, trained)

    def _item(self, name: str, kind: Kind, variable: Any, layer: LayerInfo, trained: bool) -> Iterator[State]:
        if not has_value(variable):
            return
        raw, shape = private.backend_variable(variable), tuple(variable.shape)
        if (known := self._agent.listing.known(name)) is None or known.shape != shape:
            at = self._backend.device_of(raw)
            info = TensorInfo(name, kind, layer.type, variable.dtype, shape, (), layer.made_at, at, "kernel_out_last")
            self._agent.listing.declare(info)
        state = State(name, kind, partial(value_of, raw), partial(self._backend.overwrite, raw), layer.name, trained)
        yield state if kind == "optimizer" else self._lives.listed(variable, state)

    def gradients(self, optimizer: Any, grads: list[Any], weights: list[Any]) -> list[Gradient]:
        if self._optimizers.get(optimizer) is None:
            self._optimizers[optimizer] = free_name(optimizer.name, self._optimizers.is_taken)
            self._trained[optimizer] = weights
            list(self.state())  # Names the weights of layers that were built late.
            updated = set(map(id, weights))  # A model that no optimizer touches, as a teacher, need not learn.
            for layer, _ in self._layers.items():
                if not self._learning.get(layer) and not updated.isdisjoint(map(id, layer.weights)):
                    for inner in private.with_inner_layers(layer):
                        self._learning[inner] = True
        return [
            Gradient(self._name_weight(weight, None), private.backend_variable(weight), gradient)
            if isinstance(weight, keras.Variable)
            else Gradient("", weight, gradient)
            for weight, gradient in zip(weights, grads, strict=True)
        ]

    def state_of_gradients(self, gradients: Sequence[Gradient]) -> Iterator[State]:
        for each in gradients:
            if each.name and self._backend.is_tensor(each.gradient):
                name = f"{each.name}.grad"
                weight = self._agent.listing.known(each.name)
                if weight and not self._agent.listing.known(name):
                    info = structs.replace(weight, name=name, kind="weight_gradient", op="gradient")
                    self._agent.listing.declare(info)
                yield State(name, "weight_gradient", partial(value_of, each.gradient))


def _kind_of(weight: Any, layer: Any) -> Kind:
    """Return `buffer` for moving statistics. A frozen layer's kernel is still a weight."""
    return "buffer" if not weight.trainable and layer.trainable else "weight"


def _slots(optimizer: Any, prefix: str) -> dict[str, Any]:
    """Name the optimizer's variables. A loss scaler has a counter and a rate beside those of the one that it wraps."""
    slots: dict[str, Any] = {}
    for slot in optimizer.variables:
        slots[free_name(f"{prefix}/{slot.path.rpartition('/')[2]}", slots.__contains__)] = slot
    return slots


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def is_built_in(op: Any) -> bool:
    parts = type(op), getattr(op, "activation", None) or type(op)
    holds_users_code = isinstance(op, keras.Model | keras.layers.Lambda)
    return not holds_users_code and all(str(getattr(each, "__module__", "")).startswith("keras.") for each in parts)
