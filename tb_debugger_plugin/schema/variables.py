"""The variables of a frame, as the Locals pane lists them."""

import re
from collections.abc import Iterable

from msgspec import Struct

from ..tensors.names import LIBRARIES, key_of
from ..tensors.summary import Summary

PAGE = 100  # A listing has at most this many variables.


class Variable(Struct, frozen=True):
    """A variable, or a part of one. Only a tensor has a `shape`."""

    name: str
    step: str  # The continuation of its owner's path, as `.weight` or `['mask']`.
    type: str
    text: str = ""  # A plain value, the size of a container, or why a tensor has no numbers.
    dtype: str = ""
    shape: tuple[int, ...] | None = None
    summary: Summary | None = None  # A very large tensor has none.
    parts: int = 0


class Listing(Struct, frozen=True):
    """One page of a frame's variables, or of a variable's parts."""

    variables: tuple[Variable, ...] = ()
    total: int = 0
    note: str = ""  # Why there are none, or which moment they are of.


def no_value(path: str, variable: Variable) -> ValueError:
    """Return the error for a variable that holds no numbers. A watch shows it, so it says what the variable holds."""
    if variable.type == "NoneType":
        return ValueError(f"{path} is None")
    return ValueError(f"{path} is {': '.join(filter(None, [f'of type {variable.type}', variable.text]))}")


class AnyVariables:
    """The scope for checking an expression ahead of time, when the frame that it will meet is not known."""

    shadows = False

    def __init__(self, files: Iterable[Iterable[str]] | None = None) -> None:
        """Accept any name, or with `files` only one in their lines or one that may be a graph's op, as `MatMul`.

        That catches most typing errors.
        """
        self._files = files

    def reach(self, steps: list[str]) -> int:
        if steps[0] in LIBRARIES and (len(steps) == 1 or key_of(steps[1]) in ("inf", "nan", "pi")):
            return 0
        if self._files is None or steps[0][0].isupper():
            return len(steps)
        word = re.compile(rf"(?<![\w.]){re.escape(steps[0])}\b")
        return len(steps) if any(word.search(line) for lines in self._files for line in lines) else 0
