"""Running code, related to the statements of its source file."""

import ast
import dis
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FrameType
from typing import TypeAlias

from ...schema.statements import Statements, statements_in
from .. import sources

Lines: TypeAlias = Mapping[str, frozenset[int]]  # By file, these are the first lines of statements.
Files: TypeAlias = Callable[[str], bool]  # It is true of their paths.
OnStatement: TypeAlias = Callable[[FrameType, int], None]

# The compiler makes these functions out of a part of a statement.
_PARTS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>", "<generic parameters of ", "__annotate__")
_MOST_CODES = 4096
_STARTS: dict[int, tuple[CodeType, dict[int, int]]] = {}  # It goes by identity, since hashing code is slow.

file_of = lru_cache(maxsize=8192)(sources.name_of)


def statements_of(file: str) -> Statements:
    return _statements(tuple(sources.lines_of(file)))


_statements = lru_cache(maxsize=64)(statements_in)


def statement_at(frame: FrameType) -> int | None:
    """Return the statement that the frame begins. Python reports a line also when a long statement returns to it."""
    return starts_in(frame.f_code).get(frame.f_lasti)


def starts_in(code: CodeType) -> dict[int, int]:
    """Return the statements of the code itself, by the offset of each instruction at which one begins."""
    if (known := _STARTS.get(id(code))) is None:
        if len(_STARTS) >= _MOST_CODES:
            _STARTS.clear()
        known = _STARTS[id(code)] = code, _starts(code)
    return known[1]


def _starts(code: CodeType) -> dict[int, int]:
    """Find where statements begin. The compiler repeats some, as in a `finally`, with the same first instruction."""
    if code.co_name.startswith(_PARTS):
        return {}
    statements, placed = statements_of(file_of(code.co_filename)), list(_instructions(code))
    if code.co_name == "<lambda>":
        own = statements.lambdas.intersection(line for _, line, _ in placed)
        return {offset: line if line in own else max(own) for offset, line, _ in placed[:1] if own}
    firsts: dict[int, object] = {}
    starts = {}
    for offset, number, instruction in placed:
        if line := statements.first_line.get(number):
            is_jump = instruction.opname.startswith("JUMP")
            identity = number, instruction.opname.split("_")[:2], None if is_jump else instruction.argrepr
            goes_back = instruction.opname == "FOR_ITER" or (is_jump and instruction.argval < offset)
            if firsts.setdefault(line, identity) == identity or (goes_back and statements.kinds.get(line) is ast.For):
                starts[offset] = line
    return starts


def _instructions(code: CodeType) -> Iterator[tuple[int, int, dis.Instruction]]:
    """Return each instruction after the function's prologue, with the offset where its prefix begins and its line."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    instructions, start = list(dis.get_instructions(code)), None
    prologue = next((place + 1 for place, each in enumerate(instructions) if each.opname == "RESUME"), 0)
    for each in instructions[prologue:]:
        start = each.offset if start is None else start
        if each.opname != "EXTENDED_ARG":
            if line := lines.get(each.offset):
                yield start, line, each
            start = None


def nested_in(code: CodeType) -> Iterator[CodeType]:
    """Return the code, and that of every function and class that it defines."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested_in(each)


def still_ahead(frame: FrameType) -> list[dis.Instruction]:
    """Return the instructions that the frame can still come to, by going on or by jumping back."""
    instructions, earliest = list(dis.get_instructions(frame.f_code)), frame.f_lasti
    for each in reversed(instructions):
        if each.offset >= earliest and each.opcode in (*dis.hasjrel, *dis.hasjabs):
            earliest = min(earliest, each.argval)
    return [each for each in instructions if each.offset >= earliest]
