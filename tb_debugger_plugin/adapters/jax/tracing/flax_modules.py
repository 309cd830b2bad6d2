"""Flax's modules, both Linen's and NNX's: each is named, and its calls are reported as a layer's."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ....agent.contract import Agent, LayerInfo
from ....agent.stacks import user_variables
from ...common.identity import IdentityMap, free_name
from ...common.patches import Patches
from ...common.recursion import DEEPEST_LAYER
from .. import private
from .backend import JaxBackend
from .model_calls import ModelCalls, wrap_calls

_OUTPUT = "output"


class FlaxModules:
    """Their hooks. The first model's layers go by their paths, and any other's have its class's name in front."""

    def __init__(self, agent: Agent, patches: Patches, backend: JaxBackend, calls: ModelCalls) -> None:
        self._agent = agent
        self._patches = patches
        self._backend = backend
        self._calls = calls
        self._prefixes: dict[str, str] = {}  # The key is the name of a model's class.
        self._prefix = ""  # Of the Linen model that is running.
        self._nnx_names: IdentityMap[tuple[str, str]] = IdentityMap()  # Each module has its prefix and its path.

    def watch_linen(self, linen: Any) -> None:
        private.check_linen(linen)
        self._patches.wrap(linen.Module, private.CALLS_LINEN_METHOD, self._call_linen)
        self._patches.wrap(linen.Module, "apply", self._apply)

    def _apply(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._calls.call(type(module).__name__, functools.partial(original, module), args, kwargs)

    def watch_nnx(self, nnx: Any) -> None:
        private.check_nnx(nnx)
        wrap_calls(self._agent, self._patches, nnx.Module, self._call_nnx)

    def _is_wanted(self) -> bool:
        return self._backend.nesting.depth < DEEPEST_LAYER and not self._backend.is_untouchable()

    def _claim_prefix(self, model: object) -> str:
        kind = type(model).__name__
        if kind not in self._prefixes:
            self._prefixes[kind] = free_name(kind, {*self._prefixes.values()}.__contains__) if self._prefixes else ""
        return self._prefixes[kind]

    def _call_linen(self, original: Callable[..., Any], module: Any, method: Any, args: Any, kwargs: Any) -> Any:
        """Run a method. Any but `__call__` is a layer only if it is called from outside the model, as `apply` can."""
        name = getattr(method, "__name__", "")
        layer = None
        nesting = self._backend.nesting
        is_entry = not nesting.depth and name.isidentifier() and name != "setup"
        if name == "__call__" or is_entry:
            with self._agent.error_boundary:
                if module.scope is not None and self._is_wanted() and not module.is_initializing():
                    self._prefix = self._prefix if nesting.depth else self._claim_prefix(_root_of(module))
                    path = "/".join(module.path) or ("" if name == "__call__" else name)
                    layer = _layer(module, self._prefix, path)
        if layer is None or (nesting.depth and layer.name == nesting.layer):
            return original(module, method, args, kwargs)
        return self._backend.call_layer(layer, lambda *a, **k: original(module, method, a, k), args, kwargs)

    def _call_nnx(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        def apart(*args: Any, **kwargs: Any) -> Any:
            return self._run_nnx(original, sys.modules["flax.nnx"].clone(module), *args, **kwargs)

        run = functools.partial(self._run_nnx, original, module)
        return self._calls.call(type(module).__name__, run, args, kwargs, apart)

    def _run_nnx(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        layer = None
        nesting = self._backend.nesting
        with self._agent.error_boundary:
            if self._is_wanted():
                layer = _layer(module, *(self._nnx_names.get(module) or self._name_nnx(module)))
        if layer is None or (nesting.depth and layer.name == nesting.layer):  # It has called its base class.
            return original(module, *args, **kwargs)
        return self._backend.call_layer(layer, functools.partial(original, module), args, kwargs)

    def _name_nnx(self, module: Any) -> tuple[str, str]:
        """Name its model's modules. A transformation makes them anew, so the user's variables are searched for that."""
        nnx = sys.modules["flax.nnx"]
        nesting = self._backend.nesting
        root = module
        start = [type(module).__name__] if nesting.depth else []
        for _, item in () if nesting.depth else user_variables():
            if issubclass(type(item), nnx.Module) and any(inner is root for _, inner in nnx.iter_modules(item)):
                root = item
        prefix = nesting.layer.removesuffix(_OUTPUT).rstrip("/") if nesting.depth else self._claim_prefix(root)
        for path, inner in nnx.iter_modules(root):
            self._nnx_names[inner] = prefix, "/".join(map(str, (*start, *path)))
        return self._nnx_names.get(module) or (prefix, type(module).__name__)


def _layer(module: object, prefix: str, path: str) -> LayerInfo:
    start = prefix and f"{prefix}/"
    return LayerInfo(start + (path or _OUTPUT), type(module).__name__, f"{start}input", layout="channels_last")


def _root_of(module: Any) -> Any:
    return _root_of(module.parent) if isinstance(module.parent, sys.modules["flax.linen"].Module) else module
