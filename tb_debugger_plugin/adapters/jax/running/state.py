"""The weights, buffers and optimizer state, followed from the outputs of one call to the arguments of the next."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax

from ....agent.values import State, Value
from ....tensors.dtypes import Array
from ..analysis.roles import Slot
from ..values import value_of_array
from .call import Call
from .models import Model, Models, Reference, references_to

_MOST_HELD = 16
_OUTSIDE = "A JAX array cannot be changed in place. Set it at a stop inside the jitted step, such as a step's start."
_NOT_RETURNED = "The jitted function does not return it, so the program would go on with the old value."
_UPDATED_ELSEWHERE = "The update is made outside this call, from the program's own arrays, which cannot be changed."

_Entry = tuple[Slot, Reference | None]  # Without a reference, the array is read from the call that is running.


class StateTracker:
    """The state by name. Between calls it refers to the arrays weakly, so they go when the program lets go of them."""

    def __init__(self, models: Models) -> None:
        self.call: Call | None = None  # The innermost that is running.
        self._models = models
        self._held: dict[tuple[int, str], tuple[Sequence[Slot], list[Reference]]] = {}  # By model and role of a call.
        self._pinned: Sequence[Any] = ()
        self._index: dict[str, _Entry] | None = None  # A cache of `_entries`.

    def enter(self, call: Call) -> Call | None:
        """Read the state from this call from now on. Return the call that it is inside, if there is one."""
        outer = self.call
        self.call = call
        self._index = None
        return outer

    def leave(self, call: Call, outer: Call | None, pins: bool) -> None:
        """Hold the state that the call leaves. `pins` keeps it alive for Live or Health to read as the step ends."""
        function = call.function
        self.call = outer
        self._index = None
        if slots := function.roles.state:
            self._hold(function.model, function.role, slots, call.arrays_of(slots), pins)

    def unpin(self) -> None:
        self._pinned = ()

    def tracked(self) -> Iterator[tuple[Slot, Any]]:
        """Return the weights and buffers, each with its array unless that is gone."""
        slots = (slot for slot, _ in self._entries().values() if slot.kind in ("weight", "buffer"))
        return ((slot, self.array(slot.name)) for slot in slots)

    def hold_weights(self, model: Model, weights: Sequence[Any], pins: bool) -> None:
        """Hold the weights that eager code has made."""
        self._hold(model, "gradient", [self._entries()[name][0] for name in model.names], weights, pins)
        self._index = None

    def _hold(self, model: Model | None, role: str, slots: Sequence[Slot], arrays: Sequence[Any], pins: bool) -> None:
        references = references_to(arrays)
        self._held.pop(key := (id(model), role), None)
        self._held[key] = slots, references
        self._pinned = arrays if pins else ()
        if len(self._held) > _MOST_HELD:
            del self._held[next(iter(self._held))]
        if model and role != "update":
            model.set_weights(references[: len(model.names)])
            return
        newer = {slot.name: each for slot, each in zip(slots, references, strict=True)}
        for each in self._models:
            each.set_weights([newer.get(name, old) for name, old in zip(each.names, each.weights, strict=False)])

    def _entries(self) -> dict[str, _Entry]:
        """Return each tensor from the latest call that has it. An evaluation brings newer arrays, and no more."""
        if self._index is None:
            index: dict[str, _Entry] = {}
            groups: list[tuple[str, Any, Any]] = [(role, *each) for (_, role), each in self._held.items()]
            if function := self.call and self.call.function:
                groups.append((function.role, function.roles.state, [None] * len(function.roles.state)))
            for role, slots, references in groups:
                for slot, reference in zip(slots, references, strict=True):
                    if role in ("update", "evaluation") and (older := index.get(slot.name)):
                        slot = slot._replace(layer=older[0].layer, trained=older[0].trained)
                    index[slot.name] = slot, reference
            self._index = index
        return self._index

    def array(self, name: str) -> Any:
        """Return the array of this name, or None if there is none, or it has been freed or donated."""
        slot, reference = self._entries().get(name, (None, None))
        array = reference() if reference else slot and self.call and self.call.arrays_of([slot])[0]
        return None if isinstance(array, jax.Array) and array.is_deleted() else array

    def has_lost_weights(self) -> bool:
        return any(slot.trained and self.array(name) is None for name, (slot, _) in self._entries().items())

    def state(self) -> Iterator[State]:
        for name, (slot, reference) in self._entries().items():
            if self.array(name) is not None:
                write = _OUTSIDE if reference or not self.call else _writer(self.call, slot)
                yield State(name, slot.kind, partial(self._read, name), write, slot.layer, slot.trained)

    def _read(self, name: str) -> Value:
        """Read it by its name, since Health reads a weight again after the update has replaced its array."""
        return value_of_array(self.array(name))


def _writer(call: Call, slot: Slot) -> Callable[[Array], None] | str:
    if slot.result is None or call.function.jit_options is None:
        return _UPDATED_ELSEWHERE if call.function.role == "gradient" else _NOT_RETURNED
    return partial(call.edit_argument, slot.place) if call.outputs is None else partial(call.edit_output, slot.result)
