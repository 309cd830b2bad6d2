"""Sending through the launcher the ranks that Lightning's DDP starts itself, by running the script again."""

import sys
from collections.abc import Callable
from functools import partial

from .common.imports import ImportWatcher
from .common.patches import Patches

# Lightning's private API, under both of its package names.
_MODULES = [f"{package}.strategies.launchers.subprocess_script" for package in ("lightning.fabric", "lightning_fabric")]
_COMMAND = "_basic_subprocess_cmd"


def launch_ranks_with(launcher: Callable[[], list[str]]) -> None:
    """Put what `launcher` gives in the place of the `python` in each rank's command."""

    def hook(module: str) -> None:
        if hasattr(sys.modules[module], _COMMAND):
            Patches().wrap(sys.modules[module], _COMMAND, lambda original: [*launcher(), *original()[1:]])

    ImportWatcher({module: partial(hook, module) for module in _MODULES}).start()
