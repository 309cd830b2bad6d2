"""The variables of a frame, as the Locals pane lists them."""

import re
from collections.abc import Iterable

from msgspec import Struct

from ..tensors.libraries import Library, OperandInfo
from ..tensors.names import is_of_library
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
    library: Library | None = None  # That of a tensor or a number, if it is known.


class Listing(Struct, frozen=True):
    """One page of a frame's variables, or of a variable's parts."""

    variables: tuple[Variable, ...] = ()
    total: int = 0
    note: str = ""  # Why there are none, or which moment they are of.


def without_numbers(path: str, variable: Variable) -> OperandInfo:
    """Describe a variable that holds no numbers. A watch shows the reason, so it says what the variable holds."""
    if variable.type == "NoneType":
        return OperandInfo(is_none=True, why_no_value=f"{path} is None")
    why = f"{path} is {': '.join(filter(None, [f'of type {variable.type}', variable.text]))}"
    length = variable.parts if re.fullmatch(r"[\d,]+ items?", variable.text) else None
    return OperandInfo(is_none=False, length=length, why_no_value=why)


class AnyVariables:
    """The scope for checking an expression ahead of time, when the frame that it will meet is not known."""

    shadows = False

    def __init__(self, files: Iterable[Iterable[str]] | None = None) -> None:
        """Accept any name, or with `files` only one in their lines or one that may be a graph's op, as `MatMul`.

        That catches most typing errors.
        """
        self._files = files

    def reach(self, steps: list[str], needs_numbers: bool) -> int:
        if is_of_library(steps):
            return 0
        if self._files is None or steps[0][0].isupper():
            return len(steps)
        word = re.compile(rf"(?<![\w.]){re.escape(steps[0])}\b")
        return len(steps) if any(word.search(line) for lines in self._files for line in lines) else 0
