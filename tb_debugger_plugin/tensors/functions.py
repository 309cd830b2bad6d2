"""The functions of the expression language that rearrange or rank a tensor's elements.

Each takes NumPy's arguments and PyTorch's. The first argument is told how many elements the function will compute.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .dtypes import Array, real

Spend: TypeAlias = Callable[[int], None]

_SORTING = 8  # Sorting an element takes about as long as this many sums.
_PRODUCTS_PER_ELEMENT = {"f": 256, "c": 64}  # So many count as one element. Other dtypes have no fast routine.


def _whole_numbers(given: tuple[Any, ...]) -> list[int]:
    return [operator.index(each) for part in given for each in np.ravel(part)]


def reshape(spend: Spend, x: Array, *shape: Any) -> Array:
    spend(0 if x.flags.c_contiguous else x.size)
    return x.reshape(_whole_numbers(shape))


def transpose(spend: Spend, x: Array, *axes: Any) -> Array:
    """Swap two axes, as PyTorch does. A list of axes, or three or more, is their new order."""
    order = _whole_numbers(axes)
    return x.swapaxes(*order) if len(axes) == len(order) == 2 else x.transpose(order or None)


def permute(spend: Spend, x: Array, *axes: Any) -> Array:
    return x.transpose(_whole_numbers(axes))


def size(spend: Spend, x: Array, axis: Any = None) -> Array:
    return np.array(x.shape if axis is None else x.shape[axis], np.int64)


def softmax(spend: Spend, x: Array, axis: Any = -1) -> Array:
    spend(2 * x.size)
    powers: Array = np.exp(x * 1.0 - x.max(operator.index(axis), keepdims=True))
    powers /= powers.sum(operator.index(axis), keepdims=True)
    return powers


def where(spend: Spend, condition: Array, chosen: Any, otherwise: Any) -> Array:
    spend(math.prod(np.broadcast_shapes(condition.shape, np.shape(chosen), np.shape(otherwise))))
    return np.asarray(np.where(condition, chosen, otherwise))


def argsort(spend: Spend, x: Array, axis: Any = -1, descending: Any = False) -> Array:
    """Return the indices that sort an axis. Equal elements keep their order, and a NaN counts as the largest."""
    spend(_SORTING * x.size)
    axis = operator.index(axis)
    if not descending:
        return np.argsort(real(x), axis, kind="stable")
    backwards: Array = np.flip(np.argsort(np.flip(real(x), axis), axis, kind="stable"), axis)
    return int(x.shape[axis]) - 1 - backwards


def topk_indices(spend: Spend, x: Array, k: Any, axis: Any = -1) -> Array:
    if not 0 <= operator.index(k) <= x.shape[axis]:
        raise ValueError(f"topk() cannot take {k} of {x.shape[axis]:,} elements")
    return np.take(argsort(spend, x, axis, descending=True), np.arange(k), axis)


def topk(spend: Spend, x: Array, k: Any, axis: Any = -1) -> Array:
    return np.take_along_axis(x, topk_indices(spend, x, k, axis), operator.index(axis))


def matmul(spend: Spend, x: Array, y: Any) -> Array:
    other = np.asarray(y)
    if not (x.ndim and other.ndim) or x.shape[-1] != other.shape[-min(2, other.ndim)]:
        raise ValueError(f"the shapes {list(x.shape)} and {list(other.shape)} do not fit a matrix product")
    columns = other.shape[-1] if other.ndim > 1 else 1
    elements = math.prod((*np.broadcast_shapes(x.shape[:-2], other.shape[:-2]), *x.shape[-2:-1], columns))
    spend(elements + elements * x.shape[-1] // _PRODUCTS_PER_ELEMENT.get(np.result_type(x, other).kind, 4))
    return np.asarray(x @ other)


BY_NAME: dict[str, Callable[..., Array]] = {
    "view": reshape,
    **{each.__name__: each for each in (reshape, transpose, permute, size, softmax, where, argsort, topk, matmul)},
    "topk.indices": topk_indices,
}
