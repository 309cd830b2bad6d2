"""PyTorch's part of a saved stop's settings, which ties the program's objects to the saved tensors.

Later releases must read what this one wrote, so a field keeps its name and its meaning, and a new one has a default.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from ....agent.values import Value
from .. import private
from ..models import Models, parts_of
from ..values import is_readable

KEY = "torch"


class ModelSettings(Struct):
    """A saved model. Each key is a path inside it, without wrappers such as DDP."""

    prefix: str
    weights: dict[str, str]  # Each value names a saved tensor. Tied weights have the same one.
    buffers: dict[str, str | None]  # None stands for a buffer that had no tensor.
    frozen: list[str]
    training: dict[str, bool]
    device: str = ""  # Its first weight was there.


class GroupSettings(Struct):
    """One of an optimizer's `param_groups`."""

    weights: list[str]
    options: dict[str, Any]


class OptimizerSettings(Struct):
    """A saved optimizer. `state` has each weight's slots, with `{"saved": name}` for a saved tensor."""

    kind: str
    groups: list[GroupSettings]
    state: dict[str, dict[str, Any]]
    is_whole: bool = True  # Some optimizers keep tensors where they are not saved, such as in lists.


class PassSettings(Struct):
    """What the pass that went wrong ran under."""

    autocast: dict[str, str] = {}  # This has the dtype for each type of device on which it was on.
    strides: dict[str, list[int]] = {}  # The layout of an input decides which kernel runs.
    on_host: list[str] = []


class Settings(Struct):
    """All of them. `numerics` has the settings of the process that decide the last bits of a result."""

    models: list[ModelSettings] = []
    optimizers: list[OptimizerSettings] = []
    failed_pass: PassSettings | None = None
    numerics: dict[str, Any] = {}
    is_sharded: bool = False


def settings_of(models: Models, failed_pass: PassSettings | None) -> Settings:
    names = models.saved_names()
    unset = models.buffers.unset_before_step()
    return Settings(
        [_of_model(model, prefix, names, unset) for model, prefix in models.roots()],
        [_of_optimizer(each, names) for each, _ in models.optimizers.items()],
        failed_pass,
        numerics(),
        models.is_sharded,
    )


def pass_settings(autocast: Mapping[str, Any], batch: Mapping[str, Value]) -> PassSettings:
    return PassSettings(
        {device: str(dtype) for device, dtype in autocast.items()},
        {name: list(each.strides) for name, each in batch.items() if _is_permuted(each)},
        [name for name, each in batch.items() if not each.is_from_device],
    )


def _is_permuted(value: Value) -> bool:
    """Return whether it fills its memory without gaps or overlaps, but in another order, as `channels_last` does."""
    order = sorted(range(len(value.strides)), key=value.strides.__getitem__, reverse=True)
    if order == sorted(order):
        return False
    with private.unobserved():
        return bool(torch.empty_strided(value.shape, value.strides, device="meta").permute(order).is_contiguous())


def numerics() -> dict[str, Any]:
    """Return those settings. Each key is the function that sets its value."""
    return {
        "torch.set_num_threads": torch.get_num_threads(),
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    } | private.matmul_precision()


def _of_model(model: Any, prefix: str, names: Mapping[int, str], unset: set[tuple[int, str]]) -> ModelSettings:
    found = ModelSettings(prefix, {}, {}, [], {}, next((str(each.device) for each in model.parameters()), ""))
    for path, module in parts_of(model):
        found.training[path] = private.is_training(module)
        for key, weight in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if id(weight) in names:
                found.weights[key] = names[id(weight)]
                found.frozen += [] if weight.requires_grad else [key]
        for name, buffer in (table := private.buffers_of(module)).items():
            key = f"{path}.{name}" if path else name
            if buffer is None or (id(table), name) in unset:
                found.buffers[key] = None
            elif id(buffer) in names:
                found.buffers[key] = names[id(buffer)]
    return found


def _of_optimizer(optimizer: Any, names: Mapping[int, str]) -> OptimizerSettings:
    found = OptimizerSettings(type(optimizer).__name__, [], {})
    for group in optimizer.param_groups:
        options = _as_data_where_possible((key, each) for key, each in group.items() if key != "params")
        found.groups.append(GroupSettings([names.get(id(each), "") for each in group["params"]], options))
    for weight, slots in optimizer.state.items():
        if id(weight) not in names or not isinstance(slots, dict):
            found.is_whole = False
            continue
        state = _as_data_where_possible((key, each) for key, each in slots.items() if id(each) not in names)
        state |= {key: {"saved": names[id(each)]} for key, each in slots.items() if id(each) in names}
        found.state[names[id(weight)]] = state
        found.is_whole &= len(state) == len(slots)
    return found


def _as_data_where_possible(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, item in items:
        with suppress(TypeError):
            found[str(key)] = _as_data(item)
    return found


def _as_data(item: Any) -> Any:
    """Return it as JSON data, for `from_data`. A dict with one key stands for what JSON has no form of."""
    item = item.item() if isinstance(item, np.number | np.bool_) else item
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": str(item)}
    if item is None or type(item) in (bool, int, float, str):
        return item
    if isinstance(item, list | tuple):
        items = list(map(_as_data, item))
        return items if isinstance(item, list) else {"tuple": items}
    if is_readable(item) and not item.ndim and item.dtype in (torch.float32, torch.float64):
        return {"scalar": [_as_data(item.item()), item.dtype is torch.float64]}
    raise TypeError("JSON cannot hold this value")


def from_data(item: Any) -> Any:
    match item:
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(map(from_data, items))
        case {"scalar": [number, is_double]}:
            return torch.tensor(from_data(number), dtype=torch.float64 if is_double else torch.float32)
        case list():
            return list(map(from_data, item))
    return item
