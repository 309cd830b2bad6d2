"""The values that a program holds on to for conditions and for the next stop."""

from collections.abc import Callable, Iterable, Sequence

from ...schema.decisions import NoValueYet
from ...tensors.dtypes import Array
from ...tensors.limits import MIB
from ..values import State, Value
from .pauses import Shown

_UNASKED_BYTES = 2048 * MIB  # Of tensors that are kept only in case the user looks at them.


class Captures:
    def __init__(self) -> None:
        self.kept: dict[str, Shown] = {}
        self._bytes = 0
        self._operands: dict[str, list[Value]] = {}  # Newest first.

    def has_room(self, value: Value) -> bool:
        return self._bytes + value.nbytes <= _UNASKED_BYTES

    def keep(self, name: str, item: Shown) -> None:
        replaced = self.kept.pop(name, None)
        self.kept[name] = item
        self._bytes += item.value.nbytes - (replaced.value.nbytes if replaced else 0)

    def drop_kept(self) -> None:
        self.kept, self._bytes = {}, 0

    def note_operand(self, name: str, value: Value, back: int) -> None:
        self._operands[name] = [value, *self._operands.get(name, [])[:back]]

    def note_state(self, state: Iterable[State], operands: dict[str, int], only_new: bool = False) -> None:
        """At a step's start, so that prev() of a weight is its value one step earlier."""
        self._operands = {name: values for name, values in self._operands.items() if name in operands}
        for item in state if operands else ():
            if (
                operands.get(item.name)
                and item.kind != "weight_gradient"
                and not (only_new and item.name in self._operands)
            ):
                self.note_operand(item.name, item.read().snapshot(), 1)

    def operand(self, state: Callable[[], Iterable[State]], updated: bool, name: str, back: int) -> Array:
        """`updated` says that an optimizer has run since the step started."""
        item = next((each for each in state() if each.name == name and each.kind != "weight_gradient"), None)
        if item and not back:
            return item.read().numpy()
        values = self._operands.get(name, [])
        place = 0 if item and updated else back
        if place >= len(values):
            raise NoValueYet(name, back)
        return values[place].numpy()

    def everything(self, first: Sequence[str], state: Iterable[State], step: int) -> dict[str, Shown]:
        """For a stop: the named tensors first, then the latest ones, then the weights."""
        shown = dict(reversed(self.kept.items()))
        for item in sorted(state, key=lambda each: each.kind == "optimizer"):
            if copy := shown.get(item.name):  # A weight's gradient, which is better read where it lives.
                copy.sent = True
            shown[item.name] = _shown_state(item, step)
        return {name: shown[name] for name in (*first, *shown) if name in shown}


def _shown_state(item: State, step: int) -> Shown:
    def write(array: Array) -> Value:
        assert item.write is not None
        item.write(array)
        return item.read()

    return Shown(item.read(), step, write if item.write else None, is_state=True)
