"""The values that conditions and log points read."""

from collections.abc import Callable, Iterable, Mapping

from ...schema.decisions import NoValueYet, Variables
from ...schema.moment import Moment
from ...tensors.dtypes import Array
from ...tensors.libraries import Library, OperandInfo
from ..steps import Steps
from ..values import State, Value


class Operands:
    """The last two values of each operand. Training and evaluation each have their own, for `prev`."""

    def __init__(
        self, steps: Steps, state: Callable[[], Iterable[State]], variables: Callable[[], Variables | None]
    ) -> None:
        self._has_updated = False  # An optimizer has run since the step began.
        self._framework: Library | None = None
        self._steps, self._state = steps, state
        self.variables = variables
        self._values: dict[tuple[str, bool], list[tuple[Value, Moment]]] = {}  # The newest comes first.

    def step_began(self) -> None:
        self._has_updated = False

    def update_ended(self) -> None:
        self._has_updated = True

    def note(self, name: str, value: Value, moment: Moment, back: int) -> None:
        key = name, moment.batch is not None
        self._values[key] = [(value, moment), *self._values.get(key, [])[:back]]

    def note_state(self, wanted: Mapping[str, int], only_new: bool = False) -> None:
        """Keep the wanted weights at a step's start, so that `prev` of one is its value one step earlier."""
        self._values = {key: values for key, values in self._values.items() if key[0] in wanted}
        for item in self._state() if wanted else ():
            is_known = only_new and (item.name, False) in self._values
            if wanted.get(item.name) and item.kind != "weight_gradient" and not is_known:
                self.note(item.name, item.read().snapshot(), self._steps.moment, 1)

    def note_edit(self, name: str, value: Value, is_state: bool) -> None:
        """Put an edited value in place of the one that was noted, since the step goes on from it."""
        values = self._values.get((name, self._steps.is_evaluating))
        if values and values[0][1].step == self._steps.moment.step and not (is_state and self._has_updated):
            values[0] = value.snapshot(), values[0][1]

    def forget(self) -> None:
        """Drop all values. None is noted while no condition is active, so they would no longer be the previous ones."""
        self._values = {}

    def info(self, name: str) -> OperandInfo:
        library = next((values[0][0].library for key, values in self._values.items() if key[0] == name), None)
        if not (library or self._framework):
            self._framework = next((each.read().library for each in self._state() if each.kind == "weight"), None)
        weights = (each for each in self._state() if f"{each.name}.grad" == name) if name.endswith(".grad") else ()
        is_none = next((not each.has_gradient for each in weights if each.has_gradient is not None), None)
        return OperandInfo(library or self._framework, is_none)

    def operand(self, name: str, back: int, now: Moment) -> tuple[Array, Moment]:
        evaluating = now.batch is not None
        item = next((each for each in self._state() if each.name == name and each.kind != "weight_gradient"), None)
        if item and not back:
            return item.read().numpy(), now
        values = self._values.get((name, evaluating)) or self._values.get((name, not evaluating), [])
        place = 0 if item and self._has_updated else back
        if place >= len(values):
            raise NoValueYet(name, back)
        return values[place][0].numpy(), values[place][1]
