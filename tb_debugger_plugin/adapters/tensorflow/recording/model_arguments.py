"""Keeping what Keras's models and losses are called with in eager code, since no op shows that."""

import weakref
from typing import Any

import numpy as np

from ....schema.moment import Moment
from ...common.layers import named_inputs
from .. import devices, private
from ..values import has_numbers

_MOST_CALLS = 256


class ModelArguments:
    """The latest pass's arguments, and those of the step's earlier passes within the journal's budget."""

    def __init__(self) -> None:
        self._passes: dict[Moment, dict[str, Any]] = {}
        self._calls: dict[str, int] = {}  # In the latest pass.
        self._models: dict[str, tuple[weakref.ref[Any], Any]] = {}  # Each one's last call in that pass.
        self._bytes = 0

    def add(self, moment: Moment, name: str, args: Any, kwargs: Any, model: Any = None) -> None:
        """Keep a call's tensors under the tab's names, in which a second call's have `@2`."""
        if moment not in self._passes:
            while self._passes and self._bytes > devices.JOURNAL_BYTES:
                self._bytes -= _size(self._passes.pop(next(iter(self._passes))))
            self._passes[moment] = {}
            self._calls.clear()
            self._models.clear()
        if model is not None:
            self._models[name] = weakref.ref(model), (args, kwargs)
        count = self._calls[name] = self._calls.get(name, 0) + 1
        if count <= _MOST_CALLS:
            found = named_inputs(args, kwargs, name if count == 1 else f"{name}@{count}", _is_array)
            # The program may fill the same array with its next batch.
            copies = {key: each.copy() for key, each in found.items() if isinstance(each, np.ndarray)}
            self._passes[moment] |= found | copies
            self._bytes += _size(found)

    def model_calls(self) -> list[tuple[weakref.ref[Any], Any]]:
        """Return the latest pass's models, each with its arguments."""
        return list(self._models.values())

    def at(self, moment: Moment) -> dict[str, Any]:
        return dict(self._passes.get(moment, {}))


def _size(tensors: dict[str, Any]) -> int:
    return sum(each.nbytes if isinstance(each, np.ndarray) else devices.bytes_of(each) for each in tensors.values())


def _is_array(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "biuf"
    return isinstance(item, private.EagerTensor) and has_numbers(item.dtype)
