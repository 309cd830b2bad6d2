"""`tbdbg.check`, which checks one block of code with no server."""

from contextlib import ExitStack
from typing import Any

from ..agent.console import for_terminal
from ..agent.faults.options import FaultOptions
from ..saved.redaction import redactor
from .attachment import Attachment


class Fault(Exception):
    """What `tbdbg.check` raises. Its message is the full report, and `report` is the same as data."""

    __module__ = "tb_debugger_plugin"

    def __init__(self, text: str, report: dict[str, Any]) -> None:
        super().__init__(text, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])


class CheckedBlock:
    """Attaches for the length of the block, or borrows the attachment that the process has."""

    def __init__(self, options: FaultOptions) -> None:
        self._options = options
        self._entered: list[tuple[ExitStack, Attachment, bool]] = []

    def __enter__(self) -> None:
        stack, attachment, is_own = ExitStack(), Attachment.current, Attachment.current is None
        if attachment is None:
            attachment = Attachment(self._options, has_server=False)
            attachment.start(watches_ending=False)
            stack.callback(attachment.detach)
        stack.enter_context(attachment.session.checking(self._options))
        self._entered.append((stack, attachment, is_own))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        stack, attachment, is_own = self._entered.pop()
        responder = attachment.session.faults.responder
        with stack:
            if responder.latest is None:
                attachment.program_ended(error, is_final=False)
            if is_own:
                attachment.sum_up(has_fault=responder.latest is not None)
        if responder.latest and not isinstance(error, KeyboardInterrupt):
            saved = responder.latest.report["saved"]
            text = responder.latest.text + (f"\n  The stop is saved in {saved}" if saved else "")
            report = redactor().data(responder.latest.report) | {"saved": saved}  # The program may load it.
            raise Fault(for_terminal(text), report) from (error if isinstance(error, Exception) else None)
