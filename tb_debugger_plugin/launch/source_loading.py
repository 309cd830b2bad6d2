"""Remembering the program's source files as they are loaded."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ..adapters.common.patches import Patches
from ..agent import sources
from ..schema.catalog import is_library


def keep_sources(patches: Patches, prepare: Callable[[CodeType], CodeType]) -> None:
    """Hook the loading of modules. `prepare` gives the code to run in place of a module's own."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:  # A lazy module would load itself on being looked at.
            _keep(vars(module).get("__file__"))

    def get_code(original: Callable[..., Any], loader: SourceFileLoader, *args: Any, **kwargs: Any) -> Any:
        _keep(loader.path)
        return (code := original(loader, *args, **kwargs)) and prepare(code)

    patches.wrap(SourceFileLoader, "get_code", get_code)


def _keep(path: object) -> None:
    if isinstance(path, str) and path.endswith(".py") and not is_library(path):
        sources.remember(os.path.abspath(path))  # A stack names it so, though it may be imported through `..`.
