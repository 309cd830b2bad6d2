"""The evaluation of a checked expression, within a bound on the memory it may take."""

import ast
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import functions, limits
from .dtypes import Array, computable, is_text, name_of
from .expressions import REDUCTIONS, Expression, axis_of
from .slicing import index_of, take
from .summary import describe, summarize

# A function that gives an operand's value, `back` values ago, and raises ValueError if there is none.
Operands = Callable[[str, int], Array]

_UFUNCS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.float_power,
    ast.BitAnd: np.bitwise_and,
    ast.BitOr: np.bitwise_or,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Invert: np.invert,
    ast.Not: np.logical_not,
}


def evaluate(expression: Expression, operands: Operands, step: int) -> Array:
    """Return the expression's value. ValueError gives the reason if it has none."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_Evaluation(expression, operands, step).value(expression.tree))
    except (IndexError, TypeError, OverflowError, MemoryError) as error:
        raise ValueError(str(error)) from None


def evaluate_with(expression: Expression, arrays: Sequence[Array], step: int) -> Array:
    """Return the expression's value, given an array for each of its operands."""
    values = dict(zip(expression.operands, arrays, strict=True))
    return evaluate(expression, lambda *key: values[key], step)


def truth(value: Array) -> bool:
    if value.size != 1:
        raise ValueError(f"a condition needs one value, not shape {list(value.shape)}: add .any() or .all()")
    return bool(value.item())


def show(value: Array) -> str:
    """Return a result in one line: the numbers if they are few, else their statistics."""
    if value.size > 12 or (not value.size and value.ndim > 1):
        return describe(name_of(value), value.shape, None if is_text(value) else summarize(value))
    return _listed(value.tolist() if is_text(value) else computable(value).tolist())


def _listed(item: object) -> str:
    if isinstance(item, list):
        return f"[{', '.join(map(_listed, item))}]"
    if isinstance(item, bytes):
        return repr(item[:80].decode(errors="replace"))
    return f"{item:.7g}" if isinstance(item, float | complex) else str(item)


class _Evaluation:
    def __init__(self, expression: Expression, operands: Operands, step: int) -> None:
        self._expression, self._operands, self._step = expression, operands, step
        self._allowance = limits.EXPRESSION_ELEMENTS

    def value(self, node: ast.expr) -> Any:
        """Return an array, or a Python number, which takes the dtype of the array it meets as in NumPy."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name("step"):
                return self._step
            case ast.Name(placeholder):
                return self._operands(*self._expression.operands[int(placeholder[1:])])
            case ast.Attribute(subject, "shape"):
                return np.array(np.shape(self.value(subject)), np.int64)
            case ast.Attribute(subject, "mT"):
                return np.swapaxes(self.value(subject), -1, -2)
            case ast.Attribute(subject, name):
                return np.asarray(getattr(np.asarray(self.value(subject)), name))
            case ast.List(items):
                values = [self._numbers(item) for item in items]
                self._spend(sum(np.size(value) for value in values))
                return np.array(values)
            case ast.Subscript(subject, index):
                part = take(np.asarray(self.value(subject)), index_of(index))
                self._spend(part.size if part.flags.owndata else 0)
                return part
            case ast.UnaryOp(op, operand):
                return self._apply(_UFUNCS[type(op)], self._numbers(operand))
            case ast.BinOp(left, op, right):
                return self._apply(_UFUNCS[type(op)], self._numbers(left), self._numbers(right))
            case ast.BoolOp(op, values):
                truths = (truth(np.asarray(self.value(value))) for value in values)
                return all(truths) if isinstance(op, ast.And) else any(truths)
            case ast.Compare(left, [test], [ast.Constant(str() as text)]):
                if not is_text(strings := np.asarray(self.value(left))):
                    raise ValueError(f"{text!r} is a string, and is compared with numbers: put a name in backticks")
                return self._apply(_UFUNCS[type(test)], strings, np.array(text.encode(), object))
            case ast.Compare(left, ops, rest):
                sides, holds = [self._numbers(side) for side in (left, *rest)], np.True_
                for test, a, b in zip(ops, sides, sides[1:], strict=False):
                    holds = self._apply(np.logical_and, holds, self._apply(_UFUNCS[type(test)], a, b))
                return holds
            case ast.Call(ast.Name(name), [subject], keywords) if name in REDUCTIONS:
                return self._reduce(name, self._numbers(subject), keywords)
            case ast.Call(ast.Name(name), [subject, *args], keywords) if name in functions.BY_NAME:
                given = np.asarray(self._numbers(subject)), *map(self._numbers, args)
                named = {str(each.arg): self._numbers(each.value) for each in keywords}
                return functions.BY_NAME[name](self._spend, *given, **named)
            case ast.Call(ast.Name(name), args):
                return self._apply(getattr(np, name), *map(self._numbers, args))
        raise AssertionError(f"unchecked node {node}")

    def _numbers(self, node: ast.expr) -> Any:
        value = self.value(node)
        return computable(value) if isinstance(value, np.ndarray) else value

    def _reduce(self, name: str, array: Array, keywords: list[ast.keyword]) -> Any:
        axis = axis_of(keywords[0].value) if keywords else None
        if axis is not None:  # Reducing an empty axis makes more elements than it reads.
            shape = np.shape(array)
            axes = [each % max(len(shape), 1) for each in (axis if isinstance(axis, tuple) else (axis,))]
            self._spend(math.prod(size for place, size in enumerate(shape) if place not in axes))
        if name == "norm":
            return np.sqrt(np.sum(self._apply(np.square, self._apply(np.abs, array) * 1.0), axis=axis))
        return getattr(np, name)(array, axis=axis)

    def _apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._spend(math.prod(np.broadcast_shapes(*map(np.shape, arguments))))
        if any(np.ndim(each) and each.dtype.kind == "f" for each in arguments):  # One number does not widen a tensor.
            arguments = tuple(each if np.ndim(each) else np.asarray(each).item() for each in arguments)
        return function(*arguments)

    def _spend(self, elements: int) -> None:
        self._allowance -= elements
        if self._allowance < 0:
            most = limits.EXPRESSION_ELEMENTS
            raise ValueError(f"the expression would compute over {most:,} elements: slice it first")
