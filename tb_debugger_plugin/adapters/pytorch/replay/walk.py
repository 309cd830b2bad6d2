"""The walk over all that the user's code can reach from a model, which notes how to undo a change to each thing."""

import array
import functools
import logging
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ....agent.stacks import is_users, is_users_class, is_users_module
from ....tensors.limits import MIB
from .. import private
from ..recording.calls import Packed
from .stand_ins import stand_in
from .tables import CONTAINERS, ClassAttributes, Globals, Slots, Table

# These bound the walk. The modules and their own attributes count for nothing, and what is nearest to them goes first.
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 500_000
_MOST_ARRAY_BYTES = 64 * MIB
_FEW = 100  # A container with more items is probably data, and is looked into last.
_LONGEST_NAME = 8

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_LEAVES = (np.generic, logging.Logger, types.FrameType, types.TracebackType, *weakref.ProxyTypes)
# The state of these packages goes together with some that is out of Python's sight.
_LEFT_ALONE = (__name__.partition(".")[0] + ".", "torch.", "deepspeed.", "weakref", "_weakrefset")
_ENGINES = ("deepspeed.", "torch.distributed.fsdp.fully_sharded_data_parallel")  # Only the model inside is entered.
_ENTERED = ("torch.nn.", "torch.optim.", "torch.utils.data.")
# A library's class with one of these is an iterator, a stream, a queue or a thread.
_OUTSIDE = frozenset({"__next__", "fileno", "flush", "writerow", "put_nowait", "is_alive"})
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_WRAPPERS = (*_METHODS, partial, property, staticmethod, classmethod)
_WRAPPED = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
_CELL = vars(types.CellType)["cell_contents"]


class Place(NamedTuple):
    """The way to an object."""

    step: str
    parent: "Place | None" = None
    owner: int | None = None  # The identity of the nearest object that has methods, unless that is a module.
    in_library: bool = False  # It is inside a library's object, by whose name it goes.
    is_shared: bool = False  # Another thread's code names it, so a change may be that thread's work.

    @property
    def name(self) -> str:
        place: Place | None = self
        steps = []
        while place:
            steps += [place.step] if place.step else []
            place = place.parent
        return "".join(reversed(steps[:_LONGEST_NAME])).lstrip(".")


