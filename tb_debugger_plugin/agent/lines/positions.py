"""A stack as a position in the program's text: the functions, loops and branches that it is inside."""

import ast
import itertools
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple, TypeAlias

from ...schema.statements import parse, parts_of
from .. import sources
from ..stacks import RawStack, is_own, is_users, line_of
from .places import file_of

_LOOPS = ast.For, ast.AsyncFor, ast.While
_COMPREHENSIONS = "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"  # Python 3.12 inlines the first three.
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


class Block(NamedTuple):
    """A part of the program. A `branch` is one side of an `if`, and a `call` is the part of a statement that runs."""

    kind: Literal["function", "loop", "branch", "statement", "call"]
    file: str
    at: tuple[int, ...]  # Of two within the same block, the lesser runs first.
    is_users: bool


Position: TypeAlias = tuple[Block, ...]  # Each is inside the one before it.


def position_of(stack: RawStack) -> Position:
    """Return the position from the user's first frame on."""
    blocks = (block for code, offset in reversed(stack) for block in _blocks(code.co_filename, code, offset))
    return tuple(itertools.dropwhile(lambda block: not block.is_users, blocks))


def shared(one: Position, other: Position) -> int:
    """Return the number of blocks that both are inside."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def has_passed(here: Position, call: Position) -> bool:
    """Return whether the program can have made the call on its way here, in this turn of the loops around both."""
    depth = shared(here, call)
    if depth in (len(here), len(call)):
        return depth == len(call)
    own, other = here[depth], call[depth]
    if (own.kind == "call") != (other.kind == "call"):  # A statement's head runs ahead of its body.
        return other.kind == "call"
    return own.kind == "function" or (own.kind != "branch" and own.at > other.at)


@lru_cache(maxsize=4096)
def _blocks(path: str, code: CodeType, offset: int) -> Position:
    """Return one frame's blocks. The path is given because code objects from different files can be equal."""
    if is_own(path):
        return ()
    file, line, users = file_of(path), line_of(path, code, offset).line, is_users(path)
    blocks = [Block("function", file, (code.co_firstlineno,), users)]
    for outer, inner in itertools.pairwise(around := _around(file, line)):
        if isinstance(outer, ast.If):
            blocks.append(Block("branch", file, (outer.lineno, inner in outer.orelse), users))
        blocks.append(Block("loop" if isinstance(inner, _LOOPS) else "statement", file, (_span(inner)[0],), users))
    # An instruction's columns, which Python 3.10 lacks, stay the same when its function is rewritten.
    places = itertools.islice(getattr(code, "co_positions", tuple)(), max(offset, 0) // 2, None)
    _, last_line, _, last_column = next(places, (0, line, 0, offset))
    end = last_line or line, last_column or 0
    is_inlined = sys.version_info >= (3, 12) and users and len(around) > 1 and _is_in_comprehension(around[-1], end)
    if is_inlined or code.co_name in _COMPREHENSIONS:
        blocks.append(Block("loop", file, (line,), users))
    return (*blocks, Block("call", file, end, users))


def _is_in_comprehension(statement: ast.AST, end: tuple[int, int]) -> bool:
    found = (each for each in ast.walk(statement) if isinstance(each, ast.ListComp | ast.SetComp | ast.DictComp))
    return any((each.lineno, each.col_offset) < end < (each.end_lineno, each.end_col_offset) for each in found)


def _around(file: str, line: int) -> list[ast.AST]:
    """Return the function or the module that a line belongs to, and then each statement that it is inside."""
    tree = _tree(tuple(sources.lines_of(file)))
    found: list[ast.AST] = [tree] if tree else []
    while found and (inner := next((each for each in parts_of(found[-1]) if line in _span(each)), None)):
        found = [found[-1], inner] if isinstance(found[-1], _DEFINITIONS) else [*found, inner]
    return found


def calls_ahead(file: str, line: int) -> Iterator[str]:
    """Return the text of each thing that is called from this line on, within its loop or else its function."""
    around = _around(file, line)
    for scope in [each for each in around if isinstance(each, _LOOPS)][-1:] or around[:1]:
        yield from (
            ast.unparse(each.func) for each in ast.walk(scope) if type(each) is ast.Call and each.lineno >= line
        )


def _span(node: ast.AST) -> range:
    first, last = (node.pattern, node.body[-1]) if isinstance(node, ast.match_case) else (node, node)
    return range(vars(first)["lineno"], vars(last)["end_lineno"] + 1)


_tree = lru_cache(maxsize=16)(parse)
