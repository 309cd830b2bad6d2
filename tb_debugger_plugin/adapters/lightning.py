"""Sending through the launcher the ranks that Lightning's DDP starts itself, by running the script again."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from .common.imports import ImportWatcher
from .common.patches import Patches

# Lightning's private API, under both of its package names.
_MODULES = [f"{package}.strategies.launchers.subprocess_script" for package in ("lightning.fabric", "lightning_fabric")]
# Each gives a rank's command. The second, which serves under Hydra, gives its directory too.
_COMMANDS = "_basic_subprocess_cmd", "_hydra_subprocess_cmd"


def launch_ranks_with(launcher: Callable[[], list[str]]) -> None:
    """Put what `launcher` gives in the place of the `python` in each rank's command.

    A rank that Lightning starts in some other way is missed by the job's census, and so is a gap.
    """

    def command(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = original(*args, **kwargs)
        return ([*launcher(), *given[0][1:]], *given[1:]) if isinstance(given, tuple) else [*launcher(), *given[1:]]

    def hook(module: str) -> None:
        for name in vars(sys.modules[module]).keys() & _COMMANDS:
            Patches().wrap(sys.modules[module], name, command)

    ImportWatcher({module: partial(hook, module) for module in _MODULES}).start()
