"""This frees the tensors that only the journal still holds, and keeps of each what a search for an origin needs."""

import weakref
from collections.abc import Sequence
from typing import Any

from ....agent.values import Flaws
from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from .. import devices, private
from ..values import has_numbers
from .entries import Dropped, Executed, flaws_of

SMALL_ELEMENTS = 256  # Such a tensor takes less memory than its entry.
_SMALL_VARIABLE_BYTES = MIB  # Skipping a batch puts back what a moving average or a metric held.


class Shedder:
    """It looks at each tensor once, however long the program goes on holding it."""

    def __init__(self) -> None:
        self._flaws: IdentityMap[Flaws] = IdentityMap()

    def shed(self, ops: Sequence[Executed]) -> dict[int, Dropped]:
        """Gives what now stands for each freed tensor, by the id that the tensor had.

        Only letting go of a tensor tells whether the program holds it too. One that lives on is put back.
        """
        candidates = self._candidates(ops)
        _replace(ops, {key: dropped for key, (_, dropped) in candidates.items()})
        alive = {id(dropped): tensor for held, dropped in candidates.values() if (tensor := held()) is not None}
        _replace(ops, alive)
        return {key: dropped for key, (_, dropped) in candidates.items() if id(dropped) not in alive}

    def _candidates(self, ops: Sequence[Executed]) -> dict[int, tuple[weakref.ref[Any], Dropped]]:
        """What could be an origin's input or output is no candidate, since a stop shows those."""
        made = {id(each) for op in ops for each in op.outputs or ()}
        large: dict[int, Any] = {}
        spared: set[int] = set()
        for op in ops:
            tensors = [*op.inputs, *(op.outputs or ())]
            large |= {id(each): each for each in tensors if _is_large(each)}
            spared |= {id(each) for each in op.inputs if id(each) not in made and self._flaws_of(each)}
            if self._may_be_origin(op) or _reads_small_variable(op):
                spared |= set(map(id, tensors))
        return {
            key: (weakref.ref(each), Dropped(each.dtype, self._flaws_of(each), tuple(each.shape)))
            for key, each in large.items()
            if key not in spared
        }

    def _may_be_origin(self, op: Executed) -> bool:
        gives = [flaws for each in op.outputs or () if (flaws := self._flaws_of(each))]
        takes = [flaws for each in op.inputs if (flaws := self._flaws_of(each))] if gives else []
        return bool(gives) and (not takes or (any(each.nan for each in gives) and not any(each.nan for each in takes)))

    def _flaws_of(self, tensor: Any) -> Flaws:
        if not isinstance(tensor, private.EagerTensor):
            return flaws_of(tensor)
        if (flaws := self._flaws.get(tensor)) is None:
            flaws = self._flaws[tensor] = flaws_of(tensor)
        return flaws


def _is_large(item: object) -> bool:
    is_tensor = isinstance(item, private.EagerTensor) and has_numbers(item.dtype)
    return is_tensor and private.element_count(item) > SMALL_ELEMENTS


def _reads_small_variable(op: Executed) -> bool:
    if op.type != "ReadVariableOp" or isinstance(op.outputs[0], Dropped):
        return False
    return devices.bytes_of(op.outputs[0]) <= _SMALL_VARIABLE_BYTES


def _replace(ops: Sequence[Executed], by_id: dict[int, Any]) -> None:
    for op in ops:
        op.inputs = [by_id.get(id(each), each) for each in op.inputs]
        op.outputs = [by_id.get(id(each), each) for each in op.outputs or ()]
