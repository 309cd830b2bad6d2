"""Naming the program's modules, and listing the tensors that they and their optimizers keep."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ...agent.containers import leaves
from ...agent.contract import Agent, LayerInfo
from ...agent.stacks import user_variables
from ...agent.values import State, Value
from ...schema.catalog import Kind, Line, TensorInfo
from ...tensors.pictures import Layout
from ..common.identity import IdentityMap, NameMap, free_name
from ..common.rebuilt_models import NamedModel, RebuiltModels
from . import private
from .buffers import Buffers
from .mode import Mode
from .threads import TrainingThreads
from .trainers import trainer_step
from .values import TorchValue, is_readable, overwrite

# Wrappers, and the attribute that holds the model. Names leave it out, so they do not change with them.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "DeepSpeedEngine": "module",
    "PipelineEngine": "module",
}
_CHANNELS_FIRST = ("Conv", "Pool", "BatchNorm", "InstanceNorm", "GroupNorm", "Upsample", "Attention", "Pad")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MOST_PARTS = 1024
_SHARDED = "Some weights are sharded (FSDP, DTensor or ZeRO-3). The tab shows at most this rank's shard."
_TOO_MANY_BUFFERS = "The model has too much in its buffers to copy, so Skip update restores only some of them."


@dataclass
class _Root:
    prefix: str
    named: NamedModel[str]
    trainer: int | None = None  # This thread has last called it with gradients, if any has.


class Models:
    """Every model that the program has called. None is kept alive."""

    def __init__(self, agent: Agent, mode: Mode) -> None:
        self.layers: IdentityMap[LayerInfo] = IdentityMap()
        self.made_at: IdentityMap[tuple[Line, ...]] = IdentityMap()
        self.optimizers: IdentityMap[bool] = IdentityMap()
        self.weight_names = NameMap()
        self.unregistered: IdentityMap[bool] = IdentityMap()  # A model keeps these weights in a plain list or dict.
        self._new_weights: IdentityMap[bool] = IdentityMap()  # Run until NaN has not looked at these yet.
        self.threads = TrainingThreads(lambda: not agent.is_between_steps)
        self._mode = mode
        self.is_sharded = False
        self.why_never_replayed = ""  # An engine's state would not survive a second pass, for this reason.
        self.stateful_wrapper = ""  # This one's might not.
        # These engines and wrappers take the gradients away, of the weights that each one's function lists.
        self.gradient_takers: IdentityMap[Callable[[Any], Iterable[Any]]] = IdentityMap()
        self.has_new_weights = True
        self._agent = agent
        self._roots: IdentityMap[_Root] = IdentityMap()
        # The collector clears weak references ahead of `__del__`.
        self._until_freed: dict[tuple[int, type], _Root] = {}
        self._root_of: IdentityMap[_Root] = IdentityMap()
        self._prefixes, self._layer_names = NameMap(), NameMap()
        self._loose: IdentityMap[str] = IdentityMap()  # Weights that belong to no module.
        self._rebuilt: RebuiltModels[str] = RebuiltModels()
        self.buffers = Buffers(lambda: agent.listing.notice("buffers", _TOO_MANY_BUFFERS), self._is_elsewhere)

    def module_made(self, module: Any, line: tuple[Line, ...]) -> None:
        self.made_at[module] = line
        self._rebuilt.layer_made(module)

    def add(self, module: Any) -> LayerInfo:
        """Name a module met for the first time, and the whole model that it is part of."""
        if view := self._add_slice(module):
            return view
        root, variable = _find_root(module)
        is_model = next(root.parameters(), None) is not None
        known = self._roots.get(root) or self._roots.get(_unwrapped(root))
        if is_model and not known:
            running = [item for name, item in user_variables() if name == "self" and self._root_of.get(item)]
            paths = ((each, self._path_of(each)) for each in running)
            variable = self._claim_unregistered(root, paths) or variable
        inner = _unwrapped(root)
        structure = [type(each).__name__ for each in inner.modules()]
        earlier = self._rebuilt.predecessor(inner, variable, structure) if is_model and not known else None
        if earlier and (retired := earlier.model()) is not None:
            self._retire(retired)
        prefix = known.prefix if known else self._free_prefix(root, variable, is_model, earlier)
        if is_model:
            facts = known or _Root(prefix, self._rebuilt.add(inner, variable, structure, prefix))
            self._roots[inner], self._prefixes[inner] = facts, prefix
            self._until_freed[id(inner), type(inner)] = facts
            for part in root.modules():
                self._root_of[part] = facts
        self._name(root, prefix, prefix, is_model)
        self.buffers.add_model(root)
        if is_model:
            # A weight that has a name may be tied to another model's, and only listing them all settles its name.
            has_named = any(self.weight_names.get(weight) for weight in root.parameters())
            list(self.state() if has_named else self._state_of(inner, facts, set()))
            self.has_new_weights = True
            if not self._agent.has_optimizer and trainer_step() is not None:
                self._agent.optimizer_made(None)
            self._agent.model_added(replaces_another=earlier is not None)
        return self.layers.get(module) or self._name(module, type(module).__name__, prefix, False)

    def _unregistered_parts(self, modules: Iterable[tuple[Any, str]]) -> Iterator[tuple[str, Any]]:
        """Yield the modules and weights in their plain lists and dicts, each with the path that leads there."""
        for module, path in modules:
            for key, item in list(vars(module).items()):
                if type(item) in (list, tuple, dict) and key not in _OF_EVERY_MODULE:
                    yield from leaves(item, _is_part, _joined(path, key), most=_MOST_PARTS)

    def _claim_unregistered(self, part: Any, modules: Iterable[tuple[Any, str]]) -> str:
        """Return the path of a module or a weight that is one of those, or else an empty string."""
        path = next((path for path, each in self._unregistered_parts(modules) if each is part), "")
        for weight in () if not path else part.parameters() if isinstance(part, nn.Module) else [part]:
            self.unregistered[weight] = True
        return path

    def adopt(self, weight: Any) -> None:
        """Name a weight that a loss depends on, though no model that has been seen to run lists it."""
        modules = (each for _, each in self._unregistered_parts(self._paths()) if isinstance(each, nn.Module))
        outermost = (each for each in modules if any(weight is own for own in each.parameters()))
        owners = (each for each, _ in self.made_at.items() if any(weight is own for own in own_weights(each)))
        if (owner := next(itertools.chain(outermost, owners), None)) is not None:
            self.add(owner)
        elif path := self._claim_unregistered(weight, self._paths()):
            self._loose[weight] = path
            self.name_weight(weight, path)
        else:
            self.name_of(weight)

    def _free_prefix(self, root: Any, variable: str, is_model: bool, earlier: NamedModel[str] | None) -> str:
        """Return a model's prefix: none for the first, and for a later one its variable, unless it is a rebuild."""
        is_prefix, is_layer = self._prefixes.is_taken, self._layer_names.is_taken
        if earlier and not is_prefix(earlier.names):
            return earlier.names
        if is_model and not is_prefix(""):
            return ""
        return free_name(variable or type(root).__name__, lambda name: is_prefix(name) or (is_model and is_layer(name)))

    def _retire(self, root: Any) -> None:
        """Free a model's names. If it is ever called again, it is named like any new model."""
        facts = self._roots.get(root)
        self._roots.discard(root)
        self._prefixes.discard(root)
        for module in root.modules():
            if self._root_of.get(module) is facts:
                self.layers.discard(module)
                self._layer_names.discard(module)
                self._root_of.discard(module)
                for weight in module.parameters(recurse=False):
                    self.weight_names.discard(weight)

    def _add_slice(self, module: Any) -> LayerInfo | None:
        """Describe a slice of a `Sequential`: a new module around layers of a model, which must keep their names."""
        if not isinstance(module, nn.Sequential) or not (children := list(module.children())):
            return None
        if any(self.layers.get(child) is None for child in children):
            root, _ = _find_root(children[0])
            parts = set(map(id, root.modules()))
            if root is children[0] or id(module) in parts or not all(id(child) in parts for child in children):
                return None
            self.add(root)
        facts, first = self._root_of.get(children[0]), self.layers.get(children[0])
        if facts is None or first is None or any(self._root_of.get(child) is not facts for child in children):
            return None
        self._root_of[module] = facts
        has_weights = next(module.parameters(), None) is not None
        view = self.layers[module] = replace(first, is_transparent=True, has_weights=has_weights)
        return view

    def _name(self, module: Any, path: str, prefix: str, is_model: bool, layout: Layout = "unknown") -> LayerInfo:
        kind = type(module).__name__
        self._note_fsdp(module)
        if any(word in base.__name__ for base in type(module).__mro__ for word in _CHANNELS_FIRST):
            layout = "channels_first"
        elif list(module.parameters(recurse=False)):
            layout = "unknown"
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
        layer = self.layers[module] = LayerInfo(
            name=path or "output",
            type=kind,
            input_name=_joined(prefix, "input"),
            made_at=self.made_at.get(module) or (),
            layout=layout,
            is_model=is_model,
            is_transparent=kind in _WRAPPERS,
            has_weights=next(module.parameters(), None) is not None,
            batch_axes=_batch_axes(module),
        )
        listing, self._layer_names[module] = self._agent.listing, layer.name
        if is_model and path == prefix:
            listing.announce([TensorInfo(layer.input_name, "input", "input")])
        inner: Layout = "unknown"
        for name, child in module.named_children():
            # An activation or a dropout keeps the layout of the layer before it.
            child_path = path if name == _WRAPPERS.get(kind) else _joined(path, name)
            inner = self._name(child, child_path, prefix, is_model, inner).layout
        if is_model and not is_container and listing.known(layer.name) is None:
            listing.announce(layer.outputs())
        return layer

    def _note_fsdp(self, module: Any) -> None:
        bases = {base.__name__: base.__module__ for base in type(module).__mro__}
        if bases.keys() & {"FullyShardedDataParallel", "FSDPModule"}:
            self.note_sharded()
            if not hasattr(module, "reset_iter_state"):  # Nothing brings it back from a pass that ends part of the way.
                self.stateful_wrapper = "FSDP"
        if bases.get("FullyShardedDataParallel", "").startswith("torch."):
            self.gradient_takers[module] = private.flat_weights

    def note_sharded(self, why_never_replayed: str = "") -> None:
        self.is_sharded = True
        self.why_never_replayed = self.why_never_replayed or why_never_replayed
        self._agent.listing.notice("sharded", _SHARDED)

    def note_call(self, module: Any, records_gradients: bool) -> None:
        """Note who calls a model. One that only ever runs without gradients, as a teacher does, need not learn."""
        if known := self._root_of.entries.get(id(module)):
            root = known[1]
            if records_gradients:
                thread = root.trainer = threading.get_ident()
                if thread != self.threads.latest:
                    self.threads.took_over(thread)
            self._rebuilt.model_called(root.named)

    def _is_elsewhere(self, module: Any) -> bool:
        facts = self._root_of.get(module)
        return facts is not None and self.threads.is_elsewhere(facts.trainer)

    def add_optimizer(self, optimizer: Any) -> None:
        self.optimizers[optimizer] = True
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self.name_of(weight)  # It may belong to no module.

    def take_new_weights(self) -> list[tuple[Any, str]]:
        """Return the weights that have been named since this was last called."""
        new = [(each, name) for each, _ in self._new_weights.items() if (name := self.weight_names.get(each))]
        self._new_weights = IdentityMap()
        self.has_new_weights = False
        return new

    def name_weight(self, weight: Any, name: str) -> None:
        if (known := self.weight_names.get(weight)) is None:
            self._new_weights[weight] = self.has_new_weights = True
        if known != name:
            self.weight_names[weight] = name

    def name_of(self, weight: Any) -> str:
        if name := self.weight_names.get(weight):
            return name
        variable = next((name for name, item in user_variables() if item is weight), "weight")
        name = self._loose[weight] = free_name(variable, self.weight_names.is_taken)
        self.name_weight(weight, name)
        return name

    def state(self) -> Iterator[State]:
        seen: set[int] = set()  # A tied weight goes by its first name.
        for root, facts in self._roots.items():
            yield from self._state_of(root, facts, seen)
        for weight, name in self._loose.items():
            if id(weight) not in seen:
                seen.add(id(weight))
                yield from self._weight(
                    name, weight, LayerInfo(name, "Parameter", ""), True, not self.threads.are_several
                )
        for optimizer, _ in self.optimizers.items():
            layer = LayerInfo("", type(optimizer).__name__, "")
            for weight, slots in list(optimizer.state.items()):
                # An earlier model's optimizer may outlive it, and its state must not pass for the new one's.
                for slot, tensor in list(slots.items()) if isinstance(slots, dict) and id(weight) in seen else ():
                    if isinstance(tensor, torch.Tensor):
                        yield from self._item(f"{self.name_of(weight)}.{slot}", "optimizer", tensor, layer)

    def roots(self) -> list[tuple[Any, str]]:
        """Return each model with its prefix."""
        return [(root, facts.prefix) for root, facts in self._roots.items()]

    def is_listed(self, module: Any) -> bool:
        return id(module) in self._root_of.entries

    def released(self, module: Any) -> tuple[str, bool] | None:
        """Return the prefix of a model that is being freed, and whether it was trained."""
        facts = self._until_freed.pop((id(module), type(module)), None)
        return (facts.prefix, facts.trainer is not None) if facts else None

    def saved_names(self) -> dict[int, str]:
        """Return the name of each tensor of `state`, by its identity. Of two with one name, a stop has the later."""
        tensors = {item.name: item.read.args[0] for item in self.state() if isinstance(item.read, partial)}
        return {id(tensor): name for name, tensor in tensors.items()}

    def state_before_step(self) -> dict[str, Value]:
        """Name the buffers' snapshot. A Keras layer's are in no module's table, and are named as weights are."""
        paths = {id(private.buffers_of(module)): name for module, name in self._paths()}
        found: dict[str, Value] = {}
        for tensor, copy, table, key, _ in self.buffers.before_step():
            name = _joined(paths[id(table)], key) if id(table) in paths else self.weight_names.get(tensor)
            if name and copy is not None:
                found[name] = TorchValue(copy)
        return found

    def _paths(self) -> Iterator[tuple[Any, str]]:
        for root, facts in self._roots.items():
            for module in root.modules():
                if layer := self.layers.get(module):
                    yield module, facts.prefix if module is root else layer.name

    def _path_of(self, module: Any) -> str:
        facts, layer = self._roots.get(module), self.layers.get(module)
        return facts.prefix if facts else layer.name if layer else ""

    def _state_of(self, root: Any, facts: _Root, seen: set[int]) -> Iterator[State]:
        is_here = not self.threads.is_elsewhere(facts.trainer)
        for module in root.modules():
            if (layer := self.layers.get(module)) is None:
                continue
            path = facts.prefix if module is root else layer.name
            for name, weight in module.named_parameters(path, recurse=False):
                if id(weight) not in seen and private.is_tensor(weight):
                    seen.add(id(weight))
                    self.name_weight(weight, name)
                    yield from self._weight(name, weight, layer, facts.trainer is not None, is_here)
            for name, buffer in module.named_buffers(path, recurse=False):
                yield from self._item(name, "buffer", buffer, layer)

    def _weight(self, name: str, weight: Any, layer: LayerInfo, learns: bool, is_here: bool) -> Iterator[State]:
        """Unless the weight is trained on this thread, its gradient is not read: another may be writing it."""
        has_gradient = weight.grad is not None if is_here and weight.is_leaf else None
        for item in self._item(name, "weight", weight, layer, bool(learns or has_gradient) and weight.requires_grad):
            item.has_gradient = has_gradient
            yield item
        if weight.requires_grad and is_readable(weight):
            self.declare(f"{name}.grad", "weight_gradient", weight, layer)
            if has_gradient and self._mode.has_gradients:
                yield from self._item(f"{name}.grad", "weight_gradient", weight.grad, layer)

    def _item(self, name: str, kind: Kind, tensor: Any, layer: LayerInfo, trained: bool = False) -> Iterator[State]:
        if private.local_shard(tensor) is not tensor:
            self.note_sharded()
        if is_readable(tensor):
            self.declare(name, kind, tensor, layer)
            yield State(name, kind, partial(TorchValue, tensor), partial(overwrite, tensor), layer.name, trained)

    def declare(self, name: str, kind: Kind, tensor: Any, layer: LayerInfo) -> None:
        known = self._agent.listing.known(name)
        is_replaced = known and kind == "weight" and layer.made_at and known.stack != layer.made_at
        if known is None or is_replaced or known.shape != private.local_shard(tensor).shape:
            value = TorchValue(tensor)
            device, stack = str(tensor.device), layer.made_at
            info = TensorInfo(name, kind, layer.type, value.dtype, value.shape, (), stack, device, "kernel_out_first")
            self._agent.listing.declare(info)


