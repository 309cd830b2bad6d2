"""Freeing the tensors that only the journal still holds, and keeping of each what a search for an origin needs."""

import weakref
from collections.abc import Sequence
from typing import Any

from ....agent.values import Flaws
from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from .. import devices, private
from ..values import FreedTensor, flaws_of, has_numbers
from .records import RecordedOp

SMALL_ELEMENTS = 256  # Such a tensor takes less memory than its record.
_SMALL_VARIABLE_BYTES = MIB  # Skipping a batch puts back what a moving average or a metric held.


class Freer:
    """The freeing of large tensors. It reads each one once, however long the program goes on holding it."""

    def __init__(self) -> None:
        self._flaws: IdentityMap[Flaws] = IdentityMap()

    def free(self, ops: Sequence[RecordedOp]) -> dict[int, FreedTensor]:
        """Free what can be, and return what now stands for each freed tensor, by the id that the tensor had.

        Only letting go of a tensor tells whether the program holds it too. One that lives on is put back.
        """
        candidates = self._candidates(ops)
        stand_ins = {key: freed for key, (_, freed) in candidates.items()}
        for op in ops:
            op.replace_tensors(stand_ins)
        alive = {id(freed): tensor for held, freed in candidates.values() if (tensor := held()) is not None}
        for op in ops:
            op.replace_tensors(alive)
        return {key: freed for key, freed in stand_ins.items() if id(freed) not in alive}

    def _candidates(self, ops: Sequence[RecordedOp]) -> dict[int, tuple[weakref.ref[Any], FreedTensor]]:
        """Return the large tensors, except an input or output of a possible origin, since a stop shows those."""
        made = {id(each) for op in ops for each in op.outputs}
        large: dict[int, Any] = {}
        spared: set[int] = set()
        for op in ops:
            tensors = [*op.inputs, *op.outputs]
            large |= {id(each): each for each in tensors if _is_large(each)}
            spared |= {id(each) for each in op.inputs if id(each) not in made and self._flaws_of(each)}
            if self._may_be_origin(op) or _reads_small_variable(op):
                spared |= set(map(id, tensors))
        return {
            key: (weakref.ref(each), FreedTensor(each.dtype, self._flaws_of(each), tuple(each.shape)))
            for key, each in large.items()
            if key not in spared
        }

    def _may_be_origin(self, op: RecordedOp) -> bool:
        gives = [flaws for each in op.outputs if (flaws := self._flaws_of(each))]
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


def _reads_small_variable(op: RecordedOp) -> bool:
    if op.type != "ReadVariableOp" or isinstance(op.outputs[0], FreedTensor):
        return False
    return devices.bytes_of(op.outputs[0]) <= _SMALL_VARIABLE_BYTES
