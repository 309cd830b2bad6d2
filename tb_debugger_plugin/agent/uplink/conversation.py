"""A session's side of the conversation with TensorBoard."""

import itertools
import time
import uuid
from collections.abc import Callable
from typing import Literal

from msgspec import structs

from ...schema import messages
from ...schema.control import Orders, Plan
from .. import sources
from ..console import warn
from ..session import Session
from ..stacks import is_own, was_in_a_stack
from ..stops.examining import ExaminePlan
from .connection import Connection, Target

_MOST_FILES = 50
_CHART_SECONDS = 1


class Conversation:
    """Turns the server's messages into the session's orders. Its methods run on the connection's threads."""

    def __init__(
        self,
        session: Session,
        find_targets: Callable[[], list[Target]],
        client: Literal["native", "beholder"],
        wait: bool,
    ) -> None:
        self.tab_url = ""
        self.refusal = ""  # This says why the address will not do, if something answered there.
        self.connection = Connection(find_targets, self)
        self._program, self._publisher = session.program, session.program.publisher
        self._publisher.connect(self.connection)
        self._session, self._client, self._wait = session, client, wait
        self._examining = ExaminePlan(session.program, session.demands, session.control, session.faults)
        self._identity = uuid.uuid4().hex
        self._last_orders = Orders(Plan("continue"))  # A restarted TensorBoard takes its breakpoints from these.
        self._reported: messages.Progress | None = None
        self._charted, self._chart_due = 0, 0.0
        self._warned = self._was_welcomed = False
        session.control.pauses.set_announced(wait)

    def greeting(self) -> messages.Hello:
        last, own = self._last_orders, self._session.demands.orders
        facts = own.until_nan, last.breakpoints, last.watches, own.on_exception, own.until_spike
        sensitivities = last.spike_sensitivity, self._session.faults.spikes.sensitivity
        return messages.Hello(self._identity, self._program.launch, self._client, self._wait, *facts, *sensitivities)

    def progress(self) -> messages.Progress | None:
        if not self.connection.is_up:
            return None
        if time.monotonic() >= self._chart_due:
            self.send_timeline()
        moment, hits = self._session.moment, self._publisher.take_passed_hits()
        progress = messages.Progress(moment, self._program.program_step.at(moment.step), hits)
        is_news, self._reported = progress != self._reported or bool(progress.passed_hits), progress
        return progress if is_news else None

    def send_timeline(self) -> None:
        timeline, self._chart_due = self._program.timeline, time.monotonic() + _CHART_SECONDS
        if timeline.version != self._charted:
            self._charted = timeline.version
            self.connection.send(messages.Charted(timeline.timeline()))

    def received(self, message: messages.ToProgram) -> None:
        session = self._session
        if isinstance(message, messages.SendSource):
            # No other file of this machine is TensorBoard's to read.
            if was_in_a_stack(message.path) or message.path in sources.loaded_files():
                self._publisher.send_source(message.path)
            return
        if isinstance(message, messages.FindFiles):
            words = message.text.lower().split()
            paths = itertools.filterfalse(is_own, sources.loaded_files())
            found = (path for path in paths if all(word in path.lower() for word in words))
            self._publisher.send(messages.Reply(message.id, list(itertools.islice(found, _MOST_FILES))))
            return
        if isinstance(message, messages.Welcome):
            self.tab_url, self._wait, self._reported, self._charted = message.url, False, None, 0
            self._was_welcomed = True
            session.program.steps.show()
            session.control.history.forget()
            self._publisher.send_again()
            session.control.show_unseen()
        if isinstance(message, messages.Welcome | messages.NewOrders | messages.Resume) and session.is_open:
            if message.orders.plan.mode == "pause" and self._last_orders.plan.mode != "pause":
                session.control.pauses.allow_again()
            self._last_orders = message.orders
            self._examining.follow(message.orders.plan)
            session.demands.obey(message.orders)
        if isinstance(message, messages.Resume | messages.Request):
            session.control.pauses.deliver(message)
        elif message.orders.plan.mode == "detach":  # It crossed a stop on its way.
            session.control.pauses.release()

    def failed(self, target: Target, refusal: str | None) -> None:
        """Note why an attempt failed. A program that waits raises that, and one that runs on prints it once."""
        if self.refusal or self._client != "native":
            return
        if refusal:
            self.refusal = refusal
        elif not self._was_welcomed:
            from . import web_port  # Its HTTP client is slow to import, and a program that connects never needs it.

            self.refusal = web_port.explain(target.address) or ""
        if self.refusal and not self._wait:
            warn(self.refusal)

    def lost(self, reason: str) -> None:
        """Run on without orders. Run until NaN stays armed, or the next bad update would be applied unseen."""
        session = self._session
        if not session.is_open:
            return
        if self._last_orders.plan.mode != "detach":
            own = session.demands.orders
            session.demands.obey(
                structs.replace(own, plan=Plan("continue"), breakpoints=(), live=None, health=False, watches=())
            )
        if not self._warned and self._client == "native":
            self._warned = True
            warn(f"lost TensorBoard ({reason}); training goes on, and reconnects if it comes back.")
        session.control.pauses.release()
