"""The generators and graphs of every kind of accelerator, found through PyTorch's module for each type of device."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import torch


class _ModuleGenerator(NamedTuple):
    """The generator of a device whose module only has functions for its state, as that of MPS does."""

    module: Any
    device: torch.device

    def get_state(self) -> Any:
        return self.module.get_rng_state(self.device)

    def set_state(self, state: Any) -> None:
        self.module.set_rng_state(state, self.device)


def device_modules() -> dict[str, Any]:
    """Return `torch.cuda` and its like, also `torch.accelerator` and what an extension has registered."""
    modules = {name: each for name, each in vars(torch).items() if issubclass(type(each), ModuleType)}
    return {name: each for name, each in modules.items() if "device_count" in vars(each)}


def graph_classes() -> set[type]:
    """Return the classes that capture a device's work, to run it again without Python."""
    members = (each for module in device_modules().values() for each in list(vars(module).values()))
    return {each for each in members if isinstance(each, type) and {"capture_begin", "replay"} <= vars(each).keys()}


def default_generators() -> list[Any]:
    """Return the global generators. It initializes no device: a module lists its own once the program has done that."""
    found = [torch.default_generator]
    listing, other = _generator_modules(accelerator := torch.accelerator.current_accelerator())
    for module in listing:
        found += module.default_generators
    if accelerator and other and (not hasattr(other, "is_initialized") or other.is_initialized()):
        found += [_ModuleGenerator(other, torch.device(accelerator.type, each)) for each in range(other.device_count())]
    return found


@functools.cache
def _generator_modules(accelerator: torch.device | None) -> tuple[list[Any], Any]:
    """Return those that list their generators, and the accelerator's own if it does not.

    All are asked, since importing an extension makes its device the accelerator, even in a program that runs on CUDA.
    """
    modules = device_modules()
    listing = [each for each in modules.values() if hasattr(each, "default_generators")]
    own = accelerator and modules.get(accelerator.type)
    return listing, own if own not in listing and hasattr(own, "get_rng_state") else None


def autocast_devices() -> tuple[str, ...]:
    """Return the types of device that `torch.autocast` may be on for."""
    return _autocast_devices(torch.accelerator.current_accelerator())


@functools.cache
def _autocast_devices(accelerator: torch.device | None) -> tuple[str, ...]:
    names = {"cpu", "cuda", *([accelerator.type] if accelerator else ())}
    return tuple(filter(torch.amp.autocast_mode.is_autocast_available, sorted(names)))
