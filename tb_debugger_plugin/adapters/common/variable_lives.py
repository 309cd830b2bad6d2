"""Following a framework's variables from their making to their end, for the audit."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...agent.contract import Agent
from ...agent.stacks import user_stack
from ...agent.values import State, Value
from ...schema.catalog import Kind
from .identity import NameMap, Reference, free_name
from .patches import Patches

_UNNAMED = re.compile(r"variable(_\d+)?", re.IGNORECASE)


@dataclass
class _Life:
    variable: Reference
    name: str
    kind: Kind
    began_finite: bool
    listed: tuple[str, Kind, bool] | None = None  # Its name and kind in the tab, and whether it is trained.


class VariableLives:
    """The live variables of some classes. One that is not finite as it is freed waits for the next audit."""

    def __init__(self, agent: Agent, patches: Patches, read: Callable[[Any], Value | None], *classes: type) -> None:
        """`read` gives None for a variable that has no value now."""
        self._agent, self._read = agent, read
        self._lives: dict[int, _Life] = {}  # Unlike a weak map, this still has a variable in its `__del__`.
        self._names = NameMap()
        self._freed: list[State] = []
        self._process = os.getpid()
        for each in classes:
            patches.set(each, "__del__", lambda variable: self._release(variable))

    def add(self, variable: Any, name: str, is_trainable: bool, may_be_blank: bool) -> str:
        """Return its name for the audit. The line that made it tells it from its namesakes, such as a clone's.

        One that `may_be_blank` is read, since a NaN that it is made with is a placeholder.
        """
        if self._names.is_taken(name) or _UNNAMED.fullmatch(name):
            name += "".join(f"[{os.path.basename(line.file)}:{line.line}]" for line in user_stack())
        name = self._names[variable] = free_name(name, self._names.is_taken)
        value = self._read(variable) if may_be_blank else None
        is_blank = value is not None and value.flaws().nan
        kind: Kind = "weight" if is_trainable and not is_blank else "buffer"
        self._lives[id(variable)] = _Life(Reference(variable), name, kind, value is not None and not is_blank)
        return name

    def discard(self, variable: Any) -> None:
        self._lives.pop(id(variable), None)

    def listed(self, variable: Any, state: State) -> State:
        """Note how the adapter's `state` lists a variable, and return that with what is known of its beginning."""
        if life := self._lives.get(id(variable)):
            life.listed, state.began_finite = (state.name, state.kind, state.trained), life.began_finite
        return state

    def unlisted(self, is_listed: Callable[[Any], object]) -> Iterator[State]:
        freed, self._freed = self._freed, []
        if freed:
            self._agent.faults.model_released(freed)
        for life in list(self._lives.values()):
            if (variable := life.variable()) is not None and not is_listed(variable):
                life.listed = None
                if (value := self._read(variable)) is not None:
                    yield _state_of(life, value)

    def _release(self, variable: Any) -> None:
        """Read it, and no more: the collector may be running on any thread, in the middle of anything."""
        life = self._lives.pop(id(variable), None)
        if life and self._agent.demand.until_nan and os.getpid() == self._process and not sys.is_finalizing():
            with suppress(Exception):
                if (value := self._read(variable)) is not None and value.flaws():
                    self._freed.append(_state_of(life, value))


def _state_of(life: _Life, value: Value) -> State:
    name, kind, trained = life.listed or (life.name, life.kind, False)
    return State(name, kind, lambda: value, trained=trained, began_finite=life.began_finite)


def audit_saves(agent: Agent, patches: Patches, is_real: Callable[[], bool], *functions: tuple[Any, str]) -> None:
    """Have the state audited after each of these ways to save it."""

    def save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with agent.error_boundary:
            if is_real():
                agent.faults.checkpoint_saved()
        return result

    for owner, name in functions:
        patches.wrap(owner, name, save)
