"""`tbdbg.watch` may be given tensors in a list, a tuple or a dict. This names each of them."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np

MOST_PARTS = 64
_DEEPEST = 8


def parts_of(name: str, item: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    """Gives `heads.0` and `heads.1` for a list of two tensors. A list that spells out one array stays whole."""
    parts: Iterable[tuple[object, object]]
    if depth < _DEEPEST and isinstance(item, Mapping):
        parts = item.items()
    elif depth < _DEEPEST and isinstance(item, list | tuple) and not _is_one_array(item):
        parts = zip(getattr(item, "_fields", range(len(item))), item, strict=False)
    else:
        yield name, item
        return
    for key, part in parts:
        if part is not None and part is not item:
            yield from parts_of(f"{name}.{key}", part, depth + 1)


def _is_one_array(items: Any, depth: int = 0) -> bool:
    if len({each.shape for each in items if isinstance(each, np.ndarray)}) > 1:
        return False
    return depth < _DEEPEST and all(
        _is_one_array(each, depth + 1)
        if isinstance(each, list | tuple)
        else isinstance(each, Number | str | bytes | np.ndarray | np.generic)
        for each in items
    )
