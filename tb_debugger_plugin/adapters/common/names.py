"""Checking that a library still has the private names that an adapter uses, without running any of its code."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


def require(owner: Any, *names: str) -> None:
    """Raise AttributeError unless the class or the module has each of these attributes."""
    for name in names:
        getattr(owner, name)


def require_in_code(owner: Any, *names: str) -> None:
    """Raise AttributeError unless the function, or the class's own methods, mention each name.

    That finds what no class has as an attribute: the attributes of instances, local variables and string keys.
    """
    members = vars(owner).values() if isinstance(owner, type) else [owner]
    functions = [each for each in map(inspect.unwrap, filter(callable, members)) if isinstance(each, FunctionType)]
    mentioned = {name for each in functions for name in _names_in(each.__code__, each.__globals__)}
    if missing := [name for name in names if name not in mentioned]:
        raise AttributeError(f"{owner.__module__}.{owner.__qualname__} has no {missing[0]!r}")


def _names_in(code: CodeType, module: dict[str, Any]) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
    for each in (*code.co_consts, *map(module.get, code.co_names)):
        if isinstance(each, CodeType):
            yield from _names_in(each, module)
        elif isinstance(each, str):
            yield each
        elif isinstance(each, tuple):  # The keywords of a call, or the keys of a dictionary.
            yield from (name for name in each if isinstance(name, str))
