"""The places in a module that may hold such state. Each goes by its path, since a table would keep the model alive."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch

from ....agent.stacks import is_users_class
from ..replay.tables import MISSING

Path: TypeAlias = tuple[Any, ...]

NUMBERS = (float, int, np.floating, type(None))  # A mean may begin as one of these.
_DEEPEST, _LONGEST = 3, 64  # Of the lists, dicts and objects in a module's attributes.
_PYTORCHS_OWN = frozenset(vars(torch.nn.Module()))


def places_of(module: Any) -> Iterator[tuple[Path, Any]]:
    """Yield each with its value. A framework's own modules have no state in attributes, unless it is put there."""
    is_stock = type(module).__module__.startswith(("torch.", "deepspeed."))
    for key, item in list(vars(module).items()):
        if key in _PYTORCHS_OWN:
            for name, each in item.items() if type(item) is dict else ():
                if type(each) is torch.nn.Parameter:
                    yield (key, name), each
        elif not is_stock or (type(item) is torch.Tensor and not item.requires_grad):
            yield from _places_in(item, (key,))


def _places_in(item: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if issubclass(type(item), (torch.Tensor, np.ndarray, *NUMBERS)):
        yield path, item
    elif len(path) < _DEEPEST and len(table := _as_table(item)) <= _LONGEST:
        for key, each in list(table.items() if isinstance(table, dict) else enumerate(table)):
            yield from _places_in(each, (*path, key)) if type(key) in (str, int) else ()


def _as_table(item: Any) -> Any:
    """Return a container itself, or the attributes of a namespace or of an object of the user's."""
    if issubclass(kind := type(item), dict | list) or kind is tuple:
        return item
    is_entered = kind is SimpleNamespace or (kind.__dictoffset__ and is_users_class(kind))
    return vars(item) if is_entered and not issubclass(kind, torch.nn.Module) else ()


def value_at(module: Any, path: Path) -> Any:
    item = vars(module).get(path[0], MISSING)
    for key in path[1:]:
        table = item if type(item) is dict else _as_table(item)
        if isinstance(table, dict):
            item = dict.get(table, key, MISSING)
        else:
            item = table[key] if type(key) is int and key < len(table) else MISSING
    return item


def put(module: Any, path: Path, item: Any) -> None:
    """Replace the value in a place that has one. Only a dict can be left without."""
    if value_at(module, path) is MISSING:
        return
    *outer, key = path
    table = _as_table(value_at(module, tuple(outer))) if outer else vars(module)
    if item is MISSING:
        if isinstance(table, dict):
            del table[key]
    elif type(table) is tuple:
        put(module, tuple(outer), (*table[:key], item, *table[key + 1 :]))
    else:
        table[key] = item
