"""The values that a replay still needs. Run one op at a time, a step keeps far more of them than XLA does."""

from collections.abc import Callable
from typing import Any

import jax

from ....agent.spill import Spill
from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from ..values import bytes_of, is_inexact, value_of_array

_SMALLEST_BYTES = MIB


class LiveValues(dict[Any, Any]):
    """A jaxpr's values by variable. Past `room` bytes the oldest go to disk, as the backward pass needs them last."""

    def __init__(self, given: dict[Any, Any], spill: Spill, room: float, facts: IdentityMap[Any]) -> None:
        """An array that comes back from disk is given the entry that it had among the `facts`."""
        super().__init__(given)
        self._spill, self._room, self._facts = spill, room, facts
        self._large: dict[Any, int] = {}
        self._on_disk: dict[Any, Callable[[], Any]] = {}

    def __setitem__(self, variable: Any, value: Any) -> None:
        super().__setitem__(variable, value)
        if isinstance(value, jax.Array) and is_inexact(value.dtype) and (size := bytes_of(value)) >= _SMALLEST_BYTES:
            self._large[variable] = size
            self._room -= size

    def __missing__(self, variable: Any) -> Any:
        value = self[variable] = self._on_disk.pop(variable)()
        return value

    def __delitem__(self, variable: Any) -> None:
        super().__delitem__(variable)
        self._room += self._large.pop(variable, 0)

    def make_room(self) -> None:
        while self._room < 0 and self._large and self._write_out(next(iter(self._large))):
            pass

    def _write_out(self, variable: Any) -> bool:
        array = self[variable]
        if (kept := self._spill.try_keep(value_of_array(array))) is None:
            return False
        sharding, fact = array.sharding if array.committed else None, self._facts.get(array)

        def read_back() -> Any:
            array = jax.device_put(kept.numpy(), sharding)
            if fact:
                self._facts[array] = fact
            return array

        self._on_disk[variable] = read_back
        del self[variable]
        return True
