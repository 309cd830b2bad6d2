"""The operators and functions of the expression language that compute each element by itself."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .dtypes import Array, dtype_named
from .libraries import METHOD, Call, DType, Tensor, numbers, tensor_of

Function = Callable[..., Any]

_PRODUCTS_PER_ELEMENT = {"f": 256, "c": 64}  # So many count as one element. Other dtypes have no fast routine.
_TO_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("cos", "exp", "log", "log10", "log1p", "log2", "sin", "sqrt", "tanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
_TESTS = {name: getattr(np, name) for name in ("isfinite", "isinf", "isnan", "logical_not")}
_IN_KIND: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("abs", "ceil", "floor", "invert", "negative", "sign", "square")},
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_COMPARISONS |= {"ge": np.greater_equal}
_CHOICES = {name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "maximum", "minimum")}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.true_divide, "pow": np.power}
_ARITHMETIC |= {"floor_divide": np.floor_divide, "remainder": np.mod}


def _spend_on(call: Call, *values: object) -> None:
    call.spend(math.prod(np.broadcast_shapes(*(tensor_of(each).array.shape for each in values))))


def _refuse_booleans(name: str, *dtypes: DType) -> None:
    if any(each.kind == "b" for each in dtypes):
        raise ValueError(f"the libraries differ on {name} of booleans: cast them first, as with .float()")


def _unary(name: str, compute: Function) -> Function:
    def function(call: Call, x: Tensor) -> Array | Tensor:
        call.spend(x.array.size)
        dtype = call.promoted(x)
        if name in ("relu", "square"):
            _refuse_booleans(f"the {name}", dtype)
        if name in ("ceil", "floor") and dtype.kind in "biu":  # NumPy 1 would make floats of them.
            return x.array
        if name in _TO_FLOATS:
            is_whole = call.rules == "numpy" and dtype.kind in "biu"
            dtype = np.promote_types(dtype, np.float16) if is_whole else call.floating(dtype)
        result = np.asarray(compute(numbers(x, dtype)))
        if name == "sign" and call.library == "torch":
            result = np.nan_to_num(result)
        if name not in _TESTS and not (name == "abs" and dtype.kind == "c"):
            result = result.astype(dtype, copy=False)
        return Tensor(result, "torch") if x.library == "torch" else result  # NumPy's functions hand a tensor back.

    return function


def _binary(name: str, compute: Function) -> Function:
    def function(call: Call, x: Tensor, other: Any) -> Array:
        _spend_on(call, x, other)
        dtype = call.promoted(x, other)
        if call.library == "python" and name in _ARITHMETIC and dtype.kind in "bi":  # Its integers never overflow.
            dtype, result = np.dtype(np.int64), compute(x.array.astype(np.float64), tensor_of(other).array)
            if not np.all((abs(result) < 1 << 62) & (result % 1 == 0)):
                return np.asarray(result)
        if name == "pow":
            _refuse_booleans("a power", dtype)
        if call.rules == "tensorflow" and name == "mul" and dtype.kind != "b":  # Its product would be a boolean.
            _refuse_booleans("a product", x.array.dtype, tensor_of(other).array.dtype)
        if call.rules == "tensorflow" and name == "div" and dtype.kind == "u":  # It casts a number ahead of dividing.
            numbers(x, dtype), numbers(other, dtype)
        dtype = call.floating(dtype) if name == "div" else dtype
        a, b = numbers(x, dtype), numbers(other, dtype)
        # PyTorch does not round a single factor to 16 bits, as it would a loss scale to Inf.
        if call.rules == "torch" and name in ("mul", "div", "floor_divide"):
            a, b = (part if part.ndim else numbers(each, part.dtype) for each, part in ((x, a), (other, b)))
        if name in ("floor_divide", "remainder") and dtype.kind in "biu" and not b.all():
            raise ValueError("an integer is divided by zero")
        is_plain = name == "floor_divide" and call.rules == "tensorflow" and a.dtype.kind == "f"
        result = np.asarray(np.floor((a / b).astype(dtype)) if is_plain else compute(a, b))
        return result.astype(dtype, copy=False) if result.dtype == a.dtype and name not in _COMPARISONS else result

    return function


def round_(call: Call, x: Tensor, decimals: Any = None) -> Any:
    call.spend(x.array.size)
    if call.library == "python" and not x.array.ndim:
        return round(x.array.item(), decimals)
    if call.is_tf and decimals is not None:
        raise ValueError("tf.round takes no decimals: write round(x, decimals)")
    _refuse_booleans("rounding", dtype := call.promoted(x))
    result = Tensor(np.asarray(np.round(numbers(x, dtype), decimals or 0), dtype), call.library)
    return astype(call, result, "int") if call.library == "jax" and not call.prefix and decimals is None else result


def clip(call: Call, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for name, bound in (("maximum", min), ("minimum", max))[:: -1 if call.library == "tensorflow" else 1]:
        x = x if bound is None else Tensor(FUNCTIONS[name](call, x, bound), call.library)
    return x


def where(call: Call, condition: Tensor, x: Any, other: Any) -> Array:
    if call.prefix == METHOD:
        condition, x = tensor_of(x), condition
    _spend_on(call, condition, x, other)
    dtype = call.promoted(x, other)
    return np.where(numbers(condition, np.dtype(bool)), numbers(x, dtype), numbers(other, dtype)).astype(dtype)


def allclose(call: Call, x: Tensor, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> bool:
    _spend_on(call, x, other)
    dtype = call.promoted(x, other)
    return bool(np.allclose(numbers(x, dtype), numbers(other, dtype), float(rtol), float(atol), equal_nan))


def matmul(call: Call, x: Tensor, other: Any) -> Array:
    dtype = call.promoted(x, other)
    a, b = numbers(x, dtype), numbers(other, dtype)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"the shapes {list(a.shape)} and {list(b.shape)} do not fit a matrix product")
    columns = b.shape[-1] if b.ndim > 1 else 1
    elements = math.prod((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], columns))
    call.spend(elements + elements * a.shape[-1] // _PRODUCTS_PER_ELEMENT.get(a.dtype.kind, 4))
    return np.asarray(a @ b, dtype)


def astype(call: Call, x: Tensor, dtype: Any) -> Array:
    if dtype in ("cpu", "cuda"):
        return x.array
    if dtype in ("float", "int"):  # Python's types.
        dtype = f"{dtype}{32 if call.is_tf else 64}"
    if not isinstance(dtype, str) or dtype == "string":
        raise ValueError("a cast takes a dtype of numbers, such as torch.float32")
    call.spend(x.array.size)
    wanted = call.dtype(dtype) if dtype in ("float64", "int64") and not call.is_keras else dtype_named(dtype)
    return numbers(x, wanted).astype(wanted, copy=False)


def _cast(dtype: str, builtin: Function | None = None) -> Function:
    def function(call: Call, x: Tensor) -> Any:
        if not builtin or call.prefix == METHOD:
            return astype(call, x, dtype)
        result = builtin(item(call, x))
        return result if abs(result) < 1 << 63 else float(result)

    return function


def item(call: Call, x: Tensor) -> Any:
    if x.array.size != 1:
        raise ValueError(f"this takes one element, not shape {list(x.array.shape)}")
    return numbers(x, x.array.dtype).item()


def tolist(call: Call, x: Tensor) -> Tensor:
    call.spend(x.array.size)
    array = numbers(x, x.array.dtype)
    return Tensor(
        array.astype({"f": "float64", "i": "int64", "u": "int64"}.get(array.dtype.kind, array.dtype)), "python"
    )


def asarray(call: Call, x: Tensor, dtype: Any = None) -> Array:
    if dtype is not None:
        return astype(call, x, dtype)
    return astype(call, x, call.promoted(x).name) if x.library == "python" else x.array


FUNCTIONS: dict[str, Function] = {
    **{name: _unary(name, each) for name, each in (_TO_FLOATS | _TESTS | _IN_KIND).items()},
    **{name: _binary(name, each) for name, each in (_COMPARISONS | _CHOICES | _ARITHMETIC).items()},
    **{
        each.__name__.rstrip("_"): each
        for each in (round_, clip, where, allclose, matmul, astype, item, tolist, asarray)
    },
    "float": _cast("float32", float),
    "int": _cast("int32", int),
    "bool": _cast("bool", bool),
    "double": _cast("float64"),
    "half": _cast("float16"),
    "bfloat16": _cast("bfloat16"),
    "long": _cast("int64"),
    "numpy": lambda call, x: Tensor(x.array, "numpy"),
    "detach": lambda call, x: x,
}
