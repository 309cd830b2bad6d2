"""The parser and checker of the expression language. `evaluation` computes the result.

Once `names` has replaced the tensors and variables by placeholders, Python's parser reads the rest, and only the
forms checked here are accepted.
"""

import ast
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass

from . import functions, limits
from .names import COMPUTED, CONSTANTS, LIBRARIES, Resolver, Scope, UnknownName, WithPlaceholders, replace_names
from .slicing import index_of, integer, normalize, parse_python

REDUCTIONS = frozenset(
    {"all", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "median", "min", "norm", "prod"}
    | {"ptp", "std", "sum", "var", "nanmax", "nanmean", "nanmin"}
)
ELEMENTWISE = frozenset({"abs", "exp", "isfinite", "isinf", "isnan", "log", "sign", "sqrt", "square", "tanh"})
PAIRWISE = frozenset({"allclose", "maximum", "minimum"})
ATTRIBUTES = frozenset({"T", "mT", "ndim", "shape", "size"})
FUNCTIONS = REDUCTIONS | ELEMENTWISE | PAIRWISE | {"prev", *filter(str.isidentifier, functions.BY_NAME)}

_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd, ast.BitOr)
_COMPARISONS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)
_Check = Callable[[ast.expr], ast.expr]


@dataclass(frozen=True)
class Expression:
    """A checked expression. In `tree`, `_3` stands for `operands[3]`: a name, and how far back to look."""

    tree: ast.expr
    operands: tuple[tuple[str, int], ...]
    python: str  # Its text with placeholders, which `parse_placeholders` reads without knowing any name.

    @property
    def tensors(self) -> list[tuple[str, int]]:
        """The operands that are no variables."""
        return [each for each in self.operands if not each[0].startswith(COMPUTED)]

    @property
    def is_one_operand(self) -> bool:
        return isinstance(self.tree, ast.Name) and bool(self.operands)


def parse(text: str, resolve: Resolver, scope: Scope | None = None) -> Expression:
    """Return the checked expression. ValueError gives the reason for a refusal."""
    if len(text) > limits.EXPRESSION_LENGTH:
        raise ValueError(f"an expression may have at most {limits.EXPRESSION_LENGTH} characters")
    if not text.strip():
        raise ValueError("the expression is empty")
    return _checked(replace_names(normalize(text), resolve, scope))


def parse_placeholders(python: str) -> Expression:
    return _checked(WithPlaceholders(python, re.findall(r"\b_\d+", python), []))


def _checked(named: WithPlaceholders) -> Expression:
    checker = _Checker(named)
    return Expression(checker.check(parse_python(named.python, "expression"), 0), tuple(checker.operands), named.python)


