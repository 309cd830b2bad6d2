"""This says which program is running, for the tab's picker and for a saved stop."""

import os
import sys
import time
from pathlib import Path

from ..schema.messages import Launch
from .notebooks import notebook_path
from .stacks import is_users


def this_launch() -> Launch:
    """A module or a library's command has no script of the user's, so its folder tells the project."""
    if notebook := notebook_path():
        return Launch(Path(notebook).name, os.path.realpath(notebook), (), time.time())
    command = sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-c") else "python"
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    name = Path(command).name
    project = os.path.realpath(script if script and is_users(script) else name)
    return Launch(name, project, tuple(sys.argv[1:]), time.time())
