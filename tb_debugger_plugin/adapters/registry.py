"""This is the one place that names the frameworks. An adapter loads once the program has imported its framework."""

import importlib
import sys
from functools import partial
from typing import Protocol, cast

from ..agent.contract import Adapter, Agent
from ..agent.values import Value
from ..tensors.dtypes import as_array
from .imports import ImportWatcher
from .patches import Patches

# This maps a framework's module to its adapter's package. A backend comes before a framework that runs on it.
_PACKAGES = {"torch": "pytorch", "tensorflow": "tensorflow", "keras": "keras"}


class Package(Protocol):
    """Each adapter's package offers these. Importing it must not import its framework."""

    def load(self, agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter | None:
        """Hooks the framework. `loaded` has the adapters so far, by their framework's module."""

    def value_of(self, tensor: object) -> Value | None:
        """Gives None for an object that is not this framework's."""


def _package(framework: str) -> Package:
    return cast(Package, importlib.import_module(f"{__package__}.{_PACKAGES[framework]}"))


def value_of(tensor: object) -> Value:
    """Reads a tensor of any framework, or an array. Raises ValueError for anything else."""
    for framework in _PACKAGES:
        if sys.modules.get(framework) and (value := _package(framework).value_of(tensor)):
            return value
    return Value(as_array(tensor))


def is_being_compiled() -> bool:
    """Says whether torch.compile is tracing the caller, in which case the debugger must leave no mark on it."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


class Registry:
    """It adds an adapter to `adapters` for each framework that the program has imported, or imports later."""

    def __init__(self, agent: Agent, adapters: list[Adapter]) -> None:
        self.loaded: dict[str, Adapter] = {}
        self._agent, self._adapters, self._patches = agent, adapters, Patches()
        self._imports = ImportWatcher({framework: partial(self._load, framework) for framework in _PACKAGES})

    def start(self) -> None:
        self._imports.start()

    def stop(self) -> None:
        self._imports.stop()
        self._patches.undo()

    def _load(self, framework: str) -> None:
        with self._agent.error_boundary:
            if adapter := _package(framework).load(self._agent, self._patches, self.loaded):
                self.loaded[framework] = adapter
                self._adapters.append(adapter)
