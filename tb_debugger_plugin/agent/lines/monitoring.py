"""Seeing lines from Python 3.12 on, through `sys.monitoring`, which other tools can use at the same time."""

import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

from .places import Files, Lines, OnStatement, file_of, starts_in

_FREE_IDS = (4, 3)  # The others are meant for pdb, coverage, profilers and optimizers.


class Monitor:
    """Has each line report itself once. Unless it matters, its event is then turned off, and it runs at full speed."""

    def __init__(self, on_statement: OnStatement) -> None:
        self._api: Any = vars(sys)["monitoring"]
        self._on_statement = on_statement
        self._tool: int | None = None
        self._wanted: tuple[Lines, frozenset[int], Files | None] = {}, frozenset(), None

    def watch(self, lines: Lines, frames: Sequence[FrameType], files: Files | None) -> None:
        """Report these statements, every statement of these frames, and all others of these files."""
        api, wanted = self._api, (lines, frozenset(id(frame.f_code) for frame in frames), files)
        if wanted == self._wanted:
            return
        self._wanted = wanted
        if not any(wanted):
            self.close()
            return
        if self._tool is None:
            self._tool = next(each for each in _FREE_IDS if api.get_tool(each) is None)
            api.use_tool_id(self._tool, "tb_debugger_plugin")
            api.register_callback(self._tool, api.events.LINE, self._line)
            api.register_callback(self._tool, api.events.PY_START, self._start)
            api.set_events(self._tool, api.events.LINE | api.events.PY_START)
        api.restart_events()

    def loading(self, code: CodeType) -> CodeType:
        return code

    def abandon(self) -> None:
        """Do nothing: a forked child has nothing to spare itself."""

    def close(self) -> None:
        if (tool := self._tool) is not None:
            self._api.set_events(tool, 0)
            self._api.free_tool_id(tool)
        self._tool, self._wanted = None, ({}, frozenset(), None)

    def _line(self, code: CodeType, number: int) -> object:
        if not self._matters(code):
            return self._api.DISABLE
        frame = sys._getframe(1)
        return self._report(frame, None if frame.f_lasti == _opening(code) else frame.f_lasti)

    def _start(self, code: CodeType, offset: int) -> object:
        return self._report(sys._getframe(1), _opening(code)) if self._matters(code) else self._api.DISABLE

    def _matters(self, code: CodeType) -> bool:
        return self._is_stepped(code) or file_of(code.co_filename) in self._wanted[0]

    def _is_stepped(self, code: CodeType) -> bool:
        _, codes, files = self._wanted
        return id(code) in codes or (files is not None and files(code.co_filename))

    def _report(self, frame: FrameType, offset: int | None) -> object:
        lines, code = self._wanted[0], frame.f_code
        line = None if offset is None else starts_in(code).get(offset)
        if line is None or not (self._is_stepped(code) or line in lines.get(file_of(code.co_filename), ())):
            return self._api.DISABLE
        self._on_statement(frame, line)
        return None


def _opening(code: CodeType) -> int | None:
    """Return the offset of a first statement that shares the function's own line, which Python 3.13 does not report."""
    first = next(iter(starts_in(code).items()), None)
    return first[0] if first and first[1] == code.co_firstlineno else None
