"""The stand-ins that a replay is given for iterators, files and queues, which have no state that could be copied."""

import ast
import io
import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_USES = ("__next__", "__call__", "__setattr__", "__setitem__", "__delitem__", "__iter__")
_LOOKS = ("__len__", "__bool__", "__getitem__", "__contains__", "__repr__", "__enter__", "__exit__")


def stand_in(item: Any, use: Callable[[], Any]) -> Any:
    """Return an object that passes for the item. A call of any method goes to what `use` gives, and a read does not."""
    kind = type(item)

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(use(), name)(*args, **kwargs)

    def read(_: object, name: str) -> Any:
        return partial(call, name) if callable(found := getattr(item, name)) else found

    methods: dict[str, Any] = {name: staticmethod(partial(call, name)) for name in _USES if hasattr(kind, name)}
    methods |= {name: staticmethod(getattr(item, name)) for name in _LOOKS if hasattr(kind, name)}
    methods |= {"__getattr__": read, "__class__": property(lambda _: kind)}
    if "__next__" in methods:
        methods["__iter__"] = lambda self: self
    if "__enter__" in methods and isinstance(item, io.IOBase):
        methods |= {"__enter__": lambda self: self, "__exit__": staticmethod(partial(call, "__exit__"))}
    return type(kind.__name__, (), methods)()


def harmless(item: Any, on_exit: Callable[[Callable[[], object]], None]) -> Any:
    """Return what can be used in the item's place without a trace, or None: an iterator's twin, or a file to rewind."""
    with suppress(Exception):
        if not isinstance(item, io.IOBase):
            return _twin(item) if hasattr(type(item), "__next__") else None
        if item.seekable() and not item.writable():
            on_exit(partial(item.seek, item.tell()))
            return item
    return None


def _twin(item: Any) -> Any:
    """Copy a built-in iterator and those that it draws from, but not their data. Raise if one of them runs code."""
    kind = type(item)
    if kind is tuple or kind is list:
        return kind(_twin(each) if hasattr(type(each), "__next__") or kind is tuple else each for each in item)
    if kind is itertools.count:  # From Python 3.14 on, nothing in itertools can be pickled.
        return kind(*ast.literal_eval(f"[{repr(item)[len('count(') : -1]}]"))
    if not (hasattr(kind, "__next__") or callable(item)):
        return item
    if callable(item) or kind.__module__ not in ("builtins", "itertools"):
        raise TypeError(f"{kind.__name__} runs code")
    make, args, *state = item.__reduce__()
    twin = make(*_twin(args))
    if state and state[0] is not None:
        twin.__setstate__(_twin(state[0]))
    return twin
