"""The attachment: a session joined to the frameworks and, unless it only checks, to TensorBoard."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec import structs

from ..adapters.common.layers import watch_info
from ..adapters.common.patches import Patches
from ..adapters.common.recursion import leave_headroom
from ..adapters.registry import Registry, value_of
from ..agent.console import for_terminal, warn
from ..agent.contract import FrameworkAdapter
from ..agent.faults.diagnosis import Fault
from ..agent.faults.exceptions import tracebacks
from ..agent.faults.exceptions.diagnosis import fault_of
from ..agent.faults.options import FaultOptions
from ..agent.faults.response import FaultExit
from ..agent.observer import Observer
from ..agent.program import Program
from ..agent.session import Session
from ..agent.stacks import current_stack, is_users
from ..agent.uplink.connection import Target
from ..agent.uplink.conversation import Conversation
from ..saved.redaction import redactor
from ..schema.health import Finding
from ..schema.messages import Goodbye
from .cells import CellWatcher
from .children import Children
from .ending import EndingWatcher
from .exception_inputs import inputs_of
from .source_loading import keep_sources

_FIRST_TRY_SECONDS = 1
_LEFT_ALONE = "A framework was left alone, for the reason given above."


class Attachment:
    """Starts and ends the debugger in a process. There is one at most, which is `Attachment.current`."""

    current: "Attachment | None" = None
    is_launched = False  # `tb-debugger` has started the program, and decides how it is attached.

    def __init__(
        self, options: FaultOptions, has_server: bool = True, observe: Callable[[Program], Observer] | None = None
    ) -> None:
        self.session = Session(options, self.detach, has_server, observe)
        redactor()  # The program may take a secret out of its environment once it has read it.
        self._patches = Patches()
        self.children = Children(self.session.report_gap, is_users)
        self.registry = Registry(self.session, self.session.program.set_adapters)
        self.conversation: Conversation | None = None
        self.ending: Goodbye | None = None  # The launcher sets this, since it sees how the script ends.
        self._watcher: EndingWatcher | None = None
        self._cells: CellWatcher | None = None
        self._lock = threading.Lock()

    def connect(self, target: Target, wait: bool) -> None:
        """Connect. With `wait`, raise ConnectionError if TensorBoard is not there. Without, try until it is."""
        conversation = self.conversation = Conversation(self.session, lambda: [target], "native", wait)
        connection = conversation.connection
        connection.start()
        connection.tried.wait(None if wait else _FIRST_TRY_SECONDS)
        if not wait:
            return
        if not connection.is_up:
            self.detach()
            absent = f"No debugger answers at {target.address}. Start one with:"
            raise ConnectionError(
                for_terminal(conversation.refusal) or f"{absent}\n\n    tensorboard --debugger_port {target.port}\n"
            )
        tab = conversation.tab_url or f"the TensorBoard behind {target.address}"
        warn(f"attached; waiting at the first step for the Debugger tab at {tab}")

    def start(self, watches_ending: bool = True) -> None:
        Attachment.current = self
        self._watcher = EndingWatcher(self.program_ended) if watches_ending else None
        self._cells = CellWatcher(self.session, partial(self.program_ended, is_final=False))
        keep_sources(self._patches, self.session.lines.loading)
        leave_headroom(self._patches)
        self.children.install(self._patches)
        atexit.register(self.finish)
        self.registry.start()
        with self.session.error_boundary:
            self.session.lines.follow()

    def program_ended(self, error: BaseException | None, is_final: bool = True) -> None:
        """Judge how the program or its cell ended. A fault that is found now has nothing left to stop."""
        self.children.look()
        with suppress(FaultExit):
            self.session.program_ended(error, self._fault_of, is_final)

    def _fault_of(self, error: Exception) -> Fault:
        raised = tracebacks.read(error)
        return fault_of(error, raised, inputs_of(raised, self.session.program.adapters), self.session.program)

    def finish(self, ending: Goodbye | None = None) -> None:
        """Say goodbye and detach, since the program has ended or an exception has left the `with` block."""
        session = self.session
        ending = ending or self.ending or (self._watcher.goodbye() if self._watcher else Goodbye("ended"))
        if self._watcher:
            self.program_ended(self._watcher.final_exit())
        if session.is_open and session.setup.can_pause:
            with session.error_boundary:
                if ending.status == "failed":
                    session.control.send_last_values()
                session.settle()
        self._close(ending)

    def sum_up(self, has_fault: bool) -> tuple[list[Finding], list[str]]:
        """Print what a check has to say short of a fault, and return that: its findings, and the gaps."""
        findings, gaps = self.session.program.findings, self.gaps(has_fault)
        findings.sum_up()
        if gaps:
            told = self.registry.refusals.values()  # They were printed as soon as they were known.
            reasons = dict.fromkeys(_LEFT_ALONE if gap in told else gap for gap in gaps)
            warn(" ".join(["this run was not checked in full.", *reasons]))
        return list(findings.standing.values()), gaps

    def gaps(self, has_fault: bool) -> list[str]:
        session, faults = self.session, self.session.faults
        gaps = list(session.program.findings.gaps.values())
        if session.error_boundary.error:
            gaps.append(session.error_boundary.summary)
        elif has_fault or not session.setup.options.checks_updates:
            return gaps
        elif not (faults.checks or faults.outputs.checked or self.registry.refusals):
            gaps.append("It saw no gradient computed in TensorFlow 2, Keras 3, PyTorch or JAX in this process.")
        elif 0 < faults.checks == faults.overflows.skipped:
            gaps.append("A loss scaler skipped every update, and the run ended before its scale could tell why.")
        return gaps

    def detach(self) -> None:
        self._close(Goodbye("detached", self.session.error_boundary.error))

    def _close(self, goodbye: Goodbye) -> None:
        with self._lock:
            if not self.session.is_open:
                return
            self._unhook()
        self.children.look()
        if self.conversation:
            self.session.program.findings.sum_up(with_counts=False)  # The tab has those.
            self.session.listing.flush()
            self.conversation.send_timeline()
            self.conversation.connection.close(goodbye)

    def _unhook(self) -> None:
        if Attachment.current is self:
            Attachment.current = None
        self.session.close()
        self.registry.stop()
        self._patches.undo()
        atexit.unregister(self.finish)
        if self._watcher:
            self._watcher.stop()
        if self._cells:
            self._cells.stop()

    def watch(self, name: str, tensor: object) -> None:
        session = self.session
        if any(adapter.watch(name, tensor) for adapter in session.program.adapters):
            return
        session.before_watch(name)
        known = session.listing.known(name)
        if not (session.demand.lists or session.demand.wants(name) or known is None):
            return
        try:
            value = value_of(tensor)
        except ValueError as error:
            session.listing.notice(f"watch {name}", f"tbdbg.watch({name!r}) was given something that is {error}")
            return
        info = watch_info(session, name, current_stack)
        session.listing.declare(structs.replace(info, dtype=value.dtype, shape=value.shape))
        session.tensor_computed(name, value)

    def request(self, request: Literal["breakpoint", "step"]) -> None:
        if not any(adapter.defer(request) for adapter in FrameworkAdapter.among(self.session.program.adapters)):
            self.session.break_here() if request == "breakpoint" else self.session.request_step()


def _prepare_fork() -> None:
    if attachment := Attachment.current:
        attachment.children.prepare()


def _leave_in_forked_child() -> None:
    """Unhook in a forked child, such as a loader's worker, which must not touch the parent's connection or locks."""
    if attachment := Attachment.current:
        attachment.session.abandon()
        attachment.conversation = None
        attachment._unhook()
        attachment.children.became_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_child=_leave_in_forked_child)
