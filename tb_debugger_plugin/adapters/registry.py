"""The one place that names the frameworks. An adapter loads once the program has imported its framework."""

import importlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol, cast

import numpy as np

from ..agent import log
from ..agent.console import warn
from ..agent.contract import Adapter, Agent
from ..agent.values import NumpyValue, Value
from ..saved.reading import StoredStop
from ..tensors.dtypes import as_array
from . import legacy_keras, proofs
from .common.imports import ImportWatcher
from .common.patches import Patches


@dataclass(frozen=True)
class _Framework:
    title: str
    package: str  # Its adapter's.
    oldest: tuple[int, int]  # The first release that has all that the adapter hooks.
    newest: tuple[int, int, int]  # The last that it was tested with. On a later one it has to prove itself.
    # The adapter hooks these too. Each may be what imports the framework, and must be whole before the adapter loads.
    libraries: tuple[str, ...] = ()


# Each is listed under its module's name. A backend comes before a framework that runs on it.
_FRAMEWORKS = {
    "torch": _Framework("PyTorch", "pytorch", (2, 7), (2, 16, 0)),
    "tensorflow": _Framework("TensorFlow", "tensorflow", (2, 19), (2, 22, 1)),
    "jax": _Framework("JAX", "jax", (0, 10), (0, 12, 2), ("flax.linen", "flax.nnx", "optax", "equinox")),
    "keras": _Framework("Keras", "keras", (3, 10), (3, 16, 0)),
}


