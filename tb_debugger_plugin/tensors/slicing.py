"""Slices as people type or paste them, with NumPy's meaning."""

import ast
import itertools
import re
import unicodedata
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from . import limits
from .dtypes import Array, computable, name_of

Index: TypeAlias = tuple[int | slice | EllipsisType | list[int] | None, ...]

_LOOKALIKES = str.maketrans("\u2212\u2010\u2011\u2012\u2013\u2014", "------", "\u200b\ufeff")


def normalize(text: str) -> str:
    """Return the text with plain ASCII for the dashes, spaces and ellipses that editors and web pages substitute."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_LOOKALIKES).split())


def parse_python(text: str, what: str) -> ast.expr:
    """Return the syntax tree of `text`. Nothing in it is ever compiled or run."""
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"not a valid {what}: {getattr(error, 'msg', 'nested too deeply')}") from None


def parse(text: str) -> list[Index]:
    """Return one index per pair of brackets. ValueError gives the reason for anything else."""
    if len(text) > limits.SLICE_LENGTH:
        raise ValueError(f"a slice may have at most {limits.SLICE_LENGTH} characters")
    text = re.sub(r"\b0+(?=\d)", "", normalize(text))
    if text.replace(" ", "") in ("", "[]"):
        return []
    bracketed = text.startswith("[") and not _has_outer_comma(text)
    node = parse_python(f"x{text}" if bracketed else f"x[{text}]", "slice")
    chain: list[Index] = []
    while isinstance(node, ast.Subscript):
        chain.insert(0, index_of(node.slice))
        node = node.value
    if not isinstance(node, ast.Name):
        raise ValueError("not a valid slice: write indices such as [0, 2:5, ::-1]")
    return chain


def _has_outer_comma(text: str) -> bool:
    depths = itertools.accumulate((character == "[") - (character == "]") for character in text)
    return (",", 0) in zip(text, depths, strict=True)


def index_of(node: ast.expr) -> Index:
    return tuple(_part(part) for part in (node.elts if isinstance(node, ast.Tuple) else [node]))


def _part(node: ast.expr) -> int | slice | EllipsisType | list[int] | None:
    match node:
        case ast.Slice(lower, upper, step):
            return slice(*(None if _is_none(end) else integer(end) for end in (lower, upper, step)))
        case ast.Constant(value) if value is ...:
            return ...
        case ast.List(items):
            return [integer(item) for item in items]
    return None if _is_none(node) else integer(node)


def _is_none(node: ast.expr | None) -> bool:
    match node:
        case None | ast.Constant(None) | ast.Name("newaxis") | ast.Attribute(ast.Name(), "newaxis"):
            return True
    return False


def integer(node: ast.expr | None) -> int:
    sign = 1
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
        sign, node = -1 if isinstance(node.op, ast.USub) else 1, node.operand
    if not isinstance(node, ast.Constant) or type(node.value) is not int:
        raise ValueError("an index must be a whole number, a range such as 2:5, a list, `...` or None")
    if node.value >= 1 << 62:
        raise ValueError("an index is too large")
    return sign * node.value


def take(array: Array, index: Index) -> Array:
    """Return `array[index]`, always an array, and a view unless the index has a list."""
    listed = max((len(part) for part in index if isinstance(part, list)), default=0)
    if listed:
        single = tuple([0] if isinstance(part, list) else part for part in index)
        if np.broadcast_to(False, array.shape)[single].size * listed > limits.EXPRESSION_ELEMENTS:
            raise ValueError("that list of indices would copy too many elements")
    return np.asarray(array[index if ... in index else (*index, ...)], dtype=array.dtype)


def apply(array: Array, text: str) -> Array:
    """Return the slice that `text` names. Raise IndexError or ValueError, as NumPy would, if it does not fit."""
    for index in parse(text):
        array = take(array, index)
    return array


def assigned(array: Array, text: str, value: Array) -> Array:
    """Return a copy of `array` with `value` in the slice. Shape and dtype are checked first."""
    chain = parse(text) or [()]
    shape = apply(array, text).shape
    if 0 in shape:
        raise ValueError(f"the slice has no elements to set: its shape is {list(shape)}")
    if any(isinstance(part, list) for index in chain[:-1] for part in index):  # A list makes a copy, not a view.
        axes: Any = np.indices(array.shape, sparse=True)
        chain = [tuple(apply(np.broadcast_to(each, array.shape), text) for each in axes)]  # type: ignore[misc]
    try:
        np.broadcast_to(value, shape)
    except ValueError:
        raise ValueError(f"a value of shape {list(value.shape)} does not fit {list(shape)}") from None
    result = target = array.copy()
    for index in chain[:-1]:
        target = take(target, index)
    target[chain[-1]] = _converted(value, array.dtype)
    return result


@np.errstate(all="ignore")
def _converted(value: Array, dtype: np.dtype[np.generic]) -> Array:
    if dtype.kind == "O" or (value.dtype.kind == "c" and dtype.kind != "c"):
        raise ValueError(f"a {value.dtype.name} value does not fit a {name_of(np.empty(0, dtype))} tensor")
    value = computable(value)
    converted = value.astype(dtype)
    back = computable(converted)
    lost = back != value if back.dtype.kind in "biu" else np.isfinite(value) & ~np.isfinite(back)
    if lost.any():
        raise ValueError(f"{value[lost].flat[0]} does not fit the dtype {dtype.name}")
    return converted
