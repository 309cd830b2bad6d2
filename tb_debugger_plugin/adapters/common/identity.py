"""Facts about a framework's objects, kept outside them so that they still pickle and copy."""

import bisect
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

_Fact = TypeVar("_Fact")
_TRIED_IN_TURN = 16


class Reference(weakref.ref[Any]):
    """A weak reference that can be told from the program's own."""

    __slots__ = ()


class IdentityMap(Generic[_Fact]):
    """A weak map by identity, since tensors and layers cannot be compared or hashed in the usual way."""

    def __init__(self) -> None:
        # The key is the object's id. Code that runs at every step reads this itself, to save a call.
        self.entries: dict[int, tuple[Reference, _Fact]] = {}

    def __setitem__(self, key: object, fact: _Fact) -> None:
        entries, place = self.entries, id(key)
        entries[place] = Reference(key, lambda _: entries.pop(place, None)), fact

    def get(self, key: object) -> _Fact | None:
        entry = self.entries.get(id(key))
        return entry[1] if entry else None

    def discard(self, key: object) -> None:
        self.entries.pop(id(key), None)

    def items(self) -> Iterator[tuple[Any, _Fact]]:
        for reference, fact in list(self.entries.values()):
            if (key := reference()) is not None:
                yield key, fact


class NameMap(IdentityMap[str]):
    """Objects' names, which knows at once whether a living object has a given name."""

    def __init__(self) -> None:
        super().__init__()
        self._owners: dict[str, Reference] = {}

    def __setitem__(self, key: object, name: str) -> None:
        super().__setitem__(key, name)
        self._owners[name] = self.entries[id(key)][0]

    def is_taken(self, name: str) -> bool:
        owner = self._owners.get(name)
        return owner is not None and self.get(owner()) == name


def existing(kind: type | tuple[type, ...]) -> list[Any]:
    """Return those that the program made before the debugger was attached."""
    objects = gc.get_objects()
    kinds = {each for each in set(map(type, objects)) if issubclass(each, kind)}
    return [each for each in objects if type(each) in kinds] if kinds else []


def with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(with_subclasses, kind.__subclasses__()))


def free_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """Return `name`, or `name_2` and so on. Among many namesakes it searches by halves, and may pass over a gap."""

    def numbered(number: int) -> str:
        return name if number == 1 else f"{name}_{number}"

    low, high = 0, 1
    while is_taken(numbered(high)):
        low, high = high, high + 1 if high < _TRIED_IN_TURN else 2 * high
    return numbered(bisect.bisect(range(high), False, low + 1, key=lambda number: not is_taken(numbered(number))))
