"""The evaluation of a checked expression, within a bound on the memory it may take."""

import ast
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import functions, limits
from .dtypes import Array, as_array, computable, is_text, name_of
from .expressions import COMPARISONS, OPERATOR, Expression, place_of
from .libraries import Call, Library, OperandInfo, Ranked, Tensor, tensor_of
from .summary import describe, summarize


def evaluate(
    expression: Expression, read: Callable[[str, int], Array], info_of: Callable[[str], OperandInfo], step: int
) -> Array:
    """Return the expression's value. ValueError gives the reason if it has none.

    `read` gives an operand's value, so many values ago, and raises ValueError if there is none.
    """
    operands = expression.operands
    return _Evaluation(lambda at: read(*operands[at]), lambda at: info_of(operands[at][0]), step).result(expression)


def evaluate_with(expression: Expression, arrays: Sequence[Array], infos: Sequence[OperandInfo], step: int) -> Array:
    """Return the expression's value, given an array and an info for each of its operands."""

    def read(place: int) -> Array:
        if infos[place].why_no_value:
            raise ValueError(infos[place].why_no_value)
        return arrays[place]

    return _Evaluation(read, infos.__getitem__, step).result(expression)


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
        return repr(item[:80].decode(errors="replace")) + "…" * (len(item) > 80)
    return f"{item:.7g}" if isinstance(item, float | complex) else str(item)


class _Evaluation:
    def __init__(self, read: Callable[[int], Array], info_at: Callable[[int], OperandInfo], step: int) -> None:
        self._read, self._info_at, self._step = read, info_at, step
        self._allowance = limits.EXPRESSION_ELEMENTS

    @np.errstate(all="ignore")
    def result(self, expression: Expression) -> Array:
        try:
            value = self.value(expression.tree)
            return as_array(value) if isinstance(value, str) else tensor_of(value).array
        except (IndexError, TypeError, ArithmeticError, MemoryError) as error:
            raise ValueError(str(error)) from None

    def value(self, node: ast.expr | None) -> Any:
        """Return a `Tensor`, or what Python has: a number, a tuple, a string or None."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name("step"):
                return self._step
            case ast.Name():
                return _wrapped(self._read(place_of(node)), self._info(node).library or "numpy")
            case ast.Attribute(subject, name):
                return _attribute(self.value(subject), name)
            case ast.Tuple(items):
                return tuple(map(self.value, items))
            case ast.List(items):
                values = tuple(map(self.value, items))
                self._spend(sum(tensor_of(each).array.size for each in values))
                return tensor_of(values)
            case ast.Slice(lower, upper, step):
                return slice(self.value(lower), self.value(upper), self.value(step))
            case ast.Subscript(subject, index):
                return self._indexed(self.value(subject), self.value(index))
            case ast.UnaryOp(_, operand):
                value = self.value(operand)
                is_single = tensor_of(value).array.size == 1
                return not _holds(value) if is_single else self._call(OPERATOR, "logical_not", value)
            case ast.BoolOp(op, values):
                for each in values[:-1]:
                    if _holds(value := self.value(each)) != isinstance(op, ast.And):
                        return value
                return self.value(values[-1])
            case ast.Compare(left, [ast.Is()]):
                is_none = self._info(left).is_none
                return self.value(left) is None if is_none is None else is_none
            case ast.Compare(left, ops, rest):
                sides = [self.value(side) for side in (left, *rest)]
                tests = zip((COMPARISONS[type(op)] for op in ops), sides, sides[1:], strict=False)
                return functools.reduce(
                    functools.partial(self._call, OPERATOR, "bitwise_and"), itertools.starmap(self._compared, tests)
                )
            case ast.Call(ast.Attribute(_, "len"), [ast.Name(name) as subject]) if (
                name != "step" and self._info(subject).length is not None
            ):
                return self._info(subject).length
            case ast.Call(ast.Attribute(ast.Name(prefix), name), args, keywords):
                named = {str(each.arg): self.value(each.value) for each in keywords}
                return self._call(prefix, name, *map(self.value, args), **named)
        raise AssertionError(f"unchecked node {node}")

    def _info(self, node: ast.expr) -> OperandInfo:
        return self._info_at(place_of(node))

    def _call(self, prefix: str, function: str, /, *args: Any, **named: Any) -> Any:
        has_tensor = any(isinstance(each, Tensor) for each in args)
        if prefix == OPERATOR and not has_tensor and any(isinstance(each, tuple) for each in args):
            if function != "add":
                raise ValueError("a shape or a tuple can only be joined to another, with +")
            return args[0] + args[1]
        call = Call(prefix, args, self._spend)
        result = functions.BY_NAME[function](call, tensor_of(args[0]), *args[1:], **named)
        if type(result) is Tensor:
            return _wrapped(result.array, result.library)
        return _wrapped(np.asarray(result), call.library) if isinstance(result, np.ndarray | np.generic) else result

    def _indexed(self, subject: Any, parts: tuple[Any, ...]) -> Any:
        if isinstance(subject, Ranked):
            if parts not in ((0,), (1,), (-1,)):
                raise ValueError("this is a pair: write .values or .indices after it")
            return _attribute(subject, "indices" if parts[0] else "values")
        if isinstance(subject, tuple) and len(parts) == 1:
            return subject[parts[0]]
        tensor = tensor_of(subject)
        return _wrapped(functions.index(Call(OPERATOR, [tensor], self._spend), tensor, parts), tensor.library)

    def _compared(self, test: str, a: Any, b: Any) -> Any:
        if test in ("eq", "ne") and (isinstance(a, str) or isinstance(b, str)):
            one, other = (as_array(each) if isinstance(each, str) else tensor_of(each).array for each in (a, b))
            if not (is_text(one) and is_text(other)):
                text = a if isinstance(a, str) else b
                raise ValueError(f"{text!r} is a string, and is compared with numbers: put a name in backticks")
            return Tensor(np.asarray(one == other if test == "eq" else one != other), "numpy")
        x, y = tensor_of(a), tensor_of(b)
        if x.library == y.library == "python" and (x.array.ndim or y.array.ndim) and test in ("eq", "ne"):
            return np.array_equal(x.array, y.array) == (test == "eq")  # Shapes and lists are compared as a whole.
        return self._call(OPERATOR, test, x, y)

    def _spend(self, elements: int) -> None:
        self._allowance -= elements
        if self._allowance < 0:
            most = limits.EXPRESSION_ELEMENTS
            raise ValueError(f"the expression would compute over {most:,} elements: slice it first")


def _wrapped(array: Array, library: Library) -> Any:
    is_number = library == "python" and not (array.ndim or is_text(array))
    return computable(array).item() if is_number else Tensor(array, library)


def _holds(value: Any) -> bool:
    return truth(tensor_of(value).array)


def _attribute(subject: Any, name: str) -> Any:
    tensor = tensor_of(subject)
    array = tensor.array
    if name in ("values", "indices"):
        if not isinstance(tensor, Ranked):
            raise ValueError(
                f"only a result of topk, or of PyTorch's sort, max, min or median along an axis, has .{name}"
            )
        return Tensor(tensor.indices if name == "indices" else array, tensor.library)
    if name in ("T", "mT", "data"):
        return Tensor(array.T if name == "T" else array.swapaxes(-1, -2) if name == "mT" else array, tensor.library)
    return name_of(array) if name == "dtype" else getattr(array, name)
