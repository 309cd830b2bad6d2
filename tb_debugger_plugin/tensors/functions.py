"""The functions of the expression language by name, and those that rearrange or index a tensor.

Each takes a `Call`, a `Tensor`, and the keywords of every library. It gives what the library of the call would. Where
that library would raise an error, it may give what another does.
"""

import math
from typing import Any

import numpy as np

from . import arithmetic, reductions
from .arithmetic import Function
from .dtypes import Array
from .libraries import METHOD, PREFIXES, Call, Tensor, tensor_of
from .reductions import whole, wholes


def reshape(call: Call, x: Tensor, *sizes: Any, shape: Any = ()) -> Array:
    if len(sizes) > 1 and call.prefix in PREFIXES:
        raise ValueError("this reshape() takes the shape as one tuple")
    call.spend(0 if x.array.flags.c_contiguous else x.array.size)
    return x.array.reshape(wholes(*sizes, shape))


def flatten(call: Call, x: Tensor, start_dim: Any = 0, end_dim: Any = -1) -> Array:
    shape = x.array.shape or (1,)
    start, end = (range(len(shape))[whole(each)] for each in (start_dim, end_dim))
    if start > end:
        raise ValueError("flatten() cannot start after its end")
    return reshape(call, x, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def transpose(call: Call, x: Tensor, *order: Any, axes: Any = ()) -> Array:
    """Two integers are swapped in PyTorch. Elsewhere they are the new order, unless the tensor has more axes."""
    given = wholes(*order, axes)
    if len(order) == len(given) == 2 and (call.rules == "torch" or x.array.ndim != 2):
        return x.array.swapaxes(*given)
    return x.array.transpose(given or None)


def squeeze(call: Call, x: Tensor, *more: Any, axis: Any = None) -> Array:
    axes = wholes(*more, () if axis is None else axis) if more or axis is not None else range(x.array.ndim)
    return x.array.squeeze(tuple(each for each in axes if x.array.shape[each] == 1))


def size(call: Call, x: Tensor, axis: Any = None) -> int | tuple[int, ...]:
    """PyTorch's gives the shape, and the others' function counts the elements."""
    if axis is not None:
        return int(x.array.shape[whole(axis)])
    return x.array.shape if call.prefix == METHOD or call.rules == "torch" else x.array.size


def len_(call: Call, x: Tensor) -> int:
    if not x.array.ndim:
        raise ValueError("len() takes a tensor with at least one axis, or a container")
    return len(x.array)


def index(call: Call, x: Tensor, parts: tuple[Any, ...]) -> Array:
    """Return `x[parts]`, which is a view unless a part is a list, a mask or a tensor of indices."""
    array, given = x.array, [_index_part(call, each) for each in parts]
    if call.rules == "tensorflow" and len(parts) == 1 and getattr(parts[0], "library", "") == "python":
        raise ValueError("TensorFlow reads x[[0, 2]] as x[0, 2]: write that, or x[[0, 2], ...] for the rows")
    given += [] if any(each is ... for each in given) else [...]
    lists = [each for each in given if isinstance(each, np.ndarray)]
    if not lists:
        return np.asarray(array[tuple(given)], array.dtype)

    def spanning(stand_in: slice) -> list[list[Any]]:
        return [
            [stand_in] * (it.ndim if it.dtype == bool else 1) if isinstance(it, np.ndarray) else [it] for it in given
        ]

    picked = np.broadcast_shapes(*((np.count_nonzero(each),) if each.dtype == bool else each.shape for each in lists))
    call.spend(math.prod(picked) * array[tuple(each for part in spanning(slice(1)) for each in part)].size)
    if call.rules == "torch":  # It takes the integers first. To NumPy they are lists, which can move an axis ahead.
        array = array[tuple(each for part in spanning(slice(None)) for each in part)]
        given = [
            each if each is ... or isinstance(each, np.ndarray) else slice(None)
            for each in given
            if type(each) is not int
        ]
    return np.asarray(array[tuple(given)], array.dtype)


def _index_part(call: Call, part: Any) -> Any:
    if part is None or part is ...:
        return part
    if isinstance(part, slice):
        return slice(*(None if each is None else whole(each) for each in (part.start, part.stop, part.step)))
    tensor = tensor_of(part)
    array = tensor.array
    if (
        array.dtype.kind not in "biu"
        or (array.ndim > 1 and tensor.library == "python")
        or (array.dtype == bool and not array.ndim)
    ):
        raise ValueError("an index must be an integer, a range such as 2:5, a list of integers, a mask, `...` or None")
    if array.dtype == np.uint8 and call.rules == "torch":
        return array.astype(bool)
    return array if array.ndim else int(array)


_ALIASES = {
    "asarray": "array constant tensor",
    "astype": "cast to type",
    "clip": "clamp clip_by_value",
    "detach": "clone contiguous copy cpu cuda",
    "ndim": "dim",
    "numpy": "convert_to_numpy",
    "pow": "power",
    "reshape": "view",
    "unsqueeze": "expand_dims",
    "var": "reduce_variance",
    **{name: f"is_{name[2:]}" for name in ("isfinite", "isinf", "isnan")},
    **{name: f"reduce_{name}" for name in ("all", "any", "max", "mean", "min", "prod", "std", "sum")},
}
BY_NAME: dict[str, Function] = {
    **arithmetic.FUNCTIONS,
    **reductions.FUNCTIONS,
    **{each.__name__.rstrip("_"): each for each in (reshape, flatten, transpose, squeeze, size, len_)},
    "ndim": lambda call, x: x.array.ndim,
    "numel": lambda call, x: x.array.size,
    "permute": lambda call, x, *order, axes=(): x.array.transpose(wholes(*order, axes)),
    "ravel": lambda call, x: reshape(call, x, -1),
    "shape": lambda call, x: x.array.shape,
    "swapaxes": lambda call, x, one, other: x.array.swapaxes(whole(one), whole(other)),
    "t": lambda call, x: x.array.T,
    "unsqueeze": lambda call, x, axis: np.expand_dims(x.array, wholes(axis)),
}
BY_NAME |= {alias: BY_NAME[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}
# The other libraries' words for these functions' keywords.
KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "correction": "ddof", "p": "ord", "direction": "descending"}
KEYWORDS |= {"dims": "axes", "perm": "axes", "a_min": "min", "a_max": "max", "ndigits": "decimals"}
