"""This keeps facts about a framework's objects outside them, so that they still pickle and copy."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

_Fact = TypeVar("_Fact")


class IdentityMap(Generic[_Fact]):
    """It is a weak map by identity, since tensors and layers cannot be compared or hashed in the usual way."""

    def __init__(self) -> None:
        # The key is the object's id. Code that runs at every step reads this itself, to save a call.
        self.entries: dict[int, tuple[weakref.ref[Any], _Fact]] = {}

    def __setitem__(self, key: object, fact: _Fact) -> None:
        entries, place = self.entries, id(key)
        entries[place] = weakref.ref(key, lambda _: entries.pop(place, None)), fact

    def get(self, key: object) -> _Fact | None:
        entry = self.entries.get(id(key))
        return entry[1] if entry else None

    def discard(self, key: object) -> None:
        self.entries.pop(id(key), None)

    def items(self) -> Iterator[tuple[Any, _Fact]]:
        for reference, fact in list(self.entries.values()):
            if (key := reference()) is not None:
                yield key, fact


def existing(kind: type) -> list[Any]:
    """Gives those that the program made before the debugger was attached."""
    objects = gc.get_objects()
    kinds = {each for each in set(map(type, objects)) if issubclass(each, kind)}
    return [each for each in objects if type(each) in kinds] if kinds else []


def unique(name: str, taken: set[str]) -> str:
    candidates = (name if number == 1 else f"{name}_{number}" for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
