"""This package is a live tensor debugger in TensorBoard, for TensorFlow, Keras 3 and PyTorch.

The names here are the whole public Python interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import attach, breakpoint, describe, step, watch
    from .launch.beholder import Beholder, BeholderHook

__all__ = ["Beholder", "BeholderHook", "attach", "breakpoint", "describe", "step", "watch"]


def __getattr__(name: str) -> Any:
    # TensorBoard imports this package at every start, and needs none of these.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(
        importlib.import_module(".launch.beholder" if "Beholder" in name else ".api", __name__), name
    )
    return found


def __dir__() -> list[str]:
    return __all__
