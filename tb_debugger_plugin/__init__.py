"""A live tensor debugger in TensorBoard, for PyTorch, Keras 3, TensorFlow and JAX.

The names here are the whole public Python interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import attach, breakpoint, check, describe, load, step, watch
    from .launch.beholder import Beholder, BeholderHook
    from .launch.check_block import Fault

__all__ = ["Beholder", "BeholderHook", "Fault", "attach", "breakpoint", "check", "describe", "load", "step", "watch"]
_MODULES = {"Beholder": ".launch.beholder", "BeholderHook": ".launch.beholder", "Fault": ".launch.check_block"}


def __getattr__(name: str) -> Any:
    # TensorBoard imports this package at every start, and needs none of these.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(_MODULES.get(name, ".api"), __name__), name)
    return found


def __dir__() -> list[str]:
    return __all__
