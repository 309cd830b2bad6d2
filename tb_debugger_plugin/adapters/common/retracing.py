"""Noticing a function that is traced anew at every step, in any framework that traces."""

from dataclasses import dataclass
from weakref import ref

from ...agent.contract import Agent
from ...agent.stacks import user_stack
from ...schema.catalog import user_line

_RETRACES = 5
_MOST_IN_TURN = 32


@dataclass
class _Streak:
    """Steps in a row, each of which has called a trace that had not run before."""

    first: ref[object]
    steps: int = 0
    latest: int = -1


class Retracing:
    """The `retracing` rule. It knows functions by name, since one made in the loop is another object each time."""

    def __init__(self, agent: Agent, text: str) -> None:
        """`text` is the finding's, with a place for the function's name."""
        self._agent, self._text = agent, text
        self._streaks: dict[str, _Streak] = {}
        self._reported: _Streak | None = None

    def new_trace_called(self, name: str, trace: object) -> None:
        streak, step = self._streaks.setdefault(name, _Streak(ref(trace))), self._agent.moment.step
        self._agent.health.looked("retracing")
        streak.steps, streak.latest = streak.steps + (streak.latest != step), step
        if streak.steps >= _RETRACES and self._reported is None:
            self._reported = streak
            self._agent.health.find("retracing", step, self._text.format(name), user_line(user_stack()))

    def old_trace_called(self, name: str, trace: object) -> None:
        """End a streak. An ensemble's steps, or a few fixed shapes, look like retracing until the first comes again."""
        streak = self._streaks.pop(name, None)
        if streak and streak is self._reported and streak.first() is trace and streak.steps <= _MOST_IN_TURN:
            self._reported = None
            self._agent.health.withdraw("retracing")
