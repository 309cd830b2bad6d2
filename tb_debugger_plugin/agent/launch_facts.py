"""Which program is running, and with which versions."""

import os
import platform
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from ..schema.messages import Launch
from .notebooks import notebook_path
from .stacks import is_users

_FRAMEWORKS = ("numpy", "torch", "tensorflow", "keras", "jax")
_LIBRARIES = ("flax", "optax", "equinox", "transformers", "lightning", "accelerate", "peft")


def this_launch() -> Launch:
    """Describe this program. A module or a library's command has no script of the user's, so its folder serves."""
    if notebook := notebook_path():
        return Launch(Path(notebook).name, os.path.realpath(notebook), (), time.time())
    command = sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-c") else "python"
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    name = Path(command).name
    project = os.path.realpath(script if script and is_users(script) else name)
    return Launch(name, project, tuple(sys.argv[1:]), time.time())


def versions() -> dict[str, str]:
    loaded: dict[str, Any] = {name: sys.modules.get(name) for name in (*_FRAMEWORKS, *_LIBRARIES)}
    return {
        "tb_debugger_plugin": next((each.version for each in metadata.distributions(name="tb_debugger_plugin")), ""),
        "python": platform.python_version(),
        "platform": platform.platform(),
        **{name: str(module.__version__) for name, module in loaded.items() if hasattr(module, "__version__")},
    }
