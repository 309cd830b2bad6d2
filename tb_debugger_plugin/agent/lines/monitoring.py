"""From Python 3.12 on, lines are seen through `sys.monitoring`, which other tools can use at the same time."""

import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

from .places import Lines, OnStatement, file_of, starts_in, statement_at

_FREE_IDS = (4, 3)  # The others are meant for pdb, coverage, profilers and optimizers.


class Monitor:
    """Each line reports itself once. Unless it matters, its event is then turned off, and it runs at full speed."""

    def __init__(self, on_statement: OnStatement) -> None:
        self._api: Any = vars(sys)["monitoring"]
        self._on_statement = on_statement
        self._tool: int | None = None
        self._wanted: tuple[Lines, frozenset[int], bool] = {}, frozenset(), False

    def watch(self, lines: Lines, frames: Sequence[FrameType], everywhere: bool) -> None:
        """Reports these statements, every statement of these frames, and with `everywhere` all others."""
        api, wanted = self._api, (lines, frozenset(id(frame.f_code) for frame in frames), everywhere)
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
            api.set_events(self._tool, api.events.LINE)
        api.restart_events()

    def loading(self, code: CodeType) -> CodeType:
        return code

    def abandon(self) -> None:
        """A forked child has nothing to spare itself."""

    def close(self) -> None:
        if (tool := self._tool) is not None:
            self._api.set_events(tool, 0)
            self._api.register_callback(tool, self._api.events.LINE, None)
            self._api.free_tool_id(tool)
        self._tool, self._wanted = None, ({}, frozenset(), False)

    def _line(self, code: CodeType, number: int) -> object:
        lines, codes, everywhere = self._wanted
        marked = lines.get(file_of(code.co_filename), ())
        is_followed = everywhere or id(code) in codes
        if not (is_followed or (marked and any(each in marked for each in starts_in(code).values()))):
            return self._api.DISABLE
        line = statement_at(frame := sys._getframe(1))
        if line is None or not (is_followed or line in marked):
            return self._api.DISABLE
        self._on_statement(frame, line)
        return None
