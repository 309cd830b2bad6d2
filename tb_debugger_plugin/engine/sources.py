"""The source files that a program sent, indexed by op and by line. Nothing is read from disk."""

import difflib
from collections.abc import Sequence

from ..schema.catalog import Line
from ..schema.statements import statements_in
from ..tensors import limits


class SourceManager:
    """One program's files and its ops' stacks."""

    def __init__(self) -> None:
        self.files: dict[str, Sequence[str]] = {}
        self.stacks: dict[str, tuple[Line, ...]] = {}
        self.version = 0
        self._ops_by_line: dict[str, dict[int, dict[str, int]]] = {}
        self._sizes: dict[str, int] = {}
        self._executable: dict[str, frozenset[int]] = {}

    def add_file(self, path: str, lines: Sequence[str]) -> None:
        size = sum(map(len, lines))
        others = sum(self._sizes.values()) - self._sizes.get(path, 0)
        if size > limits.SOURCE_FILE_BYTES or others + size > limits.SOURCE_BYTES:
            lines, size = ["# This file is not shown: it is over the debugger's limit for source text."], 100
        self.files[path], self._sizes[path] = lines, size
        self._executable.pop(path, None)
        self.version += 1

    def executable_lines(self, path: str) -> frozenset[int]:
        if path not in self._executable:
            self._executable[path] = frozenset(statements_in(self.files[path]).first_line)
        return self._executable[path]

    def set_stack(self, op: str, stack: tuple[Line, ...]) -> None:
        old = self.stacks.get(op)
        if old == stack:
            return
        for frame in old or ():
            self._ops_by_line[frame.file][frame.line].pop(op, None)
        self.stacks[op] = stack
        for position, frame in enumerate(stack):
            self._ops_by_line.setdefault(frame.file, {}).setdefault(frame.line, {})[op] = position
        self.version += 1

    def ops_by_line(self, path: str) -> dict[int, list[tuple[str, int]]]:
        """Return, for each line, the ops whose stack passes through it, and at which position."""
        return {line: list(ops.items()) for line, ops in self._ops_by_line.get(path, {}).items() if ops}


def moved_lines(earlier: Sequence[str], now: Sequence[str]) -> dict[int, int]:
    """Return each earlier line's present number. One that was edited keeps its place, and a deleted one has none."""
    matcher = difflib.SequenceMatcher(None, [line.strip() for line in earlier], [line.strip() for line in now])
    return {
        old + 1: min(new_start + old - start, new_end - 1) + 1
        for _, start, end, new_start, new_end in matcher.get_opcodes()
        if new_start < new_end
        for old in range(start, end)
    }
