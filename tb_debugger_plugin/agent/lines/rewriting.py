"""Seeing lines before Python 3.12, where tracing is slow: a function with a breakpoint gets code that calls us.

The file is compiled twice, as it is and with the calls. Code is replaced only if it equals the first result, which
shows that the source is the one that it came from.
"""

import ast
import gc
import sys
import warnings
import weakref
from functools import lru_cache
from types import CodeType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from ...schema.statements import head_of, parse
from .. import sources
from .places import Lines, OnStatement, file_of, nested_in, starts_in

_HOOK = "tb_debugger_line"
# It needs no name in the program, and does nothing in a process that has no debugger, where pickling may take it.
_CALL = f"__import__('sys').__dict__.get({_HOOK!r}, ().__class__)()"


class _Rewritten(NamedTuple):
    original: CodeType
    lines: frozenset[int]


# This has each code object that calls the hook, for as long as that lives. A frame may go on running one for long.
_REWRITTEN: "weakref.WeakKeyDictionary[CodeType, _Rewritten]" = weakref.WeakKeyDictionary()


def hooked_lines(code: CodeType) -> frozenset[int]:
    known = _REWRITTEN.get(code) if _HOOK in code.co_consts else None
    return known.lines if known else frozenset()


def unhooked_in(code: CodeType, lines: Lines) -> bool:
    """Return whether the code itself has one of the statements, and does not call the hook there."""
    marked = lines.get(file_of(code.co_filename))
    return marked is not None and not (marked - hooked_lines(code)).isdisjoint(starts_in(code).values())


class Rewriter:
    """Keeps the program's functions in step with the breakpoints."""

    def __init__(self, on_statement: OnStatement) -> None:
        self.is_complete = True  # No function or generator has a breakpoint that only tracing can see.
        self._on_statement = on_statement
        self._lines: Lines = {}

    def rewrite(self, lines: Lines) -> None:
        files, self._lines, self.is_complete = {*lines, *self._lines}, lines, True
        unmet = {(file, line) for file in lines for line in lines[file]}
        if lines:  # It stays until `close`, since a running frame goes on calling it.
            vars(sys)[_HOOK] = self._hook
        for item in gc.get_objects() if files else ():
            kind = type(item)
            code = item.__code__ if kind is FunctionType else item.gi_code if kind is GeneratorType else None
            if code is None or file_of(code.co_filename) not in files:
                continue
            if kind is FunctionType and (new := self.loading(code)) is not code:
                code = item.__code__ = new
            if kind is FunctionType or item.gi_frame:
                self.is_complete &= not any(unhooked_in(each, lines) for each in nested_in(code))
                unmet -= {(file_of(code.co_filename), line) for line in starts_in(code).values()}
        self.is_complete &= not (unmet and gc.get_freeze_count())  # The collector does not list what it has frozen.

    def loading(self, code: CodeType) -> CodeType:
        """Return the code to run in this one's place."""
        known = _REWRITTEN.get(code)
        original, file = known.original if known else code, file_of(code.co_filename)
        if not (lines := self._lines.get(file)):
            return original
        new = _compiled(code.co_filename, tuple(sources.lines_of(file)), lines).get(original)
        if new is None:
            return original
        _REWRITTEN[new] = _Rewritten(original, lines)
        return new

    def close(self) -> None:
        vars(sys).pop(_HOOK, None)

    def _hook(self) -> None:
        frame = sys._getframe(1)
        self._on_statement(frame, frame.f_lineno)


@lru_cache(maxsize=64)
def _compiled(path: str, text: tuple[str, ...], lines: frozenset[int]) -> dict[CodeType, CodeType]:
    """Map each code object of the file that has one of the lines, or defines one that has, to its replacement."""
    if (tree := parse(text)) is None:
        return {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            plain = list(nested_in(compile(tree, path, "exec", dont_inherit=True)))
            _Inserter(lines).visit(tree)
            hooked = list(nested_in(compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)))
    except (SyntaxError, RecursionError):  # A notebook's cell may await outside a function.
        return {}
    if [(each.co_name, each.co_freevars) for each in plain] != [(each.co_name, each.co_freevars) for each in hooked]:
        return {}
    pairs = {old: new for old, new in zip(plain, hooked, strict=True) if old != new}
    _REWRITTEN.update({new: _Rewritten(old, lines) for old, new in pairs.items()})
    return pairs


class _Inserter(ast.NodeTransformer):
    """Inserts a call of the hook wherever tracing would report one of the statements, as at each turn of a loop."""

    def __init__(self, lines: frozenset[int]) -> None:
        self._lines = lines
        self._taken = 0  # This line has had its statement, so another that shares it gets no call.
        self._loop = 0  # The line of the innermost loop, if that is a `for` with a breakpoint.

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Lambda) and node.body.lineno in self._lines:
            node.body = _after_call(self.visit(node.body), node.body.lineno)
            return node
        if not isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
            return self.generic_visit(node)
        first = next(iter(head_of(node)), 0)
        line = first if first in self._lines and first != self._taken else 0
        self._taken = 0 if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else first
        if isinstance(node, ast.For | ast.AsyncFor | ast.While):
            return self._visit_loop(node, line)
        self.generic_visit(node)
        if isinstance(node, ast.ExceptHandler | ast.match_case):
            node.body[:0] = _calls(line)
            return node
        return [*_calls(line), *_calls(self._loop if isinstance(node, ast.Continue) else 0), node]

    def _visit_loop(self, node: ast.For | ast.AsyncFor | ast.While, line: int) -> list[ast.stmt]:
        outer, otherwise = self._loop, ast.Module(node.orelse, [])
        self._loop, node.orelse = 0 if isinstance(node, ast.While) else line, []
        self.generic_visit(node)
        node.body += _calls(self._loop)
        self._loop = outer
        self.generic_visit(otherwise)
        node.orelse = otherwise.body
        if isinstance(node, ast.While):
            node.test = _after_call(node.test, line) if line else node.test
            return [node]
        return [*_calls(line), node]


def _calls(line: int) -> list[Any]:
    """Return the statement that calls the hook on this line. For line 0 there is none."""
    return ast.increment_lineno(ast.parse(_CALL), line - 1).body if line else []


def _after_call(value: ast.expr, line: int) -> ast.expr:
    """Put the hook's call ahead of an expression. The hook gives nothing true, so the value stays the same."""
    return ast.copy_location(ast.BoolOp(ast.Or(), [_calls(line)[0].value, value]), value)