def _batch_axes(module: Any) -> tuple[int, int] | None:
    """Return them. A recurrent layer's state always has the batch second, and an attention's weights first."""
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return int(not module.batch_first), int(isinstance(module, nn.RNNBase))
    return None


def _is_part(item: object) -> bool:
    return issubclass(type(item), nn.Module | nn.Parameter)


def own_weights(module: Any) -> Iterable[Any]:
    return module.parameters(recurse=False) if "_modules" in vars(module) else ()


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _unwrapped(module: Any) -> Any:
    while inner := _WRAPPERS.get(type(module).__name__):
        module = getattr(module, inner)
    return module


def parts_of(model: Any, path: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Return each module with its path, which leaves out wrappers. One that is used in two places comes twice."""
    model = _unwrapped(model)
    yield path, model
    for name, child in private.children_of(model):
        if id(_unwrapped(child)) not in (inner := (*outer, id(model))):  # A module may refer to its owner.
            yield from parts_of(child, _joined(path, name), inner)


def _find_root(module: Any) -> tuple[Any, str]:
    """Return the largest model that holds the module, and the user's name for it.

    A model's parts are often called without it, as in Lightning's `training_step`.
    """
    holders = [
        (sum(1 for _ in item.modules()), name != "self", -place, item, name)
        for place, (name, item) in enumerate(user_variables())
        if issubclass(type(item), nn.Module) and not is_keras(item) and any(each is module for each in _modules(item))
    ]
    *_, root, name = max(holders, key=lambda holder: holder[:3], default=(module, "self"))
    return root, "" if name == "self" else name


def _modules(module: Any) -> Iterator[Any]:
    """Return its modules, or none if its `__init__` has not got as far as its base class's."""
    return iter(module.modules() if "_modules" in vars(module) else ())


def is_engine(module: Any) -> bool:
    return type(module).__name__ == "DeepSpeedEngine"


def is_keras(module: object) -> bool:
    """Return whether it is a Keras layer, which on torch is a module too. The Keras adapter names and taps those."""
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(module, getattr(keras, "Layer", ()))
