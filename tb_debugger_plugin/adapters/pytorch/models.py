"""The program's modules and optimizers: their names, and the tensors that they keep."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from ...agent.session import Session
from ...agent.stacks import is_users
from ...agent.values import State
from ...schema.catalog import Kind, Line, TensorInfo
from ...tensors.pictures import Layout
from ..identity import IdentityMap, unique
from ..layers import LayerInfo
from . import private
from .values import TorchValue, is_readable, overwrite

# Wrappers, and the attribute that holds the model. Names leave it out, so they do not change with them.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}
_CHANNELS_FIRST = ("Conv", "Pool", "BatchNorm", "InstanceNorm", "GroupNorm", "Upsample", "Attention", "Pad")
_SHARDED = "Some weights are sharded (FSDP or DTensor). The debugger sees only this rank's shard, and no op on them."


@dataclass
class _Root:
    prefix: str
    records_gradients: bool = False


class Models:
    def __init__(self, session: Session) -> None:
        self.layers: IdentityMap[LayerInfo] = IdentityMap()
        self.made_at: IdentityMap[tuple[Line, ...]] = IdentityMap()
        self.optimizers: IdentityMap[bool] = IdentityMap()
        self.weight_names: IdentityMap[str] = IdentityMap()
        self.has_gradients = False  # Whether `.grad` is of this step.
        self._session = session
        self._roots: IdentityMap[_Root] = IdentityMap()
        self._root_of: IdentityMap[_Root] = IdentityMap()
        self._loose: IdentityMap[str] = IdentityMap()  # Weights that belong to no module.

    def add(self, module: Any) -> LayerInfo:
        """Names a module met for the first time, and the whole model that it is part of."""
        root, variable = _find_root(module)
        is_model = next(root.parameters(), None) is not None
        taken = {each.prefix for _, each in self._roots.items()}
        if known := self._roots.get(root) or self._roots.get(_unwrapped(root)):
            prefix = known.prefix
        elif is_model and "" not in taken:
            prefix = ""
        else:
            tops = {layer.name for _, layer in self.layers.items()} if is_model else set()
            prefix = unique(variable or type(root).__name__, taken | tops)
        if is_model:
            facts = self._roots[_unwrapped(root)] = known or _Root(prefix)
            for part in root.modules():
                self._root_of[part] = facts
            self._session.list_again()
        self._name(root, prefix, prefix, is_model)
        if is_model:
            list(self.state())
        return self.layers.get(module) or self._name(module, type(module).__name__, prefix, False)

    def _name(self, module: Any, path: str, prefix: str, is_model: bool, layout: Layout = "unknown") -> LayerInfo:
        kind = type(module).__name__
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
        )
        reporter = self._session.reporter
        if is_model and path == prefix and layer.input_name not in reporter.catalog.tensors:
            reporter.declare(TensorInfo(layer.input_name, "input", "input"))
        inner: Layout = "unknown"
        for name, child in module.named_children():
            # An activation or a dropout keeps the layout of the layer before it.
            child_path = path if name == _WRAPPERS.get(kind) else _joined(path, name)
            inner = self._name(child, child_path, prefix, is_model, inner).layout
        if is_model and not is_container and layer.name not in reporter.catalog.tensors:
            reporter.announce(layer.outputs())
        return layer

    def note_call(self, module: Any) -> None:
        """A model that only ever runs without gradients, such as a teacher, is not expected to learn."""
        if torch.is_grad_enabled() and (root := self._root_of.get(module)):
            root.records_gradients = True

    def name_of(self, weight: Any) -> str:
        if name := self.weight_names.get(weight):
            return name
        variable = next((name for name, item in _variables() if item is weight), "weight")
        name = unique(variable, {name for _, name in self.weight_names.items()})
        self.weight_names[weight] = self._loose[weight] = name
        return name

    def state(self) -> Iterator[State]:
        seen: set[int] = set()  # A tied weight goes by its first name.
        for root, facts in self._roots.items():
            for module in root.modules():
                if (layer := self.layers.get(module)) is None:
                    continue
                path = facts.prefix if module is root else layer.name
                for name, weight in module.named_parameters(path, recurse=False):
                    if id(weight) not in seen:
                        seen.add(id(weight))
                        self.weight_names[weight] = name
                        yield from self._weight(name, weight, layer, facts.records_gradients)
                for name, buffer in module.named_buffers(path, recurse=False):
                    yield from self._item(name, "buffer", buffer, layer)
        for weight, name in self._loose.items():
            if id(weight) not in seen:
                yield from self._weight(name, weight, LayerInfo(name, "Parameter", ""), True)
        for optimizer, _ in self.optimizers.items():
            layer = LayerInfo("", type(optimizer).__name__, "")
            for weight, slots in optimizer.state.items():
                for slot, tensor in (
                    slots.items() if isinstance(slots, dict) and isinstance(weight, torch.Tensor) else ()
                ):
                    if isinstance(tensor, torch.Tensor):
                        yield from self._item(f"{self.name_of(weight)}.{slot}", "optimizer", tensor, layer)

    def _weight(self, name: str, weight: Any, layer: LayerInfo, learns: bool) -> Iterator[State]:
        yield from self._item(name, "weight", weight, layer, learns and weight.requires_grad)
        if weight.requires_grad and is_readable(weight):
            self.declare(f"{name}.grad", "weight_gradient", weight, layer)
            if self.has_gradients and weight.is_leaf and weight.grad is not None:
                yield from self._item(f"{name}.grad", "weight_gradient", weight.grad, layer)

    def _item(self, name: str, kind: Kind, tensor: Any, layer: LayerInfo, trained: bool = False) -> Iterator[State]:
        if private.local_shard(tensor) is not tensor or name.endswith("_flat_param"):
            self._session.cannot_see("sharded", _SHARDED)
        if is_readable(tensor):
            self.declare(name, kind, tensor, layer)
            yield State(name, kind, partial(TorchValue, tensor), partial(overwrite, tensor), layer.name, trained)

    def declare(self, name: str, kind: Kind, tensor: Any, layer: LayerInfo) -> None:
        if name not in self._session.reporter.catalog.tensors:
            value = TorchValue(tensor)
            device, stack = str(tensor.device), layer.made_at
            info = TensorInfo(name, kind, layer.type, value.dtype, value.shape, (), stack, device, "kernel_out_first")
            self._session.reporter.declare(info)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _unwrapped(module: Any) -> Any:
    while inner := _WRAPPERS.get(type(module).__name__):
        module = getattr(module, inner)
    return module


def _variables() -> Iterator[tuple[str, Any]]:
    """What the user's running code can name, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_users(frame.f_code.co_filename):
            yield from [*frame.f_locals.items(), *frame.f_globals.items()]
        frame = frame.f_back


def _find_root(module: Any) -> tuple[Any, str]:
    """The largest model that holds the module, and the user's name for it.

    A model's parts are often called without it, as in Lightning's `training_step`.
    """
    holders = [
        (sum(1 for _ in item.modules()), name != "self", -place, item, name)
        for place, (name, item) in enumerate(_variables())
        if issubclass(type(item), nn.Module) and not is_keras(item) and any(each is module for each in _modules(item))
    ]
    *_, root, name = max(holders, key=lambda holder: holder[:3], default=(module, "self"))
    return root, "" if name == "self" else name


def _modules(module: Any) -> Iterator[Any]:
    """None of a module whose `__init__` has not got as far as its base class's."""
    return iter(module.modules() if "_modules" in vars(module) else ())


def is_keras(module: object) -> bool:
    """On its torch backend a Keras layer is a module too. The Keras adapter names and taps those."""
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(module, getattr(keras, "Layer", ()))
