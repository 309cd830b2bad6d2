"""Putting back the Python state that the user's code changes when it runs a second time."""

import dis
import functools
import gc
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, TextIO

import numpy as np
import torch

from ....agent.stacks import is_users
from .. import private
from ..generators import Generators

_DEEPEST = 4
_LARGEST = 100_000  # A container with more items than this is data, and is not copied.
_LOOKED_INTO = 1_000


@contextmanager
def preserving(roots: Iterable[Any]) -> Iterator[None]:
    """Restore the generators, and the Python state within reach of these modules, functions and objects.

    That is their attributes, their closures, the globals that the user's functions name, and the lists and dicts among
    those. What the block prints is dropped, since the program has printed it once already.
    """
    with ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(Generators(with_host=True).restore)
        walk = _Walk(stack.callback)
        for root in roots:
            walk.visit(root, 0)
        if gc.isenabled():  # The tensors that the block makes can then be found among the youngest objects.
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(redirect_stdout(_Muted(sys.stdout)))
        yield


class _Muted:
    """A stream that drops what the thread that made it writes, and passes on what other threads write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Walk:
    """A walk from object to object, which registers how to undo a change to each."""

    def __init__(self, on_exit: Callable[..., object]) -> None:
        self._on_exit = on_exit
        self._seen: dict[int, Any] = {}

    def visit(self, item: Any, depth: int) -> None:
        kind = type(item)
        if issubclass(kind, torch.nn.Module):
            depth = 0
        if depth > _DEEPEST or id(item) in self._seen or issubclass(kind, torch.Tensor | type | ModuleType | str):
            return
        self._seen[id(item)] = item
        for hook in private.hooks_of(item) if issubclass(kind, torch.nn.Module) else ():
            self.visit(hook, 0)
        for part in self._save(item, kind, depth):
            self.visit(part, depth + 1)

    def _save(self, item: Any, kind: type, depth: int) -> Iterable[Any]:
        """Return the objects to go on to."""
        if issubclass(kind, dict | list | set | deque | tuple):
            if len(item) <= _LARGEST and not issubclass(kind, tuple):
                self._on_exit(_refill, item, list(item.items() if isinstance(item, dict) else item))
            return list(item.values() if isinstance(item, dict) else item) if len(item) <= _LOOKED_INTO else ()
        if kind is torch.Generator:
            self._on_exit(item.set_state, item.get_state())
        elif kind is np.random.Generator:
            self._on_exit(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif kind is np.random.RandomState:
            self._on_exit(item.set_state, item.get_state(legacy=False))
        elif kind is random.Random:
            self._on_exit(item.setstate, item.getstate())
        elif kind is MethodType:
            return item.__self__, item.__func__
        elif kind is functools.partial:
            return item.func, item.args, item.keywords
        elif kind is FunctionType:
            return self._save_function(item)
        elif depth <= 1 or _is_users_class(kind):
            methods = [each for base in kind.__mro__ if _is_users_class(base) for each in vars(base).values()]
            is_stateful = not depth or _is_users_class(kind) or kind.__module__.startswith("torch.utils.data")
            return [getattr(item, "__dict__", None), *methods] if is_stateful else ()
        return ()

    def _save_function(self, function: Any) -> list[Any]:
        if not is_users(function.__code__.co_filename):
            return [getattr(function, "__wrapped__", None)]
        parts, names = [], function.__globals__
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                parts.append(cell.cell_contents)
                self._on_exit(setattr, cell, "cell_contents", parts[-1])
        for instruction in dis.get_instructions(function):
            if instruction.opname.endswith("_GLOBAL") and instruction.argval in names:
                parts.append(names[instruction.argval])
                if instruction.opname == "STORE_GLOBAL":
                    self._on_exit(names.__setitem__, instruction.argval, parts[-1])
        return [*parts, function.__defaults__]


def _is_users_class(kind: type) -> bool:
    """Return whether its methods are the user's. A script that `runpy` runs has no module of its own."""
    return any(type(each) is FunctionType and is_users(each.__code__.co_filename) for each in vars(kind).values())


def _refill(container: Any, items: list[Any]) -> None:
    """Give a container its items back. An unchanged one is left alone, since it may refuse changes."""
    if isinstance(container, dict):
        earlier = dict(items)
        for key in [key for key in container if key not in earlier]:
            del container[key]
        for key, item in items:
            if key not in container or container[key] is not item:
                container[key] = item
    elif list(map(id, container)) != list(map(id, items)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