class Walk:
    """What has to be undone. It puts a stand-in in the place of each thing whose use cannot be."""

    def __init__(self, on_use: Callable[[Any, Place], Any], shared: Collection[str], locks_arrays: bool) -> None:
        """`shared` has the names that other threads use. `locks_arrays` makes those too large to copy read-only."""
        self._on_use, self._shared, self._locks_arrays = on_use, shared, locks_arrays
        self._undo: list[tuple[int | None, Callable[[], object]]] = []
        self._seen: dict[int, Any] = {}
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._placed: dict[Table, dict[Any, tuple[Any, Any]]] = {}
        self._near: deque[tuple[Any, Place, bool]] = deque()
        self._far: deque[tuple[Any, Place, bool]] = deque()
        self._objects, self._items, self._bytes = _MOST_OBJECTS, _MOST_ITEMS, _MOST_ARRAY_BYTES
        self._is_users: Callable[[type], bool] = functools.cache(is_users_class)
        self._is_outside: Callable[[type], bool | None] = functools.cache(self._is_outside_class)
        self._layout: Callable[[type], tuple[list[Any], bool]] = functools.cache(_layout)

    def visit(self, roots: Iterable[tuple[str, Any]]) -> None:
        self._near.extend((item, Place(name), True) for name, item in roots)
        while self._near or self._far:
            item, place, is_free = (self._near or self._far).popleft()
            if id(item) not in self._seen and (is_free or self._objects > 0):
                self._seen[id(item)] = item
                self._objects -= not is_free
                with suppress(Exception):  # An object may refuse even to be looked at.
                    self._save(item, type(item), place)

    def on_exit(self, undo: Callable[[], object], place: Place | None = None) -> None:
        if not (place and place.is_shared):
            self._undo.append((place.owner if place else None, undo))

    def restore(self, but_for: Collection[int | None]) -> None:
        """Undo every change, except in these owners. Half of such an object's state would not fit the other half."""
        for table, placed in self._placed.items():
            for key, item in table.read().items():
                if key in placed and placed[key][0] is item:
                    table.write(key, placed[key][1])
        for owner, undo in reversed(self._undo):
            if owner is None or owner not in but_for:
                with suppress(Exception):  # One object that refuses must not cost the others.
                    undo()
        del self._is_outside  # It refers to this walk, whose copies would then wait for a collection.

    def _save(self, item: Any, kind: type, place: Place) -> None:
        if issubclass(kind, torch.nn.Module) and kind.__module__.startswith(_ENGINES):
            self._near.extend((each, place, True) for each in item.children())
        elif issubclass(kind, torch.nn.Module):
            self._save_object(item, kind, Place(kind.__name__))
        elif issubclass(kind, torch.Tensor):
            self._save_tensor(item, place)
        elif issubclass(kind, CONTAINERS):
            self._save_table(Table(item), place)
            if kind not in CONTAINERS:
                self._save_object(item, kind, place)
        elif issubclass(kind, tuple):
            self._items -= len(item)
            self._follow(enumerate(item) if len(item) <= max(self._items, _FEW) else (), place, len(item) > _FEW)
        elif issubclass(kind, np.ndarray | bytearray | array.array):
            self._save_array(item, place)
        elif state := _random_state(item, kind):
            self.on_exit(state, place)
        elif issubclass(kind, type):
            self._near.extend((base, place, True) for base in item.__bases__)
            if self._is_users(item):
                self._save_table(ClassAttributes(item, has_names=True), Place(item.__name__))
        elif issubclass(kind, types.ModuleType):
            if is_users_module(item):
                self._save_table(Table(vars(item), has_names=True), Place(item.__name__), is_far=True)
        elif kind is types.FunctionType:
            self._save_function(item, place)
        elif issubclass(kind, _WRAPPERS) or kind is weakref.ref:
            parts = [item()] if kind is weakref.ref else [getattr(item, name, None) for name in _WRAPPED]
            self._near.extend((each, place, False) for each in parts if type(each) not in _ATOMS)
        elif kind is Packed or not (_is_left_alone(kind) or self._needs_stand_in(item)):
            has_methods = self._layout(kind)[1]
            is_library = has_methods and not self._is_users(kind)
            owner = id(item) if has_methods and not place.in_library else place.owner
            self._save_object(item, kind, Place("", place, owner, place.in_library or is_library, place.is_shared))

    def _save_object(self, item: Any, kind: type, place: Place) -> None:
        if slots := self._layout(kind)[0]:
            self._save_table(Slots({each.__name__: (each, item) for each in slots}), place)
        self._near.append((kind, place, True))
        if kind.__dictoffset__ and id(attributes := object.__getattribute__(item, "__dict__")) not in self._seen:
            self._seen[id(attributes)] = attributes
            self._save_table(Table(attributes, has_names=True), place, is_free=issubclass(kind, torch.nn.Module))

    def _save_function(self, function: Any, place: Place) -> None:
        code, own = function.__code__, Place(function.__name__)
        if not is_users(code.co_filename):
            self._near.append((vars(function).get("__wrapped__"), place, False))
            return
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._save_table(Slots({name: (_CELL, cell) for name, cell in cells}), Place(""))
        self._save_table(Globals(function.__globals__, set(_names_in(code))), Place(""))
        self._save_table(Table(vars(function), has_names=True), own)
        self._near.extend((each, own, False) for each in (function.__defaults__, function.__kwdefaults__) if each)

    def _save_table(self, table: Table, place: Place, is_far: bool = False, is_free: bool = False) -> None:
        if (size := len(table)) > _FEW and not is_free:
            if size > self._items:
                self.on_exit(partial(table.cut_back, size), place)
                return
            self._items, is_far = self._items - size, True
        entries = table.read()
        self.on_exit(partial(table.restore, entries, self._shared), place)
        self._follow(entries.items(), place, is_far, table, is_free)

    def _follow(
        self, entries: Iterable[Any], place: Place, is_far: bool, table: Table | None = None, is_free: bool = False
    ) -> None:
        has_names, room = table is not None and table.has_names, self._objects
        for key, item in entries:
            is_known = id(item) in self._stand_ins
            if (kind := type(item)) in _ATOMS or (id(item) in self._seen and not is_known):
                continue
            is_model = issubclass(kind, torch.nn.Module | torch.nn.Parameter)
            if not (is_model or is_free or is_known) and (room := room - 1) < 0:
                continue
            step = "" if place.in_library else f".{key}" if has_names else f"[{key!r}]" * (type(key) in _ATOMS)
            is_shared = place.is_shared or (has_names and key in self._shared)
            inner = Place(step, place, place.owner, place.in_library, is_shared)
            with suppress(Exception):
                if table is not None and not is_model and (other := self._stand_in(item, inner)) is not item:
                    table.write(key, other)
                    self._placed.setdefault(table, {})[key] = other, item
            queue = self._far if (is_far or place.in_library) and not is_model else self._near
            queue.append((item, inner, is_free or is_model))

    def _stand_in(self, item: Any, place: Place) -> Any:
        """Return what the replay is to find in the item's place. For most, that is the item."""
        if known := self._stand_ins.get(id(item)):
            return known[0]
        other, kind = item, type(item)
        if issubclass(kind, _METHODS) and self._needs_stand_in(item.__self__):
            other = getattr(self._stand_in(item.__self__, place), item.__name__)
        elif kind is partial and any(map(self._needs_stand_in, (getattr(item.func, "__self__", None), *item.args))):
            function, *args = (self._stand_in(each, place) for each in (item.func, *item.args))
            other = partial(function, *args, **item.keywords)
        elif issubclass(kind, tuple) and len(item) <= _FEW and any(map(self._needs_stand_in, item)):
            other = tuple.__new__(kind, [self._stand_in(each, place) for each in item])
        elif self._needs_stand_in(item):
            other = stand_in(item, partial(self._on_use, item, place))
        if other is not item:
            self._stand_ins[id(item)] = other, item
            self._stand_ins[id(other)] = other, other  # A table may be reached twice, as a module's globals are.
            self._seen[id(other)] = other
        return other

    def _needs_stand_in(self, item: Any) -> bool:
        """Return whether it has state outside Python's objects, or a lock, which shows that threads share its state."""
        if (is_outside := self._is_outside(kind := type(item))) is not None:
            return is_outside and not any(item is each for each in (sys.stdout, sys.stderr, sys.__stdout__))
        attributes = object.__getattribute__(item, "__dict__") if kind.__dictoffset__ else {}
        return any(hasattr(each, "acquire") for each in set(map(type, list(attributes.values())[:_FEW])))

    def _is_outside_class(self, kind: type) -> bool | None:
        """Return None if that depends on what an instance holds."""
        saved = (*_LEAVES, *CONTAINERS, torch.nn.Module, torch.Tensor, np.ndarray, type, types.ModuleType)
        if issubclass(kind, (*saved, random.Random, types.SimpleNamespace)) or hasattr(kind, "__get__"):
            return False
        if any(_OUTSIDE & vars(base).keys() for base in kind.__mro__ if not self._is_users(base)):
            return True
        return False if self._is_users(kind) or _is_left_alone(kind) or not self._layout(kind)[1] else None

    def _save_tensor(self, tensor: Any, place: Place) -> None:
        """Note what the guard does not see: a hook, and an assignment to `.data`."""
        if tensor.requires_grad and tensor.is_leaf:
            self._near.extend((each, Place("a hook"), False) for each in private.gradient_hook_tables(tensor) if each)
        elif private.has_plain_storage(tensor) and not tensor.requires_grad:
            self.on_exit(partial(_rebind, tensor, tensor.data), place)

    def _save_array(self, item: Any, place: Place) -> None:
        numbers = np.asarray(item)
        if place.is_shared or not numbers.flags.writeable:
            return
        if numbers.nbytes <= self._bytes:
            self._bytes -= numbers.nbytes
            is_array = issubclass(type(item), np.ndarray)  # A view of another kind would keep it from growing.
            self.on_exit(
                partial(_refill, numbers, numbers.copy()) if is_array else partial(_fill, item, item[:]), place
            )
        elif self._locks_arrays and numbers.flags.owndata:
            numbers.flags.writeable = False
            self.on_exit(partial(numbers.setflags, write=True))


