"""This is `tb-debugger check`. It runs a script with no server, and answers with a fault, findings or gaps."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

from ..agent.console import warn
from ..agent.faults import election, report
from ..agent.faults.diagnosis import Fault
from .attachment import Attachment
from .script import Script

FOUND_FAULT = 3
FOUND_DOUBTS = 4

_LEFT_ALONE = "A framework was left alone, for the reason given above."


class _NonFinite(BaseException):
    """It is no Exception, so that a script's `except Exception` does not swallow it."""


class Check:
    """It stops the script at the first fault, and works out the exit status."""

    def __init__(self, report_path: Path, findings_path: Path | None, is_strict: bool, traces_ops: bool) -> None:
        self._report_path, self._findings_path, self._is_strict = report_path, findings_path, is_strict
        self._found = False
        self._attachment = Attachment(until_nan=True, on_fault=self._stop, traces_ops=traces_ops)
        self._session = self._attachment.session

    def run(self, script: Script) -> int:
        process = os.getpid()
        self._attachment.start()
        try:
            status = script.run(self._ended)
        except BaseException as error:
            if os.getpid() != process:  # A forked child is leaving.
                raise
            has_succeeded = isinstance(error, SystemExit) and error.code in (None, 0)
            if (verdict := self._conclude(has_succeeded)) is None:
                raise
            return verdict
        return (self._conclude(status == 0) if os.getpid() == process else None) or status

    def _ended(self, error: BaseException | None) -> None:
        if not self._found:
            with suppress(_NonFinite):
                self._session.program_ended(error)

    def _conclude(self, has_succeeded: bool) -> int | None:
        """Gives the status that takes the place of the script's own, if there is one."""
        session = self._session
        findings, gaps = list(session.faults.unused.findings.values()), self._gaps()
        for finding in findings:
            warn(report.finding_as_text(finding))
        if path := self._findings_path:
            rank = session.job.rank if session.job else 0
            warn(report.write_findings(findings, gaps, path.with_stem(f"{path.stem}.rank{rank}") if rank else path))
        if gaps:
            told = self._attachment.registry.refusals.values()  # They were printed as soon as they were known.
            reasons = dict.fromkeys(_LEFT_ALONE if gap in told else gap for gap in gaps)
            warn(" ".join(["this run was not checked in full.", *reasons]))
        if self._found:
            verdict = "stopped at a fault"
        elif findings:
            verdict = f"no update consumed a NaN or Inf; {_counted(len(findings), 'finding')}"
        else:
            verdict = "" if gaps or not has_succeeded else "no NaN or Inf reached a loss, a gradient or a weight"
        if not (self._found and session.job):
            warn(f"{self._counts()}: {verdict}." if verdict else f"{self._counts()}.")
        if self._found:
            return FOUND_FAULT
        return FOUND_DOUBTS if self._is_strict and has_succeeded and (findings or gaps) else None

    def _counts(self) -> str:
        faults, batches = self._session.faults, self._session.evaluation_batches
        skipped = f" (a loss scaler skipped {faults.overflows.skipped:,})" if faults.overflows.skipped else ""
        evaluated = f" and {_counted(batches, 'evaluation batch', 'es')}" if batches else ""
        return f"checked {_counted(faults.checks, 'update')}{skipped}{evaluated}"

    def _gaps(self) -> list[str]:
        session, faults = self._session, self._session.faults
        gaps = list(session.gaps.values())
        if session.error_boundary.error:
            gaps.append(session.error_boundary.summary)
        elif not (faults.checks or self._found or self._attachment.registry.refusals):
            gaps.append("It saw no gradient computed in TensorFlow 2, Keras 3 or PyTorch in this process.")
        elif 0 < faults.checks == faults.overflows.skipped and not self._found:
            gaps.append("A loss scaler skipped every update, and the run ended before its scale could tell why.")
        return gaps

    def _stop(self, fault: Fault, step: int) -> None:
        origin, path, job = fault.origin, self._report_path, self._session.job
        if not self._found:
            self._found = True
            with election.electing(path, job, step, origin.received) if job else nullcontext(True) as elected:
                if elected:
                    written = report.write(fault, step, path)  # First, in case stderr holds us up.
                    for line in (report.as_text(fault, step), *written):
                        warn(line)
                elif job:
                    warn(f"rank {job.rank} stops at step {step}; the rank where the {origin.born} was born reports it.")
        raise _NonFinite


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"
