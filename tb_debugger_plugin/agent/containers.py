"""Walking the nested tuples, lists and mappings in which programs pass their tensors."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

MOST_PARTS = 64
_DEEPEST = 8

# Names a part, given its container's name, the container and the part's key or place in it.
Naming: TypeAlias = Callable[[str, Any, Any], str]


def _dotted(name: str, container: Any, key: Any) -> str:
    return f"{name}.{key}"


def parts_of(item: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's parts with their keys or places. Anything else has none."""
    if isinstance(item, list | tuple):
        return enumerate(item)
    return item.items() if isinstance(item, Mapping) else ()


def with_parts(item: Any, changes: Mapping[Any, Any]) -> Any:
    """Return a copy of the container with these parts replaced."""
    if isinstance(item, tuple):
        parts = [changes.get(place, part) for place, part in enumerate(item)]
        return tuple.__new__(type(item), parts) if hasattr(item, "_fields") else type(item)(parts)
    changed = copy.copy(item)
    for key, part in changes.items():
        changed[key] = part
    return changed


def leaves(
    item: Any,
    is_leaf: Callable[[Any], bool],
    name: str = "",
    naming: Naming = _dotted,
    most: int | None = MOST_PARTS,
    outer: tuple[int, ...] = (),
) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its name, always in the same order. Only the first `most` parts of a container count.

    A container that lies too deep is yielded whole, so that the caller can say that it was left out.
    """
    if is_leaf(item) or len(outer) >= _DEEPEST:
        yield name, item
    elif id(item) not in outer:  # A container may hold itself.
        for key, part in itertools.islice(parts_of(item), most):
            if is_leaf(part) or isinstance(part, list | tuple | Mapping):
                yield from leaves(part, is_leaf, naming(name, item, key), naming, most, (*outer, id(item)))


def mapped(
    item: Any,
    is_leaf: Callable[[Any], bool],
    change: Callable[[str, Any], Any],
    name: str = "",
    naming: Naming = _dotted,
    outer: tuple[int, ...] = (),
) -> Any:
    """Put `change(name, leaf)` in the place of each leaf. The same object comes back unless one was changed."""
    if is_leaf(item):
        return change(name, item)
    if id(item) in outer or len(outer) >= _DEEPEST:
        return item
    changes = {}
    for key, part in list(itertools.islice(parts_of(item), MOST_PARTS)):
        if (new := mapped(part, is_leaf, change, naming(name, item, key), naming, (*outer, id(item)))) is not part:
            changes[key] = new
    return with_parts(item, changes) if changes else item
