"""This reads what IPython knows of a notebook and its cells. It never imports IPython."""

import sys
from typing import Any


def shell() -> Any:
    """Gives the IPython shell that this process is, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def notebook_path() -> str | None:
    """VS Code and Jupyter's server each tell the kernel its notebook. Other front ends leave it with no name."""
    if (running := shell()) is None or "__file__" in vars(sys.modules["__main__"]):
        return None
    told = (str(running.user_ns.get(key)) for key in ("__vsc_ipynb_file__", "__session__"))
    return next((each for each in told if each.endswith(".ipynb")), "notebook")


def cell_name(path: str) -> str | None:
    """A cell is compiled under a made-up path. This gives the name that IPython's own tracebacks have for it."""
    name_of = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    words = name_of(path) if name_of else None
    return " ".join(words) if words else None
