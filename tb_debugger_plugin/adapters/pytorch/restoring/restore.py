"""Putting a model, its optimizer and the random generators back to where a saved stop's failing pass began."""

from typing import Any

import msgspec
import torch

from ....agent.console import warn
from ....saved.folder import Unreadable
from ....saved.reading import StoredStop
from ...common.saved_state import check_readable
from ..generators import restore_generators
from ..models import parts_of
from ..recording.context import autocast_dtypes
from ..values import tensor_from
from .matching import ModelFit, OptimizerFit, fit_model, fit_optimizer
from .settings import KEY, PassSettings, Settings, from_data, numerics


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any]:
    try:
        settings = msgspec.convert(stop.contents.settings.get(KEY, {}), Settings)
    except msgspec.ValidationError as error:
        raise Unreadable(f"the saved stop {stop.path} is damaged: its settings cannot be read ({error})") from None
    optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it.
    model_fit = fit_model(model, settings, stop, prefix, has_optimizer=optimizer is not None)
    optimizer_fit = None if optimizer is None else fit_optimizer(optimizer, model_fit, settings, stop)
    check_readable(stop, _names_needed(model_fit, optimizer_fit))
    device = next((weight.device for weight, _, _ in model_fit.weights), torch.device("cpu"))
    generators, batch = stop.generators(), _batch(stop, settings.failed_pass or PassSettings(), device)
    with torch.no_grad():
        _restore_model(stop, model, model_fit, device)
        if optimizer_fit:
            _restore_optimizer(stop, optimizer, optimizer_fit, {id(weight) for weight, _, _ in model_fit.weights})
    saved_on = torch.device(model_fit.saved.device or device)
    restore_generators(generators, moved={str(device): str(saved_on)} if saved_on.type == device.type else {})
    if saved_on.type != device.type:
        warn(f"the model was on {saved_on}, and {device} rounds and draws random numbers in another way.")
    _tell_differences(settings)
    return batch


def _names_needed(model: ModelFit, optimizer: OptimizerFit | None) -> set[str]:
    names = {name for _, name, _ in model.weights} | {name for _, _, name in model.buffers if name}
    if optimizer:
        names |= {name for group in optimizer.saved.groups for name in group.weights}
        names |= {name for slots in optimizer.saved.state.values() for name in map(_name_in, slots.values()) if name}
    return names


def _name_in(slot: Any) -> str | None:
    return slot.get("saved") if isinstance(slot, dict) else None


def _restore_model(stop: StoredStop, model: Any, fit: ModelFit, device: Any) -> None:
    for weight, name, is_trained in fit.weights:
        weight.copy_(tensor_from(stop.read(name)))
        weight.requires_grad_(is_trained).grad = None
    for table, key, source in fit.buffers:
        present, saved = table[key], tensor_from(stop.read(source)) if source else None
        if saved is None or present is None:
            table[key] = None if saved is None else saved.to(device)
        elif (present.shape, present.dtype) == (saved.shape, saved.dtype) and 0 not in present.stride():
            present.copy_(saved)
        else:
            table[key] = saved.to(present.device)
    for path, module in parts_of(model):
        if path in fit.saved.training:
            module.training = fit.saved.training[path]


def _restore_optimizer(stop: StoredStop, optimizer: Any, fit: OptimizerFit, in_model: set[int]) -> None:
    """Restore it through PyTorch's own loading, which knows which slot belongs on which device."""
    groups: list[dict[str, Any]] = []
    state, count = {}, 0
    for saved, weights in zip(fit.saved.groups, fit.groups, strict=True):
        for number, (name, weight) in enumerate(zip(saved.weights, weights, strict=True), count):
            if id(weight) not in in_model:
                weight.copy_(tensor_from(stop.read(name)))
                weight.grad = None
            if name in fit.saved.state:
                state[number] = {
                    key: tensor_from(stop.read(source)) if (source := _name_in(each)) else from_data(each)
                    for key, each in fit.saved.state[name].items()
                }
        present = optimizer.param_groups[len(groups)] if len(optimizer.param_groups) == len(fit.groups) else {}
        options = optimizer.defaults | present | {key: from_data(each) for key, each in saved.options.items()}
        groups.append(options | {"params": list(range(count, count := count + len(weights)))})
    optimizer.param_groups = [group | {"params": weights} for group, weights in zip(groups, fit.groups, strict=True)]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _batch(stop: StoredStop, settings: PassSettings, device: Any) -> dict[str, Any]:
    batch = {}
    for name in stop.contents.batch:
        tensor = tensor_from(stop.read(name))
        place = "cpu" if name in settings.on_host else device
        strides = settings.strides.get(name, tensor.stride())
        batch[name] = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=place).copy_(tensor)
    return batch


def _tell_differences(settings: Settings) -> None:
    """Warn of the settings that differ. They belong to the whole process, so they are the program's to set."""
    present = autocast_dtypes()
    for device, dtype in settings.failed_pass.autocast.items() if settings.failed_pass else ():
        if str(present.get(device)) != dtype:
            warn(f"the pass ran under torch.autocast({device!r}, {dtype}). Run it so to get the same numbers.")
    for function, value in numerics().items():
        if (saved := settings.numerics.get(function, value)) != value:
            warn(f"the program ran with {function}({saved!r}), not {value!r}, which may change the last bits.")