class _Checker:
    """The rewriter of a tree into the few forms that `evaluation` knows. It refuses all others."""

    def __init__(self, named: WithPlaceholders) -> None:
        self._names = {f"_{place}": name for place, name in enumerate(named.names)}
        self._lookalikes = named.lookalikes
        self.operands: list[tuple[str, int]] = []

    def check(self, node: ast.expr, depth: int, back: int = 0) -> ast.expr:
        if depth > limits.EXPRESSION_DEPTH:
            raise ValueError(f"an expression may be at most {limits.EXPRESSION_DEPTH} levels deep")

        def inner(child: ast.expr) -> ast.expr:
            return self.check(child, depth + 1, back)

        match node:
            case ast.Constant(bool() | int() | float() | complex() as value):
                if isinstance(value, int) and value >= 1 << 63:
                    raise ValueError("a whole number is too large: write it as a float")
                return node
            case ast.Name(name) if name in self._names:
                if back and self._names[name].startswith(COMPUTED):
                    raise ValueError(f"prev() takes listed tensors, and {self._names[name][1:]} is a variable")
                self.operands.append((self._names[name], back))
                return ast.Name(f"_{len(self.operands) - 1}")
            case ast.Name("step"):
                return node
            case ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy" | "torch" | "math"), name) if name in CONSTANTS:
                return ast.Constant(CONSTANTS[name])
            case ast.Attribute(ast.Call() as call, "values" | "indices" as part) if _is_topk(call):
                ranked = inner(call)
                assert isinstance(ranked, ast.Call)
                return ast.Call(ast.Name("topk.indices"), ranked.args, ranked.keywords) if part == "indices" else ranked
            case ast.Subscript(ast.Call() as call, ast.Constant()) if _is_topk(call):
                raise ValueError("write topk(...).values or topk(...).indices")
            case ast.Attribute(value, name) if name in ATTRIBUTES:
                return ast.Attribute(inner(value), name)
            case ast.Attribute(_, name):
                raise UnknownName(f"no tensor or attribute is named {name!r}")
            case ast.List(items) | ast.Tuple(items):
                return ast.List([inner(item) for item in items])
            case ast.UnaryOp(op, operand):
                return ast.UnaryOp(op, inner(operand))
            case ast.BinOp(left, op, right) if isinstance(op, _OPERATORS):
                return ast.BinOp(inner(left), op, inner(right))
            case ast.BinOp(left, ast.MatMult(), right):
                return ast.Call(ast.Name("matmul"), [inner(left), inner(right)], [])
            case ast.Compare(left, [ast.Eq() | ast.NotEq()] as ops, [ast.Constant(str())] as text):
                return ast.Compare(inner(left), ops, text)
            case ast.BoolOp(op, values):
                return ast.BoolOp(op, [inner(value) for value in values])
            case ast.Compare(left, ops, rest) if all(isinstance(op, _COMPARISONS) for op in ops):
                return ast.Compare(inner(left), ops, [inner(value) for value in rest])
            case ast.Subscript(value, index):
                index_of(index)
                return ast.Subscript(inner(value), index)
            case ast.Call(ast.Name("prev"), [argument], []):
                if back:
                    raise ValueError("prev() looks back one value; it cannot be nested")
                return self._with_tensor(self.check(argument, depth + 1, 1))
            case ast.Call(ast.Name(name), args, keywords):
                return self._call(name, args, keywords, inner)
            case ast.Call(ast.Attribute(ast.Name(library), name), args, keywords) if library in LIBRARIES:
                return self._call(name, args, keywords, inner)
            case ast.Call(ast.Attribute(subject, name), args, keywords):
                return self._call(name, [subject, *args], keywords, inner)
        raise ValueError("expressions allow names, numbers, slices, arithmetic, comparisons and reductions")

    def _call(self, name: str, args: list[ast.expr], keywords: list[ast.keyword], inner: _Check) -> ast.Call:
        if name in functions.BY_NAME:
            return _rearranging(name, args, keywords, inner)
        call = _numpy_call(name, args, keywords, inner)
        if name in REDUCTIONS:
            self._with_tensor(call.args[0])
        return call

    def _with_tensor(self, node: ast.expr) -> ast.expr:
        """Refuse a node with no tensor in it: a plain number that is reduced must have been meant as a layer's name."""
        if self._lookalikes and not any(isinstance(each, ast.Name) and each.id[0] == "_" for each in ast.walk(node)):
            name = self._lookalikes[0]
            raise ValueError(f"{name} is read as a number here: write `{name}` in backticks for the tensor")
        return node


def _is_topk(call: ast.Call) -> bool:
    return getattr(call.func, "id", None) == "topk" or getattr(call.func, "attr", None) == "topk"


def _rearranging(name: str, args: list[ast.expr], keywords: list[ast.keyword], inner: _Check) -> ast.Call:
    named = {"axis" if each.arg == "dim" else each.arg or "": each.value for each in keywords}
    signature = inspect.signature(functions.BY_NAME[name])
    try:
        if not args:
            raise TypeError
        signature.bind(None, *args, **named)
    except TypeError:
        raise ValueError(f"{name}() takes {', '.join(list(signature.parameters)[1:])}") from None
    checked = list(map(inner, args))
    return ast.Call(ast.Name(name), checked, [ast.keyword(key, inner(each)) for key, each in named.items()])


def _numpy_call(name: str, args: list[ast.expr], keywords: list[ast.keyword], inner: _Check) -> ast.Call:
    if name not in REDUCTIONS | ELEMENTWISE | PAIRWISE:
        raise ValueError(f"unknown function {name!r}")
    wanted = 2 if name in PAIRWISE else 1
    axes = args[wanted:] + [keyword.value for keyword in keywords]
    has_other_keywords = any(keyword.arg not in ("axis", "dim") for keyword in keywords)
    if len(args) < wanted or len(axes) > (name in REDUCTIONS) or has_other_keywords:
        takes = "a tensor and an optional axis" if name in REDUCTIONS else f"{wanted} argument(s)"
        raise ValueError(f"{name}() takes {takes}")
    for axis in axes:
        axis_of(axis)
    checked = [inner(argument) for argument in args[:wanted]]
    return ast.Call(ast.Name(name), checked, [ast.keyword("axis", axis) for axis in axes])


def axis_of(node: ast.expr) -> int | tuple[int, ...]:
    return tuple(map(integer, node.elts)) if isinstance(node, ast.Tuple | ast.List) else integer(node)
