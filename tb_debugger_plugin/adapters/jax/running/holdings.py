"""JAX has no model object to ask. This follows the state from the results of one call to the arguments of the next."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ....agent.values import State, Value
from ....tensors.dtypes import Array
from ...common.identity import free_name
from ..analysis.bookkeeping import Books
from ..analysis.layout import Slot
from ..values import is_gone, value_of_array
from .call import Call

_MOST_HELD = 16
_OUTSIDE = "A JAX array cannot be changed in place. Set it at a stop inside the jitted step, such as a step's start."
_NOT_RETURNED = "The jitted function does not return it, so the program would go on with the old value."
_UPDATED_ELSEWHERE = "The update is made outside this call, from the program's own arrays, which cannot be changed."


class Model:
    """This is one set of weights that is trained. To the agent it is also the optimizer that updates them."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.weights: list[Callable[[], Any]] = []  # These are weak references to the arrays that they are now.
        self.books = Books()  # These are of the function that updates it.
        self.updated_by = ""  # This is the role of the call that updates it, once one has been seen.
        self.awaits_update = False
        self.is_dropping = False  # The update that it awaits is to be skipped.
        self.steps_in_a_row = 0  # So many calls have each been given the weights that the one before returned.

    def has(self, weights: Sequence[Any]) -> bool:
        """A NumPy array may have been changed in place, so it never counts as the same."""
        return 0 < len(weights) == len(self.weights) and all(
            held() is each and not isinstance(each, np.ndarray)
            for held, each in zip(self.weights, weights, strict=True)
        )


class _Held(NamedTuple):
    """These arrays are the state of one kind of call."""

    slots: Sequence[Slot]
    references: Sequence[Callable[[], Any]]


def reference_to(array: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(array)
    except TypeError:
        return lambda: array


class Holdings:
    """Between calls it refers to the arrays only weakly, so they go when the program lets go of them."""

    def __init__(self) -> None:
        self.call: Call | None = None
        self.models: dict[tuple[str, ...], Model] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._held: dict[tuple[int, str], _Held] = {}
        self._pinned: Sequence[Any] = ()
        self._index: dict[str, tuple[Slot, Callable[[], Any], bool]] | None = None

    def prefix_for(self, shapes: Mapping[str, tuple[int, ...]], out: Collection[str], word: str) -> str:
        """Another model's weights get a prefix if their paths are taken, as `Dense_0/kernel` so often is."""

        def is_taken(prefix: str) -> bool:
            return any(
                prefix + name in out or self._shapes.get(prefix + name, shape) != shape
                for name, shape in shapes.items()
            )

        prefix = ""
        if word or is_taken(""):
            prefix = free_name(word or "model", lambda name: name == "model" or is_taken(f"{name}/")) + "/"
        self._shapes.update({prefix + name: shape for name, shape in shapes.items()})
        return prefix

    def weights_among(self, arguments: Sequence[Any]) -> tuple[Model | None, dict[int, str]]:
        """Gives the model whose weights a call is given, and their names by their places."""
        places = {id(each): place for place, each in enumerate(arguments)} if self.models else {}
        for model in sorted(self.models.values(), key=lambda each: not each.awaits_update):
            held = zip(model.names, (each() for each in model.weights), strict=False)
            if found := {places[id(array)]: name for name, array in held if array is not None and id(array) in places}:
                return model, found
        return None, {}

    def enter(self, call: Call) -> Call | None:
        """Gives the call that this one is inside, if there is one."""
        outer, self.call, self._index = self.call, call, None
        return outer

    def leave(self, call: Call, outer: Call | None, pins: bool) -> None:
        """With `pins`, the arrays stay until the next call, since Live or Health will read them as the step ends."""
        program, self.call = call.program, outer
        if slots := program.layout.state:
            arrays = [self._array(call, each) for each in slots]
            self.hold(program.model, program.role, slots, arrays, pins)
        self._index = None

    def hold(self, model: Model | None, role: str, slots: Sequence[Slot], arrays: Sequence[Any], pins: bool) -> None:
        references = list(map(reference_to, arrays))
        self._held.pop(key := (id(model), role), None)
        self._held[key], self._pinned, self._index = _Held(slots, references), arrays if pins else (), None
        if len(self._held) > _MOST_HELD:
            del self._held[next(iter(self._held))]
        if model and role != "update":
            model.weights = references[: len(model.names)]
            return
        newer = {slot.name: each for slot, each in zip(slots, references, strict=True)}
        for each in self.models.values():
            each.weights = [newer.get(name, old) for name, old in zip(each.names, each.weights, strict=False)]

    def slots_of(self, model: Model) -> list[Slot]:
        return [self._entries()[name][0] for name in model.names]

    @staticmethod
    def _array(call: Call, slot: Slot) -> Any:
        return call.arguments[slot.place] if call.outputs is None or slot.result is None else call.outputs[slot.result]

    def _entries(self) -> dict[str, tuple[Slot, Callable[[], Any], bool]]:
        """Each says whether it is of the call that is running. An evaluation brings newer arrays, and no more."""
        if self._index is None:
            index: dict[str, tuple[Slot, Callable[[], Any], bool]] = {}
            groups = [(role, each.slots, each.references, False) for (_, role), each in self._held.items()]
            if call := self.call:
                slots: Sequence[Slot] = call.program.layout.state
                groups.append((call.program.role, slots, [partial(self._array, call, each) for each in slots], True))
            for role, slots, references, is_running in groups:
                for slot, reference in zip(slots, references, strict=True):
                    if role in ("update", "evaluation") and slot.name in index:
                        slot = slot._replace(layer=index[slot.name][0].layer, trained=index[slot.name][0].trained)
                    index[slot.name] = slot, reference, is_running
            self._index = index
        return self._index

    def array(self, name: str) -> Any:
        entry = self._entries().get(name)
        return None if entry is None or is_gone(array := entry[1]()) else array

    def has_lost_weights(self) -> bool:
        return any(slot.trained and self.array(name) is None for name, (slot, *_) in self._entries().items())

    def state(self) -> Iterator[State]:
        for name, (slot, _, is_running) in self._entries().items():
            if self.array(name) is not None:
                write = self._writer(slot) if is_running else _OUTSIDE
                yield State(name, slot.kind, partial(self._read, name), write, slot.layer, slot.trained)

    def _read(self, name: str) -> Value:
        """It goes by the name, since Health reads a weight again after the update has replaced its array."""
        return value_of_array(self.array(name))

    def _writer(self, slot: Slot) -> Callable[[Array], None] | str:
        call = self.call
        assert call is not None
        if (result := slot.result) is None or call.program.compilation is None:
            return _UPDATED_ELSEWHERE if call.program.role == "gradient" else _NOT_RETURNED
        return partial(call.set_argument, slot.place) if call.outputs is None else partial(call.set_output, result)
