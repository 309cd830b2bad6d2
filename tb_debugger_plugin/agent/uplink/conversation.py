"""A session's side of the conversation with TensorBoard."""

import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ...protocol import native as wire
from ...schema.control import Orders, Plan
from ..error_boundary import warn
from ..session import Session
from .connection import Connection, Target


class Remote:
    def __init__(
        self,
        session: Session,
        find_targets: Callable[[], list[Target]],
        client: Literal["native", "beholder"],
        wait: bool,
    ) -> None:
        self.tab_url = ""
        self.connection = session.reporter.connection = Connection(find_targets, self)
        self._session, self._client, self._wait = session, client, wait
        self._identity = uuid.uuid4().hex
        self._leaves_guard_on = session.guard
        self._reported_step: int | None = None
        self._warned = False

    def greeting(self) -> wire.Hello:
        name = Path(sys.argv[0]).name if sys.argv and sys.argv[0] not in ("", "-c") else "python"
        return wire.Hello(self._identity, name, self._client, self._wait, self._session.guard)

    def progress(self) -> wire.Progress | None:
        step = self._session.step
        if step == self._reported_step or not self.connection.is_up:
            return None
        self._reported_step = step
        return wire.Progress(step)

    def received(self, message: wire.ToProgram) -> None:
        session = self._session
        if isinstance(message, wire.Welcome):
            self.tab_url, self._wait, self._reported_step = message.url, False, None
            session.reporter.send_again()
        if isinstance(message, wire.Welcome | wire.NewOrders | wire.Resume) and session.is_open:
            session.obey(message.orders)
        session.gate.deliver(message)

    def lost(self, reason: str) -> None:
        session = self._session
        if not session.is_open:
            return
        session.obey(Orders(Plan("continue"), guard=session.guard and self._leaves_guard_on))
        if not self._warned and self._client == "native":
            self._warned = True
            warn(f"lost TensorBoard ({reason}); training goes on, and reconnects if it comes back.")
        session.gate.deliver(None)