class Package(Protocol):
    """What each adapter's package offers. Importing it must not import its framework."""

    def load(self, agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter | None:
        """Hook the framework. `loaded` has the adapters so far, by their framework's module."""

    def value_of(self, tensor: object) -> Value | None:
        """Return None for an object that is not this framework's."""

    def restore(self, stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
        """Give the model and the optimizer their saved state, and return the batch as the framework's tensors.

        It gives None for a model that is not this framework's, and raises ValueError before it changes one that does
        not fit. `prefix` picks one of several saved models.
        """


def _package(module: str) -> Package:
    return cast(Package, importlib.import_module(f"{__package__}.{_FRAMEWORKS[module].package}"))


def _version(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__version__", "of an unknown version"))


@lru_cache(maxsize=16)
def _release(version: str) -> tuple[int, ...]:
    """Return a version's first three numbers, so that a nightly such as 2.7.0a0+git1234 passes for its release."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def _is_older(module: str, release: tuple[int, ...]) -> bool:
    """Return whether the module predates the release. A build that states no version does not."""
    return () < _release(_version(module)) < release


def _is_supported(module: str) -> bool:
    return not _is_older(module, _FRAMEWORKS[module].oldest)


def _too_old(module: str) -> str:
    framework = _FRAMEWORKS[module]
    needed = f"{framework.title} {'.'.join(map(str, framework.oldest))} or later"
    return f"{framework.title} {_version(module)} is too old: the debugger needs {needed}."


def _fails_proof(module: str) -> str:
    """Return why the adapter cannot be trusted with a release past the newest tested one, if it cannot."""
    modules = list(dict.fromkeys([module, _runs_on(module)]))
    new = [each for each in modules if each in _FRAMEWORKS and _release(_version(each)) > _FRAMEWORKS[each].newest]
    if not new or modules[-1] not in _FRAMEWORKS:
        return ""
    title = " on ".join(f"{_FRAMEWORKS[each].title} {_version(each)}" for each in modules)
    failure = proofs.failure(_FRAMEWORKS[module].package, title, modules)
    return failure and f"{title} is newer than any release that the debugger was tested with, and {failure}."


def _runs_on(module: str) -> str:
    """Name the module that computes this framework's tensors. Keras 2 has no backend but TensorFlow."""
    if module != "keras":
        return module
    return "tensorflow" if _is_older(module, (3,)) else str(sys.modules[module].backend.backend())


def value_of(tensor: Any) -> Value:
    """Read a tensor of any framework, or an array. Raises ValueError for anything else."""
    for module in _FRAMEWORKS:
        with suppress(ImportError, AttributeError):  # The framework has moved something.
            if sys.modules.get(module) and _is_supported(module) and (value := _package(module).value_of(tensor)):
                return value
    try:
        # NumPy can read most tensors of a framework that its adapter does not know.
        kind = NumpyValue if isinstance(tensor, np.ndarray) else Value
        return kind(as_array(tensor.detach().cpu() if hasattr(tensor, "requires_grad") else tensor))
    except (TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(f"not readable as an array: {error}") from None


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any]:
    """Restore a stop in the model's framework. Keras is asked first: on PyTorch its models are modules too."""
    for module in reversed(_FRAMEWORKS):
        if sys.modules.get(module) and (batch := _package(module).restore(stop, model, optimizer, prefix)) is not None:
            return batch
    raise TypeError(
        f"restore takes a PyTorch, Keras or TensorFlow model, or a pytree of JAX arrays, not {type(model).__name__}"
    )


def is_being_compiled() -> bool:
    """Return whether torch.compile is tracing the caller, in which case the debugger must leave no mark on it."""
    compiler: Any = getattr(sys.modules.get("torch"), "compiler", None)
    return hasattr(compiler, "is_compiling") and compiler.is_compiling()  # PyTorch has had it since 2.3.


class Registry:
    """Loads an adapter for each framework that the program has imported, or imports later."""

    def __init__(self, agent: Agent, on_change: Callable[[list[Adapter]], None]) -> None:
        self.loaded: dict[str, Adapter] = {}
        self.refusals: dict[str, str] = {}  # For each backend that is left alone, the reason as it was printed.
        self._jax_refusal = ""
        self._agent = agent
        self._on_change = on_change
        self._patches = {module: Patches() for module in (*_FRAMEWORKS, legacy_keras.MODULE)}
        callbacks = {module: partial(self._load, module) for module in _FRAMEWORKS}
        libraries = {name: lambda: None for each in _FRAMEWORKS.values() for name in each.libraries}
        self._imports = ImportWatcher({**callbacks, **libraries, legacy_keras.MODULE: self._watch_legacy_keras})

    def start(self) -> None:
        self._imports.start()

    def stop(self) -> None:
        self._imports.stop()
        for patches in reversed(self._patches.values()):
            patches.undo()

    def _load(self, module: str) -> None:
        with self._agent.error_boundary:
            if (backend := _runs_on(module)) in self.refusals:
                return
            reason = (backend == "jax" and self._jax_refusal) or self._add(module)
            if reason and module == "jax":
                self._refuse_jax_once_it_trains(reason)
            elif reason:
                self._refuse(backend, reason)

    def _add(self, module: str) -> str:
        """Hook a framework. Return why not, if it is left as it was."""
        if reason := _fails_proof(module) if _is_supported(module) else _too_old(module):
            return reason
        try:
            adapter = _package(module).load(self._agent, self._patches[module], self.loaded)
        except Exception as error:
            self._patches[module].undo()
            moved = str(error).partition("\n")[0].rstrip(".")
            return (
                f"{_FRAMEWORKS[module].title} {_version(module)} has moved something that the debugger needs: {moved}."
            )
        if adapter:
            self.loaded[module] = adapter
            self._on_change([*self.loaded.values()])
            log.note("adapter", f"{module} {_version(module)} is hooked")
        return ""

    def _refuse_jax_once_it_trains(self, reason: str) -> None:
        """Wait with the refusal, since TensorFlow imports any JAX that is installed."""
        self._jax_refusal = reason
        patches = self._patches["jax"] = Patches()

        def differentiated(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            patches.undo()
            if "jax" not in self.refusals:
                self._refuse("jax", self._jax_refusal)
            return original(*args, **kwargs)

        for name in ("grad", "value_and_grad"):
            patches.wrap(sys.modules["jax"], name, differentiated)

    def _watch_legacy_keras(self) -> None:
        with self._agent.error_boundary:
            legacy_keras.on_first_use(self._patches[legacy_keras.MODULE], self._refuse_legacy_keras)

    def _refuse_legacy_keras(self) -> None:
        needed = f"Keras {'.'.join(map(str, _FRAMEWORKS['keras'].oldest))} or later, without TF_USE_LEGACY_KERAS"
        found = f"{legacy_keras.MODULE} {_version(legacy_keras.MODULE)}"
        with self._agent.error_boundary:
            if "tensorflow" not in self.refusals:
                self._refuse("tensorflow", f"{found} is legacy Keras: the debugger needs {needed}.")

    def _refuse(self, backend: str, reason: str) -> None:
        """Take every hook out of a backend and of what runs on it.

        Under a Keras that we do not know, the backend's adapter would stop at a loss scaler's routine overflow.
        """
        for module in [module for module in reversed(self.loaded) if _runs_on(module) == backend]:
            del self.loaded[module]
            self._on_change([*self.loaded.values()])
            self._patches[module].undo()
        title = _FRAMEWORKS[backend].title if backend in _FRAMEWORKS else backend
        text = self.refusals[backend] = f"{reason} What runs on {title} is left alone, and is not checked."
        warn(text)
        self._agent.report_gap(f"unsupported {backend}", text)
