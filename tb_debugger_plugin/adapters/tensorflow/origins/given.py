"""This notes what Keras models and losses are called with in eager code, since no op shows that."""

from collections import Counter
from typing import Any

import numpy as np

from ....schema.moment import Moment
from ...layers import named_inputs
from .. import private
from ..values import has_numbers

_MOST_CALLS = 4096


class Given:
    """It keeps the step's calls as they are, and names their tensors only when asked."""

    def __init__(self) -> None:
        self._calls: list[tuple[Moment, str, Any, Any]] = []

    def note(self, moment: Moment, name: str, args: Any, kwargs: Any) -> None:
        if len(self._calls) < _MOST_CALLS:
            self._calls.append((moment, name, args, kwargs))

    def clear(self) -> None:
        self._calls = []

    def at(self, moment: Moment) -> dict[str, Any]:
        """Gives the tensors under the tab's names, in which a second call's have `@2`."""
        found: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for name, args, kwargs in (each[1:] for each in self._calls if each[0] == moment):
            counts[name] += 1
            found |= named_inputs(args, kwargs, name if counts[name] == 1 else f"{name}@{counts[name]}", _is_array)
        return found


def _is_array(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "biuf"
    return isinstance(item, private.EagerTensor) and has_numbers(item.dtype)
