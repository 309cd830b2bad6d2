"""The names of the tensors that `tbdbg.watch` is given in a list, a tuple or a dict."""

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np

from .containers import leaves

_MOST_AXES = 8


def watched_parts(name: str, item: object) -> Iterator[tuple[str, object]]:
    """Yield `heads.0` and `heads.1` for a list of two tensors. A list that spells out one array stays whole."""
    found = leaves(item, _is_leaf, name, _by_field, most=None)
    return (each for each in found if each[1] is not None or item is None)


def _by_field(name: str, container: Any, key: Any) -> str:
    fields = getattr(container, "_fields", None) if isinstance(container, tuple) else None
    return f"{name}.{fields[key] if fields else key}"


def _is_leaf(item: object) -> bool:
    return _is_one_array(item) if isinstance(item, list | tuple) else not isinstance(item, Mapping)


def _is_one_array(items: Any, depth: int = 0) -> bool:
    if len({each.shape for each in items if isinstance(each, np.ndarray)}) > 1:
        return False
    return depth < _MOST_AXES and all(
        _is_one_array(each, depth + 1)
        if isinstance(each, list | tuple)
        else isinstance(each, Number | str | bytes | np.ndarray | np.generic)
        for each in items
    )
