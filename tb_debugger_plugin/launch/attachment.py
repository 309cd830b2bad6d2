"""A session wired to the frameworks and, unless it only checks, to TensorBoard."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType

from msgspec import structs

from ..adapters.registry import Frameworks, value_of
from ..agent.error_boundary import Shield, warn
from ..agent.faults import report
from ..agent.faults.origins import Fault
from ..agent.session import Session
from ..agent.stacks import current_stack
from ..agent.uplink.connection import Target
from ..agent.uplink.conversation import Remote
from ..protocol import native as wire

_FIRST_TRY_SECONDS = 1


class Attachment:
    """There is one at most, `Attachment.current`."""

    current: "Attachment | None" = None
    is_launched = False  # By `tb-debugger`, which then decides how the program is attached.

    def __init__(self, guard: bool, on_fault: Callable[[Fault, int], None] | None = None) -> None:
        self.session = Session(guard, Shield(self.detach), on_fault, _tell_unheard)
        self.frameworks = Frameworks(self.session)
        self.remote: Remote | None = None
        self._exception = ""
        self._lock = threading.Lock()
        self._earlier_excepthook = sys.excepthook

    def connect(self, target: Target, wait: bool) -> None:
        """With `wait`, ConnectionError if TensorBoard is not there. Without, it is tried until it is."""
        remote = self.remote = Remote(self.session, lambda: [target], "native", wait)
        connection = remote.connection
        connection.start()
        connection.tried.wait(None if wait else _FIRST_TRY_SECONDS)
        refusal = f"TensorBoard at {target.address} refused this program: {connection.failure}"
        if not wait:
            if connection.was_refused:
                warn(refusal)
        elif connection.is_up:
            tab = remote.tab_url or f"the TensorBoard behind {target.address}"
            warn(f"attached; waiting at the first step for the Debugger tab at {tab}")
        else:
            self.detach()
            port = target.address.rpartition(":")[2]
            absent = (
                f"No debugger answers at {target.address}. Start one with:\n\n    tensorboard --debugger_port {port}\n"
            )
            raise ConnectionError(refusal if connection.was_refused else absent)

    def start(self) -> None:
        Attachment.current = self
        sys.excepthook = self._excepthook
        atexit.register(self.finish)
        self.frameworks.start()

    def _excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._exception = "".join(traceback.format_exception(kind, error, trace))
        self._earlier_excepthook(kind, error, trace)

    def finish(self, error: BaseException | None = None) -> None:
        """The program has ended, or has left the `with` block."""
        if isinstance(error, Exception):
            self._exception = "".join(traceback.format_exception(error))
        if self._exception and self.session.is_open and self.remote and self.remote.connection.is_up:
            with self.session.shield:
                self.session.send_last_values()
        self._close(wire.Goodbye("failed" if self._exception else "ended", self._exception))

    def detach(self) -> None:
        self._close(wire.Goodbye("detached", self.session.shield.error))

    def _close(self, goodbye: wire.Goodbye) -> None:
        with self._lock:
            if not self.session.is_open:
                return
            self._unhook()
        if self.remote:
            self.session.reporter.flush()
            self.remote.connection.close(goodbye)

    def _unhook(self) -> None:
        if Attachment.current is self:
            Attachment.current = None
        self.session.close()
        self.frameworks.stop()
        atexit.unregister(self.finish)
        if sys.excepthook == self._excepthook:
            sys.excepthook = self._earlier_excepthook

    def watch(self, name: str, tensor: object) -> None:
        session, frameworks = self.session, self.frameworks
        if any(adapter and adapter.watch(name, tensor) for adapter in (frameworks.torch, frameworks.tensorflow)):
            return
        session.before_watch(name)
        if not (session.is_listing or session.wants(name) or name not in session.reporter.catalog.tensors):
            return
        try:
            value = value_of(tensor)
        except ValueError as error:
            session.reporter.notice(f"watch {name}", f"tbdbg.watch({name!r}) was given something that is {error}")
            return
        session.reporter.declare(
            structs.replace(session.watch_info(name, current_stack), dtype=value.dtype, shape=value.shape)
        )
        session.tap(name, value)


def _tell_unheard(fault: Fault, step: int) -> None:
    warn(f"{report.as_text(fault, step)}\n  No TensorBoard is connected, so training goes on.")


def _leave_in_forked_child() -> None:
    """A data-loader worker has none of the parent's threads, and must not touch its connection or its locks."""
    if attachment := Attachment.current:
        attachment.session.reporter.abandon()
        attachment.remote = None
        attachment._unhook()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_forked_child)