def _random_state(item: Any, kind: type) -> Callable[[], object] | None:
    """Return what sets a random generator back, or None if it is no such thing."""
    if issubclass(kind, torch.Generator):
        return partial(item.set_state, item.get_state())
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        source = getattr(item, "bit_generator", item)
        return partial(setattr, source, "state", source.state)
    if issubclass(kind, np.random.RandomState):
        return partial(item.set_state, item.get_state(legacy=False))
    return partial(item.setstate, item.getstate()) if issubclass(kind, random.Random) else None


def _rebind(tensor: Any, data: Any) -> None:
    if private.storage_key(tensor) != private.storage_key(data):
        tensor.data = data


def _refill(numbers: Any, earlier: Any) -> None:
    if numbers.tobytes() != earlier.tobytes():
        numbers[...] = earlier


def _fill(sequence: Any, earlier: Any) -> None:
    if sequence != earlier:
        sequence[:] = earlier


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


def _layout(kind: type) -> tuple[list[Any], bool]:
    """Return the descriptors of its slots, and whether it has methods that keep its attributes in step."""
    slotted = (base for base in kind.__mro__ if "__slots__" in vars(base))
    slots = [each for base in slotted for each in vars(base).values() if type(each) is types.MemberDescriptorType]
    names = (name for base in kind.__mro__ for name, each in vars(base).items() if type(each) is types.FunctionType)
    return slots, any(not name.startswith("_") or name in ("__next__", "__call__") for name in names)


def _is_left_alone(kind: type) -> bool:
    module = str(kind.__module__)
    return issubclass(kind, _LEAVES) or (module.startswith(_LEFT_ALONE) and not module.startswith(_ENTERED))
