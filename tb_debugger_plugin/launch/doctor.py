"""`tb-debugger doctor`, which checks a script's first updates, experiments on its model, and ends it."""

from pathlib import Path
from typing import get_args

import msgspec

from ..agent import console
from ..agent.contract import FrameworkAdapter, Update
from ..agent.experiments.examination import EXPERIMENTS
from ..agent.faults import rank_meeting, report
from ..agent.faults.options import FaultOptions
from ..agent.faults.response import FOUND_FAULT
from ..agent.steps import Crossed
from ..schema.health import Examined, Finding, Rule
from .check import HAS_FINDINGS, Check
from .checklist import Checklist
from .script import ScriptEnded
from .verdict import counted

NOTHING_EXAMINED = 2
_EARLY = 3  # A short script gets its answer from this update. At the first, a layer that begins at zero hides a leak.


class Doctor(Check):
    """A check that has the experiments run, and answers with a checklist. A step counts as one update."""

    def __init__(self, report_path: Path, findings_path: Path | None, updates: int) -> None:
        super().__init__(FaultOptions(frozenset({"nonfinite"}), "exit", report=report_path), findings_path, False)
        self._report_path, self._wanted = report_path, updates
        self._updates = 0  # So many steps have had a healthy one.
        self._is_counted = False  # The current step is one of those.
        self._is_ended = False  # By the doctor, and not by itself.
        session = self._session
        session.program.findings.prints = False
        session.faults.on_healthy.append(self._update_passed)
        session.boundaries.listener = self._moved

    def _update_passed(self, _: FrameworkAdapter, __: Update) -> None:
        console.show_status("")  # Scripts print just after an update.
        if not self._is_counted:
            self._is_counted, self._updates = True, self._updates + 1
            if self._updates in (_EARLY, self._wanted):
                self._session.examiner.ask(self._experiment_began, lambda: console.show_status(""))

    def _experiment_began(self, rule: Rule) -> None:
        self._show(
            self._updates, f", experiment {EXPERIMENTS.index(rule) + 1} of {len(EXPERIMENTS)}: {report.rule_name(rule)}"
        )

    def _show(self, update: int, more: str = "") -> None:
        if not self._session.program.rank:
            console.show_status(f"tb-debugger doctor: update {update:,} of {self._wanted:,}{more}")

    def _moved(self, boundaries: Crossed) -> None:
        session, steps = self._session, self._session.program.steps
        if "step_ended" in boundaries:
            self._is_counted = False
            session.health.schedule.due_step = 0
            is_unchecked = not session.faults.checks and steps.ends_at == "update" and steps.moment.step >= self._wanted
            self._is_ended |= self._updates >= self._wanted or is_unchecked
        if self._is_ended:  # It comes again if the script has swallowed it.
            console.show_status("")
            raise ScriptEnded
        if steps.is_evaluating or not steps.has_optimizer:
            console.show_status("")
        elif "step_began" in boundaries:
            self._show(self._updates + 1)

    def _script_ended(self, error: BaseException | None) -> None:
        self._session.boundaries.listener = None
        if self._session.is_open and not self._session.faults.responder.has_exited:
            with self._session.error_boundary:
                self._session.settle()  # The last step's sample is yet to be judged.
        super()._script_ended(error)

    def _conclude(self, has_succeeded: bool) -> int | None:
        session, has_fault = self._session, bool(self._session.faults.responder.count)
        session.program.findings.set_listener(lambda: None)
        findings, gaps = list(session.program.findings.standing.values()), self._attachment.gaps(has_fault)
        if has_fault:
            self._write(findings, gaps)
            if findings and not session.program.rank:
                console.show(Checklist(f"{counted(len(findings), 'finding')} ahead of the fault.", findings).lines)
            return FOUND_FAULT
        has_succeeded |= self._is_ended
        job, own = session.job if has_succeeded else None, msgspec.json.encode((findings, gaps))
        with rank_meeting.gathering(self._report_path, job, own) as notes:
            if notes:
                findings, gaps = _merged(notes)
            self._write(findings, gaps)
            if not notes:  # A launcher kills every rank once one fails, so the rank that answers has the status.
                return 0
            console.show(self._checklist(findings, gaps, has_succeeded).lines)
        if not has_succeeded:
            return None
        return HAS_FINDINGS if findings else 0 if session.examiner.results else NOTHING_EXAMINED

    def _write(self, findings: list[Finding], gaps: list[str]) -> None:
        if self._findings_path:
            said = self._write_findings(self._findings_path, report.findings_as_data(findings, gaps))
            if not self._session.program.rank:
                console.warn(said)

    def _checklist(self, findings: list[Finding], gaps: list[str], has_succeeded: bool) -> Checklist:
        session, updates = self._session, counted(self._updates, "update")
        found = counted(len(findings), "finding") if findings else "no finding"
        ending = "" if self._updates >= self._wanted else f" The script {'ended' if has_succeeded else 'failed'} there."
        if not self._updates:
            return Checklist("nothing was examined, since no update was checked.", findings, (), gaps)
        looked = dict(session.program.findings.outcomes)
        looked["unused_nonfinite"] = Examined("unused_nonfinite", "passed")
        if session.faults.audit.most_seen:
            looked["nonfinite_state"] = Examined("nonfinite_state", "passed")
        unreached = {
            each: Examined(each, "not_examined", f"they begin at update {min(_EARLY, self._wanted)}")
            for each in EXPERIMENTS
        }
        results = {each: Examined(each, "not_applicable") for each in get_args(Rule)} | looked | unreached
        results |= session.examiner.results
        advice = "" if session.examiner.results else f"To have the experiments run, give --steps {self._updates}."
        return Checklist(f"{found} in {updates}.{ending}", findings, list(results.values()), gaps, advice)


def _merged(notes: list[bytes]) -> tuple[list[Finding], list[str]]:
    """Return the findings and the gaps of all ranks. Of a finding that several have, the lowest rank's is kept."""
    ranks = [msgspec.json.decode(each, type=tuple[list[Finding], list[str]]) for each in notes]
    findings: dict[object, Finding] = {}
    for finding in (each for own, _ in ranks for each in own):
        findings.setdefault(finding.key, finding)
    return list(findings.values()), list(dict.fromkeys(each for _, own in ranks for each in own))
