"""This parses and checks the expression language. `evaluation` computes the result.

Tensor names are not Python names (`dense/kernel`, `0.weight`), so they are found first, by the longest
known name, and replaced by placeholders. Python's parser then reads the rest, and only the forms
checked here are accepted.
"""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass

from . import limits
from .slicing import index_of, integer, normalize, parse_python

REDUCTIONS = frozenset(
    {"all", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "median", "min", "norm", "prod"}
    | {"ptp", "std", "sum", "var", "nanmax", "nanmean", "nanmin"}
)
ELEMENTWISE = frozenset({"abs", "exp", "isfinite", "isinf", "isnan", "log", "sign", "sqrt", "square", "tanh"})
PAIRWISE = frozenset({"allclose", "maximum", "minimum"})
ATTRIBUTES = frozenset({"T", "ndim", "shape", "size"})
CONSTANTS = {"nan": float("nan"), "inf": float("inf"), "pi": 3.141592653589793}

_KEYWORDS = frozenset({"and", "or", "not", "True", "False", "None", "step", *CONSTANTS})
_TOKEN = re.compile(r"""(?P<quote>[`'"])(?P<quoted>.*?)(?P=quote)|(?P<word>\w[\w./:@-]*)|\.\w+|.""")
_NUMBER = re.compile(r"\d+\.?\d*(?:[eE][-+]?\d+)?j?(?![\w])")
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd, ast.BitOr)
_COMPARISONS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)

Resolver = Callable[[str], str | None]


@dataclass(frozen=True)
class Expression:
    """This is a checked expression. In `tree`, `_3` stands for `operands[3]`: a tensor, and how far back to look."""

    tree: ast.expr
    operands: tuple[tuple[str, int], ...]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.operands))


def parse(text: str, resolve: Resolver) -> Expression:
    """`resolve` gives the full name of a tensor, or None. ValueError gives the reason for a refusal."""
    if len(text) > limits.EXPRESSION_LENGTH:
        raise ValueError(f"an expression may have at most {limits.EXPRESSION_LENGTH} characters")
    if not text.strip():
        raise ValueError("the expression is empty")
    python, names = _replace_names(normalize(text), resolve)
    checker = _Checker(names)
    return Expression(checker.check(parse_python(python, "expression"), 0), tuple(checker.operands))


def _replace_names(text: str, resolve: Resolver) -> tuple[str, list[str]]:
    pieces: list[str] = []
    names: list[str] = []
    position = 0
    while token := _TOKEN.match(text, position):
        name, end = None, token.end()
        if token["quote"]:
            name = resolve(token["quoted"])
            if name is None:
                raise ValueError(f"no tensor is named {token['quoted']!r}")
        elif token["word"]:
            name, end = _read_word(text, position, end, resolve)
        pieces.append(text[position:end] if name is None else f" _{len(names)} ")
        names += [] if name is None else [name]
        position = end
    return "".join(pieces).strip(), names


def _read_word(text: str, start: int, end: int, resolve: Resolver) -> tuple[str | None, int]:
    """The tensor whose name starts the word, if any, and where the token ends."""
    cuts = [start + match.end() for match in re.finditer(r"\w+", text[start:end])]
    for cut in reversed(cuts):
        word = text[start:cut]
        is_syntax = word in _KEYWORDS or _NUMBER.fullmatch(word) or re.match(r" ?(\(|=(?!=))", text[cut:])
        if not is_syntax and (name := resolve(word)):
            return name, cut
    if number := _NUMBER.match(text, start):
        return None, number.end()
    first = text[start : cuts[0]]
    if first in ("np", "numpy") or first in _KEYWORDS or re.match(r" ?(\(|=(?!=))", text[cuts[0] :]):
        if first.startswith("_"):
            raise ValueError(f"unknown function {first!r}")
        return None, cuts[0]
    raise ValueError(f"no tensor is named {text[start:end]!r}")


class _Checker:
    """It rewrites a tree into the few forms that `evaluation` knows, and refuses all others."""

    def __init__(self, names: list[str]) -> None:
        self._names = {f"_{place}": name for place, name in enumerate(names)}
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
                self.operands.append((self._names[name], back))
                return ast.Name(f"_{len(self.operands) - 1}")
            case ast.Name("step"):
                return node
            case ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy"), name) if name in CONSTANTS:
                return ast.Constant(CONSTANTS[name])
            case ast.Attribute(value, name) if name in ATTRIBUTES:
                return ast.Attribute(inner(value), name)
            case ast.Attribute(_, name):
                raise ValueError(f"no tensor or attribute is named {name!r}")
            case ast.List(items) | ast.Tuple(items):
                return ast.List([inner(item) for item in items])
            case ast.UnaryOp(op, operand):
                return ast.UnaryOp(op, inner(operand))
            case ast.BinOp(left, op, right) if isinstance(op, _OPERATORS):
                return ast.BinOp(inner(left), op, inner(right))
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
                return self.check(argument, depth + 1, 1)
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy"), name), args, keywords):
                return _call(name, args, keywords, inner)
            case ast.Call(ast.Attribute(subject, name), args, keywords):
                return _call(name, [subject, *args], keywords, inner)
        raise ValueError("expressions allow names, numbers, slices, arithmetic, comparisons and reductions")


def _call(
    name: str, args: list[ast.expr], keywords: list[ast.keyword], inner: Callable[[ast.expr], ast.expr]
) -> ast.Call:
    if name not in REDUCTIONS | ELEMENTWISE | PAIRWISE:
        raise ValueError(f"unknown function {name!r}")
    wanted = 2 if name in PAIRWISE else 1
    axes = args[wanted:] + [keyword.value for keyword in keywords]
    if (
        len(args) < wanted
        or len(axes) > (name in REDUCTIONS)
        or any(keyword.arg not in ("axis", "dim") for keyword in keywords)
    ):
        takes = "a tensor and an optional axis" if name in REDUCTIONS else f"{wanted} argument(s)"
        raise ValueError(f"{name}() takes {takes}")
    for axis in axes:
        axis_of(axis)
    checked = [inner(argument) for argument in args[:wanted]]
    return ast.Call(ast.Name(name), checked, [ast.keyword("axis", axis) for axis in axes])


def axis_of(node: ast.expr) -> int | tuple[int, ...]:
    return tuple(map(integer, node.elts)) if isinstance(node, ast.Tuple | ast.List) else integer(node)
