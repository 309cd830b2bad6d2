"""This relates running code to the statements of its source file."""

import ast
import dis
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FrameType
from typing import TypeAlias

from ...schema.statements import Statements, statements_in
from .. import sources

Lines: TypeAlias = Mapping[str, frozenset[int]]  # By file, these are the first lines of statements.
OnStatement: TypeAlias = Callable[[FrameType, int], None]

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_MOST_CODES = 4096
_STARTS: dict[int, tuple[CodeType, dict[int, int]]] = {}  # It goes by identity, since hashing code is slow.

file_of = lru_cache(maxsize=8192)(sources.name_of)


def statements_of(file: str) -> Statements:
    return _statements(tuple(sources.lines_of(file)))


_statements = lru_cache(maxsize=64)(statements_in)


def statement_at(frame: FrameType) -> int | None:
    """Python reports a line each time that a long statement returns to it. This gives a statement only as it begins."""
    return starts_in(frame.f_code).get(frame.f_lasti)


def starts_in(code: CodeType) -> dict[int, int]:
    """Gives the statements of the code itself, by the offset of each instruction at which one begins."""
    if (known := _STARTS.get(id(code))) is None:
        if len(_STARTS) >= _MOST_CODES:
            _STARTS.clear()
        known = _STARTS[id(code)] = code, _starts(code)
    return known[1]


def _starts(code: CodeType) -> dict[int, int]:
    if code.co_name in _COMPREHENSIONS:
        return {}
    statements, instructions = statements_of(file_of(code.co_filename)), list(dis.get_instructions(code))
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2) if line}
    prologue = next((place + 1 for place, each in enumerate(instructions) if each.opname == "RESUME"), 0)
    placed = [each for each in instructions[prologue:] if each.offset in lines]
    if code.co_name == "<lambda>":
        first = next((each.offset for each in placed), 0)
        own = statements.lambdas.intersection(lines[each.offset] for each in placed)
        return {first: lines[first] if lines[first] in own else max(own)} if own else {}
    starts: dict[int, int] = {}
    previous = None
    for each in placed:
        line = statements.first_line.get(lines[each.offset])
        kind = statements.kinds.get(line or 0)
        is_exit = kind in (ast.With, ast.AsyncWith) and line != previous and line in starts.values()
        if line and not is_exit and (line != previous or (kind is ast.For and each.opname == "FOR_ITER")):
            starts[each.offset] = line
        previous = line
    return starts


def nested_in(code: CodeType) -> Iterator[CodeType]:
    """Gives the code, and that of every function and class that it defines."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested_in(each)


def still_ahead(frame: FrameType) -> list[dis.Instruction]:
    """Gives the instructions that the frame can still come to, by going on or by jumping back."""
    instructions, earliest = list(dis.get_instructions(frame.f_code)), frame.f_lasti
    for each in reversed(instructions):
        if each.offset >= earliest and each.opcode in (*dis.hasjrel, *dis.hasjabs):
            earliest = min(earliest, each.argval)
    return [each for each in instructions if each.offset >= earliest]
