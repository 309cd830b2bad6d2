"""A notebook's cells. The program never ends, so each cell begins afresh and may fail by itself."""

from collections.abc import Callable
from typing import Any

from ..agent import notebooks, stacks
from ..agent.session import Session


class CellWatcher:
    """Tells the session when a cell begins and fails. Outside IPython it does nothing."""

    def __init__(self, session: Session, on_error: Callable[[BaseException], None]) -> None:
        self._session, self._on_error = session, on_error
        self._handlers = {"pre_run_cell": self._cell_began, "post_run_cell": self._cell_ended}
        self._events = getattr(notebooks.shell(), "events", None)
        if self._events:
            stacks.forget_lines()
            for event, handler in self._handlers.items():
                self._events.register(event, handler)

    def stop(self) -> None:
        if events := self._events:
            self._events = None
            for event, handler in self._handlers.items():
                # IPython may be going through this very list, so it is replaced and not changed.
                events.callbacks[event] = [each for each in events.callbacks[event] if each != handler]

    def _cell_began(self, _: object) -> None:
        stacks.forget_lines()  # A cell that is run again keeps its path, and gets a new number.
        self._session.control.pauses.set_announced(False)  # What attaching printed is under another cell.
        self._session.faults.responder.cell_began()

    def _cell_ended(self, result: Any) -> None:
        if error := getattr(result, "error_in_exec", None):
            self._on_error(error)
