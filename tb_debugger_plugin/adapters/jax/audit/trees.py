"""The floating-point arrays in the program's objects, with their paths. None of the program's code runs."""

import gc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from ....agent.stacks import is_users_class
from ....agent.variables import objects
from .. import private
from ..paths import Path
from ..values import is_inexact

_LIBRARIES = ("flax", "equinox", "optax", "haiku", "chex")
_WRAPPERS = ("_dict", "_mapping", "_raw_value")  # Flax keeps a container's items and a variable's array in these.
_MOST_OBJECTS = 20_000  # Of one variable.
_MOST_ITEMS = 128  # A longer list is data or a log.
_MOST_KEYS = 4096
_DEEPEST = 12


def is_readable(item: Any) -> bool:
    """Return whether it is a floating-point array that has its numbers in this process."""
    if type(item) is np.ndarray:
        return item.dtype.kind in "fc"
    return private.is_array(item) and not item.is_deleted() and item.is_fully_addressable and is_inexact(item.dtype)


def _is_container(item: object) -> bool:
    return _holds_arrays(type(item))  # type: ignore[arg-type]


@lru_cache(1024)
def _holds_arrays(kind: type) -> bool:
    if issubclass(kind, dict | list | tuple):
        return True
    is_librarys = str(kind.__module__).partition(".")[0] in _LIBRARIES or kind.__name__.endswith("Namespace")
    return not issubclass(kind, type | jax.core.Tracer) and (is_librarys or is_users_class(kind))


def _parts(item: Any) -> Iterable[tuple[object, Any]]:
    if issubclass(type(item), dict):
        return list(itertools.islice(dict.items(item), _MOST_KEYS))
    if type(item) in (list, tuple):
        return enumerate(item[:_MOST_ITEMS])
    return ((each.name, each.item) for each in objects.parts_of(item, stop=_MOST_ITEMS))


def arrays_in(root: Any, start: Path = ()) -> Iterator[tuple[Path, Any]]:
    queue = [(start, root)]
    seen = {id(root)}
    for path, item in itertools.islice(queue, _MOST_OBJECTS):
        if is_readable(item):
            yield path, item
        elif _is_container(item) and len(path) < _DEEPEST:
            for key, part in _parts(item):
                if is_readable(part) or (_is_container(part) and id(part) not in seen):
                    seen.add(id(part))
                    name = key if type(key) is str else objects.text_of(key)
                    queue.append((path if name in _WRAPPERS else (*path, name), part))


def holders_of(arrays: Sequence[Any]) -> Iterator[Any]:
    """Return the containers that these lie in, at any depth. It searches the whole heap."""
    levels = [tuple(arrays)]
    seen = {id(arrays), id(levels)}
    while 0 < len(levels[-1]) <= _MOST_KEYS and len(levels) < _DEEPEST:
        seen.update(map(id, (levels[-1], *levels[-1])))
        levels.append(
            tuple(each for each in gc.get_referrers(*levels[-1]) if id(each) not in seen and _is_container(each))
        )
        yield from levels[-1]
