"""One way to read and write the places in which Python keeps objects: items, attributes, slots and variables."""

import operator
from collections import OrderedDict, deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

MISSING: Any = object()
CONTAINERS = (OrderedDict, dict, list, deque, set)


class Table:
    """A container's items. A subclass's own methods are left out, since they may refuse a change or count it."""

    def __init__(self, holder: Any, has_names: bool = False) -> None:
        self.has_names = has_names  # Its keys are names in the program's code.
        self._holder = holder
        self._base: Any = next((each for each in CONTAINERS if issubclass(type(holder), each)), None)

    def __len__(self) -> int:
        return int(self._base.__len__(self._holder))

    def read(self) -> dict[Any, Any]:
        base = self._base
        return dict(
            list(base.items(self._holder)) if issubclass(base, dict) else enumerate(base.__iter__(self._holder))
        )

    def write(self, key: Any, item: Any) -> None:
        if item is MISSING:
            self._base.__delitem__(self._holder, key)
        else:
            self._base.__setitem__(self._holder, key, item)

    def cut_back(self, size: int) -> None:
        """Take off what has been added to a list or a dict that was too large to be read."""
        while self._base is not set and len(self) > size:
            (self._base.popitem if issubclass(self._base, dict) else self._base.pop)(self._holder)

    def restore(self, earlier: Mapping[Any, Any], left_alone: Collection[str]) -> None:
        """Put back what `read` gave, but for the names that are `left_alone`."""
        now, base = self.read(), self._base
        if len(now) == len(earlier) and all(map(operator.is_, now.values(), earlier.values())) and [*now] == [*earlier]:
            return
        if self.has_names:  # Other threads may be reading these, so they are never emptied.
            for key in now.keys() | earlier.keys():
                is_import = key not in earlier and type(now[key]) is type(operator)  # It would not be made again.
                if now.get(key, MISSING) is not earlier.get(key, MISSING) and not (key in left_alone or is_import):
                    self.write(key, earlier.get(key, MISSING))
            return
        base.clear(self._holder)
        if issubclass(base, dict):
            for key, item in earlier.items():
                self.write(key, item)
        else:
            (base.update if base is set else base.extend)(self._holder, earlier.values())


class Globals(Table):
    """Those of a module's variables that one function names."""

    def __init__(self, variables: dict[str, Any], names: Collection[str]) -> None:
        super().__init__(variables, has_names=True)
        self._names = names

    def __len__(self) -> int:
        return len(self._names)

    def read(self) -> dict[Any, Any]:
        return {name: self._holder[name] for name in self._names if name in self._holder}


class ClassAttributes(Table):
    """A class's own attributes."""

    def __len__(self) -> int:
        return len(vars(self._holder))

    def read(self) -> dict[Any, Any]:
        return dict(vars(self._holder))

    def write(self, key: Any, item: Any) -> None:
        type.__delattr__(self._holder, key) if item is MISSING else type.__setattr__(self._holder, key, item)


class Slots(Table):
    """Places that each have a name, a descriptor and an object: an instance's `__slots__`, or a closure's cells."""

    def __init__(self, places: Mapping[str, tuple[Any, Any]]) -> None:
        super().__init__(places, has_names=True)

    def read(self) -> dict[Any, Any]:
        found = {}
        for name, (descriptor, owner) in self._holder.items():
            with suppress(AttributeError, ValueError):  # It is empty.
                found[name] = descriptor.__get__(owner)
        return found

    def write(self, key: Any, item: Any) -> None:
        descriptor, owner = self._holder[key]
        descriptor.__delete__(owner) if item is MISSING else descriptor.__set__(owner, item)
