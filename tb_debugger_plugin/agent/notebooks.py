"""What IPython knows of a notebook and its cells. IPython is never imported for it."""

import sys
from typing import Any


def shell() -> Any:
    """Return the IPython shell that this process is, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def notebook_path() -> str | None:
    """Return the notebook's path, which VS Code and Jupyter's server tell the kernel. Other front ends give no name."""
    if (running := shell()) is None or "__file__" in vars(sys.modules["__main__"]):
        return None
    told = (str(running.user_ns.get(key)) for key in ("__vsc_ipynb_file__", "__session__"))
    return next((each for each in told if each.endswith(".ipynb")), "notebook")


def cell_name(path: str) -> str | None:
    """Return the name that IPython's own tracebacks have for a cell, which is compiled under a made-up path."""
    name_of = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    words = name_of(path) if name_of else None
    return " ".join(words) if words else None
