"""The statements of a source file. A breakpoint on any line of a statement stops ahead of all of it."""

import ast
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


@dataclass
class Statements:
    """A file's statements, each by its first line. Of a compound one, such as a loop, only the head counts."""

    first_line: dict[int, int] = field(default_factory=dict)  # For each line that can take a breakpoint.
    kinds: dict[int, type[ast.AST]] = field(default_factory=dict)
    lambdas: set[int] = field(default_factory=set)  # The body of a lambda begins on each of these lines.

    def stopping_line(self, line: int) -> int | None:
        return line if line in self.lambdas else self.first_line.get(line)


def parse(lines: Iterable[str]) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The program has had those when it loaded the file.
            return ast.parse("\n".join(lines))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def statements_in(lines: Iterable[str]) -> Statements:
    """Return a file's statements. If it cannot be parsed, as one for a newer Python, each line with code is one."""
    lines, found = list(lines), Statements()
    has_code = {number for number, text in enumerate(lines, 1) if text.strip()[:1] not in ("", "#")}
    if (tree := parse(lines)) is None:
        return Statements({number: number for number in has_code})
    for node in ast.walk(tree):  # An outer statement comes first, and so keeps a line that it shares.
        if isinstance(node, ast.Lambda):
            found.lambdas.add(node.body.lineno)
        for part in parts_of(node):
            if head := head_of(part):
                found.kinds.setdefault(head[0], type(part))
                for number in has_code.intersection(head):
                    found.first_line.setdefault(number, found.first_line.get(head[0], head[0]))
    return found


def parts_of(node: ast.AST) -> Iterator[ast.AST]:
    """Return the statements and clauses directly inside a statement."""
    for name in _BLOCKS:
        if isinstance(block := getattr(node, name, None), list):
            yield from block


def head_of(node: ast.AST) -> range:
    """Return the lines of a statement without its blocks. One that runs no code has none."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
            return range(0)
        case ast.ImportFrom("__future__"):
            return range(0)
    inner = list(parts_of(node))
    own = [node] if not inner else [each for each in ast.iter_child_nodes(node) if each not in inner]
    placed = [each for part in own for each in ([part] if hasattr(part, "lineno") else ast.walk(part))]
    starts = [number for each in (node, *placed) if (number := getattr(each, "lineno", 0))]
    return range(min(starts), max(*starts, *(getattr(each, "end_lineno", 0) for each in placed), 0) + 1)
