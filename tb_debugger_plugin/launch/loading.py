"""This has the program's source files remembered as they are loaded."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from ..adapters.patches import Patches
from ..agent import sources
from ..schema.catalog import is_library


def keep_sources(patches: Patches) -> None:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:  # A lazy module would load itself on being looked at.
            _keep(vars(module).get("__file__"))
    patches.wrap(SourceFileLoader, "get_code", _get_code)


def _get_code(original: Callable[..., Any], loader: SourceFileLoader, *args: Any, **kwargs: Any) -> Any:
    _keep(loader.path)
    return original(loader, *args, **kwargs)


def _keep(path: object) -> None:
    if isinstance(path, str) and path.endswith(".py") and not is_library(path):
        sources.remember(os.path.abspath(path))  # A stack names it so, though it may be imported through `..`.
