"""The functions of the expression language that reduce or rank a tensor along its axes."""

import functools
import math
import operator
from typing import Any

import numpy as np

from . import arithmetic
from .arithmetic import Function
from .dtypes import Array, real
from .libraries import PREFIXES, Call, DType, Ranked, Tensor, numbers, tensor_of

_SORTING = 8  # Sorting an element takes about as long as this many sums.
# NumPy's own warn, on the program's stderr, of a slice that is empty or all NaN. So do its `mean` and `var`.
_QUIET: dict[str, Function] = {"nanmax": np.fmax.reduce, "nanmin": np.fmin.reduce}
_WIDENED = 1 << 24
_UNSAID: Any = object()


def whole(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{value} stands where an integer is needed")
    return operator.index(value)


def wholes(*given: Any) -> tuple[int, ...]:
    """Return integers that are given one by one, or as a list."""
    parts = (each.array.ravel().tolist() if isinstance(each, Tensor) else each for each in given)
    return tuple(whole(each) for part in parts for each in (part if isinstance(part, list | tuple) else [part]))


def _flag(value: object, name: str) -> bool:
    """Refuse any other value: in this place, another library has another argument."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False: give any other argument by its name")
    return value


def _along(call: Call, x: Tensor, axis: Any, keepdims: Any) -> dict[str, Any]:
    """Return NumPy's keywords for a reduction. Reducing an empty axis makes more elements than it reads."""
    axes, shape = None if axis is None else wholes(axis), x.array.shape
    if axes == ():
        raise ValueError("the list of axes is empty")
    if axes:
        reduced = {each % max(len(shape), 1) for each in axes}
        call.spend(math.prod(size for place, size in enumerate(shape) if place not in reduced))
    return {"axis": axes[0] if axes and len(axes) == 1 else axes, "keepdims": _flag(keepdims, "keepdims")}


def _refuse_single(x: Tensor) -> None:
    if not x.array.ndim:
        raise ValueError("this takes a tensor with at least one axis")


def _count(x: Tensor, along: dict[str, Any]) -> int:
    return x.array.size if along["axis"] is None else math.prod(x.array.shape[each] for each in wholes(along["axis"]))


def _computed(compute: Function, x: Tensor, dtype: DType, **along: Any) -> Array:
    return np.asarray(compute(numbers(x, dtype), **along))


def _plain(name: str) -> Function:
    def function(call: Call, x: Tensor, axis: Any = None, keepdims: Any = False) -> Array:
        along, dtype = (
            _along(call, x, 0 if axis is None and call.is_tf and "arg" in name else axis, keepdims),
            call.promoted(x),
        )
        result = _computed(_QUIET.get(name) or getattr(np, name), x, dtype, **along)
        if name in ("argmax", "argmin", "count_nonzero"):
            return call.indices(result)
        is_boolean = name in ("all", "any") and not (call.rules == "torch" and dtype == np.uint8)
        return result if is_boolean else result.astype(dtype)

    return function


def _total(name: str) -> Function:
    def function(call: Call, x: Tensor, axis: Any = None, keepdims: Any = False, *, dtype: Any = None) -> Array:
        along = _along(call, x, axis, keepdims)
        if dtype is not None:
            x = Tensor(arithmetic.astype(call, x, dtype), call.library)
        kind = call.promoted(x)
        if dtype is None and not (call.is_tf and kind.kind in "iu"):  # TensorFlow's mean of integers is one too.
            kind = call.floating(kind) if "mean" in name else call.summing(kind)
        array, wide = (
            numbers(x, call.promoted(x)),
            np.float64 if "mean" in name and x.array.dtype.kind in "biu" else None,
        )
        total = getattr(np, name.replace("mean", "sum"))(array, dtype=wide, **along)
        if "mean" in name:
            total = total / (_count(x, along) if name == "mean" else (array == array).sum(**along))
        return np.asarray(total).astype(kind)

    return function


def _spread(name: str) -> Function:
    def function(
        call: Call,
        x: Tensor,
        axis: Any = None,
        *flags: Any,
        keepdims: Any = False,
        ddof: Any = None,
        unbiased: Any = None,
    ) -> Array:
        is_torch = call.rules == "torch"
        if is_torch and isinstance(axis, bool):
            axis, flags = None, (axis, *flags)
        if len(flags) > 1 + is_torch:
            raise ValueError(f"{name}() has too many arguments: give ddof or correction by its name")
        if is_torch and flags:
            unbiased, flags = flags[0], flags[1:]
        along = _along(call, x, axis, flags[0] if flags else keepdims)
        ddof = float(is_torch if unbiased is None else _flag(unbiased, "unbiased")) if ddof is None else float(ddof)
        array = numbers(x, dtype := call.floating(call.promoted(x)))
        # PyTorch's squares neither overflow nor vanish, on a CPU. For a large tensor, that would take too much memory.
        wide = np.float64 if is_torch and array.dtype.kind == "f" and array.size <= _WIDENED else None
        count = _count(x, along)
        apart = np.asarray(array - array.sum(along["axis"], wide, keepdims=True) / count)
        apart = np.asarray(abs(apart)) if dtype.kind == "c" else apart
        variance = np.square(apart, out=apart).sum(**along) / max(count - ddof, 0)
        result = np.asarray(np.sqrt(variance) if name == "std" else variance)
        return result if dtype.kind == "c" else result.astype(dtype)

    return function


def _extreme(name: str) -> Function:
    reduce, find = _plain(name), _plain(f"arg{name}")

    def function(call: Call, x: Tensor, axis: Any = None, keepdims: Any = False) -> Any:
        if axis is not None and not (call.prefix or x.array.ndim or tensor_of(axis).array.ndim):
            if keepdims is not False:
                raise ValueError(f"{name}() of numbers takes two, or a list")
            return {"max": max, "min": min}[name](x, tensor_of(axis), key=lambda each: arithmetic.item(call, each))
        if call.rules == "torch" and isinstance(axis, Tensor) and axis.library != "python":
            return arithmetic.FUNCTIONS[f"{name}imum"](call, x, axis)
        values = reduce(call, x, axis, keepdims)
        if call.rules != "torch" or axis is None or len(wholes(axis)) > 1:
            return values
        return Ranked(values, "torch", find(call, x, axis, keepdims))

    return function


def median(call: Call, x: Tensor, axis: Any = None, keepdims: Any = False) -> Array | Ranked:
    """Of an even number of elements, PyTorch takes the lower middle one, and the others the mean of the two."""
    along = _along(call, x, axis, keepdims)
    if call.rules != "torch":
        if not _count(x, along):
            raise ValueError("there are no elements to take the median of")
        return _computed(np.median, x, dtype := call.floating(call.promoted(x)), **along).astype(dtype)
    if axis is None:
        flat = real(x.array).ravel()
        middle = np.nan if not flat.size or np.isnan(flat).any() else np.partition(flat, at := (flat.size - 1) // 2)[at]
        return np.full((1,) * x.array.ndim * keepdims, middle, x.array.dtype)
    axis, is_nan = whole(along["axis"]), np.isnan(real(x.array))
    places = np.take(_order(call, x, axis, False), [(x.array.shape[axis] - 1) // 2], axis)
    places = np.where(is_nan.any(axis, keepdims=True), is_nan.argmax(axis, keepdims=True), places)
    values, places = (
        each if keepdims else each.squeeze(axis) for each in (np.take_along_axis(x.array, places, axis), places)
    )
    return Ranked(values, "torch", places)


def norm(call: Call, x: Tensor, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Array:
    """Two axes are a matrix, except in `torch.norm`. So is a whole tensor of two, except there and in TensorFlow."""
    if call.is_tf and x.array.dtype.kind in "biu":
        raise ValueError("tf.norm takes floats: cast the tensor first")
    along, is_vector = _along(call, x, axis, keepdims), call.library == "torch" and not call.is_keras
    is_flat = is_vector or (call.library == "tensorflow" and not call.is_keras)
    axes = x.array.ndim if axis is None else len(wholes(axis))
    is_matrix = axes == 2 and (call.prefix == "torch.linalg" or not (is_flat if axis is None else is_vector))
    if ord == "nuc" or (is_matrix and ord not in (None, "fro", "euclidean")):
        array = numbers(x, dtype := call.floating(call.promoted(x)))
        call.spend(array.size * (1 + _SORTING * min(array.shape[each] for each in along["axis"] or (0, 1)) // 64))
        result = np.asarray(np.linalg.norm(array, ord, **along))
        return result if dtype.kind == "c" else result.astype(dtype)
    return vector_norm(call, x, None if ord in ("fro", "euclidean") else ord, axis, keepdims)


def vector_norm(call: Call, x: Tensor, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Array:
    along, power = _along(call, x, axis, keepdims), 2.0 if ord is None else float(ord)
    call.spend(x.array.size)
    dtype = call.floating(call.promoted(x))
    sizes = np.abs(numbers(x, dtype))
    dtype = sizes.dtype if dtype.kind == "c" else dtype
    if math.isinf(power):
        return np.asarray((np.max if power > 0 else np.min)(sizes, **along), dtype)
    powers = np.asarray(sizes**power if power else sizes != 0)
    if call.rules != "torch":  # The others overflow in 16 bits.
        powers = numbers(Tensor(powers, "numpy"), dtype)
    total = np.asarray(powers.sum(**along))
    total = total if call.rules == "torch" else numbers(Tensor(total, "numpy"), dtype)
    return np.asarray(total ** (1 / (power or 1)), dtype)


def cumsum(call: Call, x: Tensor, axis: Any = None) -> Array:
    call.spend(x.array.size)
    dtype, axis = call.promoted(x), 0 if axis is None and call.is_tf else axis
    _refuse_single(x)
    result = _computed(np.cumsum, x, dtype, axis=None if axis is None else whole(axis))
    return result.astype(dtype if call.rules == "jax" and dtype.kind != "b" else call.summing(dtype))


def _softmax(is_log: bool) -> Function:
    def function(call: Call, x: Tensor, axis: Any = _UNSAID) -> Array:
        call.spend(2 * x.array.size)
        if x.array.dtype.kind == "u":
            raise ValueError("a softmax takes floats: cast the tensor first")
        if axis is _UNSAID:
            axis = int(x.array.ndim not in (1, 3)) if call.prefix in ("F", "torch.nn.functional") else -1
        array, axes = numbers(x, dtype := call.floating(call.promoted(x))), wholes(axis)
        shifted = array - array.max(axes, keepdims=True)
        powers = np.exp(shifted)
        total = powers.sum(axes, keepdims=True)
        return np.asarray(shifted - np.log(total) if is_log else powers / total, dtype)

    return function


def _order(call: Call, x: Tensor, axis: Any, descending: Any) -> Array:
    """Return the indices that sort an axis. Equal elements keep their order, and a NaN counts as the largest."""
    call.spend(_SORTING * x.array.size)
    _refuse_single(x)
    if x.array.dtype.kind == "c":
        raise ValueError("complex numbers have no order: take abs() first")
    array, axis = real(x.array), whole(axis)
    if not _flag({"ASCENDING": False, "DESCENDING": True}.get(descending, descending), "descending"):
        return call.indices(np.argsort(array, axis, kind="stable"))
    return call.indices(array.shape[axis] - 1 - np.flip(np.argsort(np.flip(array, axis), axis, kind="stable"), axis))


def argsort(call: Call, x: Tensor, axis: Any = -1, descending: Any = False, *, stable: Any = True) -> Array:
    return _order(call, x, axis, descending)


def sort(call: Call, x: Tensor, axis: Any = -1, descending: Any = False, *, stable: Any = True) -> Array | Ranked:
    values = np.take_along_axis(x.array, order := _order(call, x, axis, descending), whole(axis))
    return Ranked(values, "torch", order) if call.rules == "torch" else values


def topk(call: Call, x: Tensor, k: Any, axis: Any = -1, largest: Any = True, sorted: Any = True) -> Ranked:
    if sorted is not True:
        raise ValueError("the order of an unsorted topk() is not known")
    if not (size := x.array.shape[whole(axis)]) >= whole(k) >= 0:
        raise ValueError(f"topk() cannot take {whole(k)} of {size:,} elements")
    order = np.take(_order(call, x, axis, largest), np.arange(whole(k)), whole(axis))
    return Ranked(np.take_along_axis(x.array, order, whole(axis)), call.library, order)


def _if_sure(name: str, function: Function) -> Function:
    """Refuse what TensorFlow's kernels and Keras's median each answer in a way of their own."""

    @functools.wraps(function)
    def checked(call: Call, x: Tensor, *args: Any, **named: Any) -> Any:
        if call.prefix in PREFIXES and (call.library == "tensorflow" or (call.is_keras and name == "median")):
            array = real(x.array)
            if not (np.isfinite(array) if name == "median" else array < np.inf).all():
                raise ValueError(f"{call.prefix}.{name} has no sure answer for a NaN or an Inf: write x.{name}(...)")
        return function(call, x, *args, **named)

    return checked


_PLAIN = ("all", "any", "amax", "amin", "argmax", "argmin", "nanmax", "nanmin", "ptp")
REDUCING: dict[str, Function] = {
    **{name: _plain(name) for name in _PLAIN},
    **{name: _total(name) for name in ("mean", "nanmean", "nansum", "prod", "sum")},
    **{name: _spread(name) for name in ("std", "var")},
    **{name: _extreme(name) for name in ("max", "min")},
    "count_nonzero": lambda call, x, axis=None, *, keepdims=False: _plain("count_nonzero")(call, x, axis, keepdims),
    "median": median,
    "norm": norm,
}
FUNCTIONS: dict[str, Function] = {
    **REDUCING,
    **{each.__name__: each for each in (cumsum, argsort, sort, topk)},
    "top_k": lambda call, x, k=1, sorted=True, *, axis=-1: topk(call, x, k, axis, True, sorted),
    "softmax": _softmax(is_log=False),
    "log_softmax": _softmax(is_log=True),
}
_UNSURE = ("argmax", "argmin", "argsort", "log_softmax", "median", "softmax", "sort", "top_k")
FUNCTIONS |= {name: _if_sure(name, FUNCTIONS[name]) for name in _UNSURE}
