"""`tb-debugger check`, which runs a script with no server, and answers with a fault, findings or gaps."""

import os
from pathlib import Path

from ..agent.console import warn
from ..agent.faults import report
from ..agent.faults.exceptions import tracebacks
from ..agent.faults.options import FaultOptions
from ..agent.faults.response import FOUND_FAULT
from ..agent.files import is_written_once, write_json
from ..schema.health import Finding
from .attachment import Attachment
from .script import Script
from .verdict import Verdict

HAS_FINDINGS = 4


class Check:
    """Runs the script, and works out the exit status."""

    def __init__(self, options: FaultOptions, findings_path: Path | None, is_strict: bool) -> None:
        self._findings_path, self._is_strict = findings_path, is_strict
        self._attachment = Attachment(options, has_server=False)
        self._session = self._attachment.session
        self._was_stopped = False  # A fault has ended the script, and was not merely found as it ended.

    def run(self, script: Script) -> int:
        process = os.getpid()
        self._session.program.findings.set_listener(self._update_findings)
        self._update_findings()  # An earlier run's must not pass for this one's.
        self._attachment.start(watches_ending=False)
        try:
            status = script.run(self._script_ended)
        except BaseException as error:
            if os.getpid() != process:  # A forked child is leaving.
                raise
            has_succeeded = isinstance(error, SystemExit) and error.code in (None, 0)
            if (verdict := self._conclude(has_succeeded)) is None:
                raise
            return verdict
        return (self._conclude(status == 0) if os.getpid() == process else None) or status

    def _script_ended(self, error: BaseException | None) -> None:
        responder = self._session.faults.responder
        self._was_stopped = responder.has_exited
        self._attachment.program_ended(error)
        # A script that gives up at a NaN has its fault too, but under `skip` its own status stands.
        # To exit with 1 over an exception, as Hydra does, is only what Python would have done.
        has_own_status = isinstance(error, SystemExit) and (error.code != 1 or tracebacks.behind(error) is error)
        self._was_stopped |= responder.has_died and (responder.has_exited or not has_own_status)

    def _update_findings(self) -> None:
        findings = self._session.program.findings
        if self._findings_path and not is_written_once(self._findings_path):
            so_far = report.findings_as_data(findings.standing.values(), findings.gaps.values())
            self._write_findings(self._findings_path, so_far | {"unfinished": True})

    def _write_findings(self, path: Path, data: object) -> str:
        rank = self._session.program.rank
        return write_json(path.with_stem(f"{path.stem}.rank{rank}") if rank else path, data, is_private=False)

    def _write_final(self, findings: list[Finding], gaps: list[str]) -> None:
        if self._findings_path:
            warn(self._write_findings(self._findings_path, report.findings_as_data(findings, gaps)))

    def _conclude(self, has_succeeded: bool) -> int | None:
        """Return the status that takes the place of the script's own, if there is one."""
        self._session.program.findings.set_listener(lambda: None)
        status = self._answer(has_succeeded)
        return FOUND_FAULT if self._was_stopped or (self._session.faults.responder.count and has_succeeded) else status

    def _answer(self, has_succeeded: bool) -> int | None:
        """Say what has come of the run, and return the status for that, short of a fault."""
        session, responder = self._session, self._session.faults.responder
        findings, gaps = self._attachment.sum_up(has_fault=bool(responder.count))
        self._write_final(findings, gaps)
        if not (responder.has_exited and session.job and session.setup.options.checks_updates):
            warn(str(Verdict(session, findings, gaps, has_succeeded, self._was_stopped)))
        return HAS_FINDINGS if self._is_strict and has_succeeded and (findings or gaps) else None
