"""The parser and checker of the expression language. `evaluation` computes the result.

Once `names` has replaced the tensors and variables by placeholders, Python's parser reads the rest, and only the
forms checked here are accepted.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass

from . import functions, limits, reductions
from .libraries import METHOD, PREFIXES
from .names import COMPUTED, CONSTANTS, MEMBERS, TYPES, Resolver, Scope, UnknownName, WithPlaceholders, replace_names
from .slicing import normalize, parse_python

FUNCTIONS = frozenset({"prev", *functions.BY_NAME})

_ATTRIBUTES = frozenset({"T", "mT", "data", "dtype", "indices", "ndim", "shape", "size", "values"})
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.USub: "negative",
    ast.Invert: "invert",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.UAdd: "detach",
}
COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
OPERATOR = "+"  # The prefix of a function that is written as an operator.
_signature = functools.cache(inspect.signature)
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
    def tested_for_none(self) -> list[int]:
        """The places of the operands that stand ahead of an `is`."""
        tests = (each for each in ast.walk(self.tree) if isinstance(each, ast.Compare) and type(each.ops[0]) is ast.Is)
        return [place_of(each.left) for each in tests]

    @property
    def is_one_operand(self) -> bool:
        return isinstance(self.tree, ast.Name) and bool(self.operands)


def place_of(placeholder: ast.expr) -> int:
    assert isinstance(placeholder, ast.Name)
    return int(placeholder.id[1:])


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
    """The rewriter of a tree into the few forms that `evaluation` knows. It refuses all others.

    Every call and operator becomes a call of `prefix.function`, with the prefix as one name.
    """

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
            case ast.Constant(value) if not isinstance(value, bytes):
                return node
            case ast.Name("newaxis"):
                return ast.Constant(None)
            case ast.Name(name) if name in CONSTANTS or name in TYPES:
                return ast.Constant(CONSTANTS.get(name, name))
            case ast.Attribute(library, name) if name in MEMBERS and _path(library) in PREFIXES:
                return ast.Constant(MEMBERS[name])
            case ast.Attribute(value, name) if name in _ATTRIBUTES:
                return ast.Attribute(inner(value), name)
            case ast.Attribute(_, name):
                raise UnknownName(f"no tensor or attribute is named {name!r}")
            case ast.List(items) | ast.Tuple(items):
                return type(node)([inner(item) for item in items])
            case ast.UnaryOp(ast.Not() as op, operand):
                return ast.UnaryOp(op, inner(operand))
            case ast.UnaryOp(op, operand):
                return _call(OPERATOR, _OPERATORS[type(op)], [operand], [], inner)
            case (
                ast.BinOp(ast.List(), ast.Add(), ast.List())
                | ast.BinOp(ast.List(), ast.Mult(), ast.Constant(int()))
                | ast.BinOp(ast.Constant(int()), ast.Mult(), ast.List())
            ):
                raise ValueError("Python would join or repeat the list: write it out, or array([...]) for a vector")
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _call(OPERATOR, _OPERATORS[type(op)], [left, right], [], inner)
            case ast.BoolOp(op, values):
                return ast.BoolOp(op, [inner(value) for value in values])
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [right]):
                if ast.unparse(left) not in self._names or ast.unparse(right) != "None":
                    raise ValueError("`is` compares a tensor's name or a variable with None")
                is_none = ast.Compare(inner(left), [ast.Is()], [right])
                return is_none if isinstance(test, ast.Is) else ast.UnaryOp(ast.Not(), is_none)
            case ast.Compare(left, ops, rest) if all(type(op) in COMPARISONS for op in ops):
                return ast.Compare(inner(left), ops, [inner(value) for value in rest])
            case ast.Subscript(value, index):
                return ast.Subscript(inner(value), inner(index if isinstance(index, ast.Tuple) else ast.Tuple([index])))
            case ast.Slice(lower, upper, step):
                return ast.Slice(*(inner(each or ast.Constant(None)) for each in (lower, upper, step)))
            case ast.Call(ast.Name("prev"), [argument], []):
                if back:
                    raise ValueError("prev() looks back one value; it cannot be nested")
                return self._with_tensor(self.check(argument, depth + 1, 1))
            case ast.Call(ast.Name(name), args, keywords):
                call = _call("", name, args, keywords, inner)
                return self._with_tensor(call) if name in reductions.REDUCING and len(args) == 1 else call
            case ast.Call(ast.Attribute(subject, name), args, keywords):
                prefix, args = (_path(subject), args) if _path(subject) in PREFIXES else (METHOD, [subject, *args])
                call = _call(prefix, name, args, keywords, inner)
                return self._with_tensor(call) if name in reductions.REDUCING else call
        raise ValueError("expressions allow names, numbers, slices, arithmetic, comparisons and reductions")

    def _with_tensor(self, node: ast.expr) -> ast.expr:
        """Refuse a node with no tensor in it: a plain number that is reduced must have been meant as a layer's name."""
        if self._lookalikes and not any(isinstance(each, ast.Name) and each.id[:1] == "_" for each in ast.walk(node)):
            name = self._lookalikes[0]
            raise ValueError(f"{name} is read as a number here: write `{name}` in backticks for the tensor")
        return node


def _path(node: ast.expr) -> str:
    return f"{_path(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _call(prefix: str, name: str, args: list[ast.expr], keywords: list[ast.keyword], inner: _Check) -> ast.Call:
    if name not in functions.BY_NAME or (prefix == "jax.lax" and name != "top_k"):  # Its `max` and `round` are others.
        raise ValueError(f"unknown function {name!r}")
    named = {functions.KEYWORDS.get(each.arg or "", each.arg or ""): each.value for each in keywords}
    signature = _signature(functions.BY_NAME[name])
    try:
        if not args or len(named) < len(keywords):
            raise TypeError
        signature.bind(None, *args, **named)
    except TypeError:
        raise ValueError(f"{name}() takes {', '.join(list(signature.parameters)[1:])}") from None
    checked = list(map(inner, args))
    return ast.Call(
        ast.Attribute(ast.Name(prefix), name), checked, [ast.keyword(key, inner(each)) for key, each in named.items()]
    )
