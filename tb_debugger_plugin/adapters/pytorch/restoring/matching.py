"""Pairing a program's model and optimizer with those of a saved stop, or saying why they do not fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ....agent.faults.nonfinite.origins import listed
from ....saved.reading import StoredStop
from ...common.saved_state import Misfit, check_alike, no_such_prefix, the_one_that_fits
from .. import private
from ..models import parts_of
from ..values import TorchValue, is_readable
from .settings import ModelSettings, OptimizerSettings, Settings


class ModelFit(NamedTuple):
    """A model's tensors, each with the name of its saved twin."""

    saved: ModelSettings
    weights: list[tuple[Any, str, bool]]  # This has each weight, its name, and whether it was trained.
    buffers: list[tuple[dict[str, Any], str, str | None]]  # This has a module's table, a key in it, and its name.


class OptimizerFit(NamedTuple):
    """A saved optimizer, and the program's own weights grouped as its weights were."""

    saved: OptimizerSettings
    groups: list[list[Any]]


def fit_model(model: Any, settings: Settings, stop: StoredStop, prefix: str | None, has_optimizer: bool) -> ModelFit:
    if settings.is_sharded:
        raise Misfit("the saved stop has only one rank's shard of the weights, which cannot be restored")
    candidates = settings.models if prefix is None else _under(settings.models, prefix.rstrip("."))
    if not settings.models:
        raise Misfit("the saved stop has no PyTorch model")
    if not candidates:
        raise no_such_prefix(prefix or "", (each.prefix for each in settings.models))
    trained = {name for each in settings.optimizers for group in each.groups for name in group.weights}
    return the_one_that_fits(
        [(each.prefix, each) for each in candidates],
        lambda saved: _fit_model(model, saved, stop),
        type(model).__name__,
        lambda fit: has_optimizer and not trained.isdisjoint(fit.saved.weights.values()),
    )


def _under(models: list[ModelSettings], prefix: str) -> list[ModelSettings]:
    """Return the models with this prefix. It may also name a part of one, such as a LightningModule's network."""
    if whole := [each for each in models if each.prefix == prefix]:
        return whole
    found = []
    for each in models:
        path = prefix.removeprefix(f"{each.prefix}.") if each.prefix else prefix
        if path in each.training and (path != prefix or not each.prefix):
            frozen = list(_inside(dict.fromkeys(each.frozen), path))
            training = _inside(each.training, path) | {"": each.training[path]}
            weights, buffers = _inside(each.weights, path), _inside(each.buffers, path)
            found.append(ModelSettings(prefix, weights, buffers, frozen, training, each.device))
    return found


def _inside(table: Mapping[str, Any], path: str) -> dict[str, Any]:
    return {key[len(path) + 1 :]: each for key, each in table.items() if key.startswith(f"{path}.")}


def _fit_model(model: Any, saved: ModelSettings, stop: StoredStop) -> ModelFit:
    weights: dict[str, Any] = {}
    tables: dict[str, tuple[Any, str]] = {}
    for path, module in parts_of(model):
        weights |= dict(module.named_parameters(path, recurse=False, remove_duplicate=False))
        tables |= {f"{path}.{name}" if path else name: (module, name) for name in private.buffers_of(module)}
    if unknown := [key for key in weights if key not in saved.weights]:
        raise Misfit(f"the stop lacks its {listed('weight', unknown)}")
    if missing := [key for key in saved.weights if key not in weights]:
        raise Misfit(f"it lacks the saved {listed('weight', missing)}")
    if missing := [key for key, name in saved.buffers.items() if name and key not in tables]:
        raise Misfit(f"it lacks the saved {listed('buffer', missing)}")
    first_key: dict[int | str, str] = {}
    for key, weight in weights.items():
        _check_settable(stop, name := saved.weights[key], key, weight)
        here, there = first_key.setdefault(id(weight), key), first_key.setdefault(name, key)
        if here != there:
            raise Misfit(f"{key} is tied to {here if here != key else there} in only one of the two")
    buffers = []
    for key, (module, name) in tables.items():
        table = private.buffers_of(module)
        if key not in saved.buffers and is_readable(table[name]):
            raise Misfit(f"the stop lacks its buffer {key}")
        # A buffer that is no part of a checkpoint, such as a cache, may have grown.
        if (source := saved.buffers.get(key)) and table[name] is not None and private.is_persistent(module, name):
            _check_settable(stop, source, key, table[name])
        buffers += [(table, name, source)] if key in saved.buffers else []
    frozen = set(saved.frozen)
    return ModelFit(saved, [(each, saved.weights[key], key not in frozen) for key, each in weights.items()], buffers)


def _check_settable(stop: StoredStop, name: str, key: str, tensor: Any) -> None:
    if not is_readable(tensor) or private.local_shard(tensor) is not tensor or not private.is_dense(tensor):
        raise Misfit(f"{key} cannot be set: it is lazy, sparse, sharded or on the meta device")
    check_alike(stop, name, key, TorchValue(tensor).dtype, tensor.shape)


def fit_optimizer(optimizer: Any, model: ModelFit, settings: Settings, stop: StoredStop) -> OptimizerFit | None:
    """Find the saved optimizer that fits, or return None if the program had none yet."""
    kind, names = type(optimizer).__name__, {id(weight): name for weight, name, _ in model.weights}
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Misfit(f"a PyTorch model is restored with a PyTorch optimizer, not with a {kind}")
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    own = {names[id(each)]: each for each in weights if id(each) in names}
    if not own:
        raise Misfit(f"this {kind} has none of the model's weights")
    if not settings.optimizers:
        return None
    others = [each for each in weights if id(each) not in names]  # They go by their order, as in a state_dict.
    reason, in_model = "no saved optimizer has these weights", set(names.values())
    frozen = {name for _, name, is_trained in model.weights if not is_trained}  # A Trainer leaves these out.
    for saved in reversed(settings.optimizers):
        every = [name for group in saved.groups for name in group.weights]
        outside = [name for name in every if name not in in_model]
        trained = own.keys() - (frozen - set(every))
        if trained != in_model.intersection(every) or len(outside) != len(others):
            continue
        if saved.kind != kind:
            reason = f"the saved optimizer is {saved.kind}"
            continue
        if not saved.is_whole:
            raise Misfit(f"{kind} keeps state that a saved stop does not hold: restore the model without it")
        for name, weight in zip(outside, others, strict=True):
            _check_settable(stop, name, name or "a weight outside the model", weight)
        found = own | dict(zip(outside, others, strict=True))
        return OptimizerFit(saved, [[found[name] for name in group.weights] for group in saved.groups])
    raise Misfit(f"this {kind} does not fit the saved stop: {reason}")
