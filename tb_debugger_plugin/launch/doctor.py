"""`tb-debugger doctor`, which checks a script's first updates, experiments on its model, and ends it."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec

from ..agent import console
from ..agent.contract import FrameworkAdapter, Update
from ..agent.examiner import Examiner
from ..agent.experiments.examination import EXPERIMENTS
from ..agent.faults import rank_meeting, report
from ..agent.faults.options import FaultOptions
from ..agent.health.schedule import FIRST_IN_A_ROW
from ..agent.steps import Crossed
from ..schema.health import Examined, Finding, Rule
from .check import HAS_FINDINGS, Check
from .checklist import Checklist
from .ending import goodbye_after
from .script import ScriptEnded
from .verdict import counted

NOTHING_EXAMINED = 2
_EARLY = 3  # The experiments run at this update too, so that a script which ends early gets an answer.
_MOST_ENDINGS = 3  # A script that has swallowed so many would swallow them all.


class Doctor(Check):
    """A check that has the experiments run, and answers with a checklist. All of a step's updates count as one."""

    def __init__(self, report_path: Path, findings_path: Path | None, updates: int) -> None:
        super().__init__(FaultOptions(frozenset({"nonfinite"}), "exit", report=report_path), findings_path, False)
        self._report_path, self._wanted = report_path, updates
        self._updates = 0  # So many steps have had a healthy one.
        self._is_counted = False  # The current step is one of those.
        self._endings = 0  # So often the script has been told to end.
        self._how_it_ended = "ended"
        session = self._session
        self._examiner = Examiner(session.program, self._experiment_began)
        session.program.findings.prints = False
        session.health.is_thorough = True
        session.faults.on_healthy.append(self._update_passed)
        session.boundaries.listener = self._moved

    def _update_passed(self, adapter: FrameworkAdapter, _: Update) -> None:
        if not (self._is_counted or self._endings):
            self._is_counted, self._updates = True, self._updates + 1
            # At the first updates, a projection that begins at zero hides a leak behind it.
            if self._updates in (_EARLY, self._wanted):
                self._examiner.begin_round()
        self._examiner.update_passed(adapter)
        console.show_status("")  # Scripts print just after an update.

    def _experiment_began(self, rule: Rule) -> None:
        if not self._session.program.rank:
            update, number = f"update {self._updates:,} of {self._wanted:,}", EXPERIMENTS.index(rule) + 1
            experiment = f"experiment {number} of {len(EXPERIMENTS)}: {report.rule_name(rule)}"
            if not console.show_status(f"tb-debugger doctor: {update}, {experiment}") and number == 1:
                console.warn(f"{update}: running the experiments")

    def _moved(self, boundaries: Crossed) -> None:
        """End the script only as a step begins, which all ranks do. One of them alone may evaluate."""
        session, steps = self._session, self._session.program.steps
        console.show_status("")
        if "step_ended" in boundaries:
            self._is_counted = False
        is_unchecked = not session.faults.checks and steps.ends_at == "update" and steps.moment.step >= self._wanted
        if "step_began" in boundaries and (self._updates >= self._wanted or is_unchecked):
            self._end_script()
        if steps.has_optimizer and boundaries[-1] in ("step_began", "pass_began") and not session.program.rank:
            update = self._updates + (not self._is_counted)
            console.show_status(f"tb-debugger doctor: update {update:,} of {self._wanted:,}")

    def _end_script(self) -> None:
        self._endings += 1
        if self._endings > _MOST_ENDINGS:
            self._script_ended(None)
            status = self._conclude(has_succeeded=True)
            vars(atexit)["_run_exitfuncs"]()
            os._exit(status or 0)
        raise ScriptEnded

    def _script_ended(self, error: BaseException | None) -> None:
        self._session.boundaries.listener = None
        if goodbye_after(error).status == "failed":
            self._how_it_ended = "was interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        if self._session.is_open and not self._session.faults.responder.has_exited:
            with self._session.error_boundary:
                self._session.settle()  # The last step's sample is yet to be judged.
        super()._script_ended(error)

    def _answer(self, has_succeeded: bool) -> int | None:
        program, has_fault = self._session.program, bool(self._session.faults.responder.count)
        findings, gaps = list(program.findings.standing.values()), self._attachment.gaps(has_fault)
        has_succeeded |= bool(self._endings)
        job = program.job if has_succeeded and not has_fault else None
        if program.rank:
            self._write_final(findings, gaps)
        if job and (notes := rank_meeting.gather(self._report_path, job, msgspec.json.encode((findings, gaps)))):
            findings, gaps = _merged(notes, job.size)
        if program.rank:  # A launcher kills every rank once one fails, so the one that answers has the status.
            return 0 if has_succeeded else None
        _close_progress_bars()
        self._write_final(findings, gaps)
        if not has_fault:
            console.show(self._checklist(findings, gaps, has_succeeded).lines)
        elif findings:
            headline = f"{counted(len(findings), 'finding')} ahead of the fault."
            console.show(Checklist(headline, findings, str(self._report_path.parent)).lines)
        if not has_succeeded:
            return None
        return HAS_FINDINGS if findings else 0 if self._examiner.results else NOTHING_EXAMINED

    def _checklist(self, findings: list[Finding], gaps: list[str], has_succeeded: bool) -> Checklist:
        updates, folder, ended = self._updates, str(self._report_path.parent), self._how_it_ended
        if not updates:
            why = "no update could be checked" if self._endings else f"the script {ended} with no update checked"
            headline = f"the model was not examined, since {why}."
            return Checklist(headline, findings, folder, gaps=gaps if has_succeeded else [])
        headline = f"{counted(len(findings), 'finding') if findings else 'no finding'} in {counted(updates, 'update')}."
        advice = ""
        if updates < self._wanted:
            headline += f" The script {ended} there."
            if updates < _EARLY:
                advice = f"The experiments never ran. To run them, give --steps {updates}."
            elif updates > _EARLY:
                advice = f"The experiments ran only at update {_EARLY}. For the last too, give --steps {updates}."
        return Checklist(headline, findings, folder, self._results(), gaps, advice)

    def _results(self) -> list[Examined]:
        """Return what has come of each rule, with the experiments first."""
        faults, findings = self._session.faults, self._session.program.findings
        findings.looked("unused_nonfinite")
        if faults.audit.most_seen:
            findings.looked("nonfinite_state")
        blind = faults.spikes.blind_spots()
        findings.looked("spike", blind[0].why if sum(each.count for each in blind) >= faults.checks else "")
        known = {each.rule: each for each in (*findings.outcomes.values(), *self._session.health.data.examined())}
        why_not = "too few updates" if self._updates < FIRST_IN_A_ROW else ""

        def result(rule: Rule) -> Examined:
            return known.get(rule) or Examined(rule, "not_examined" if why_not else "not_applicable", why_not)

        experiments = self._examiner.results or map(result, EXPERIMENTS)
        return [*experiments, *(result(each) for each in get_args(Rule) if each not in EXPERIMENTS)]


def _close_progress_bars() -> None:
    """Close those of tqdm that the script has left open, which would be drawn again at exit, below the checklist."""
    with suppress(Exception):
        for bar in list(sys.modules["tqdm"].tqdm._instances):
            bar.close()


def _merged(notes: list[bytes], size: int) -> tuple[list[Finding], list[str]]:
    """Return the findings and the gaps of a job's ranks. Of a finding that several have, the lowest rank's is kept."""
    ranks = [msgspec.json.decode(each, type=tuple[list[Finding], list[str]]) for each in notes]
    findings: dict[object, Finding] = {}
    for finding in (each for own, _ in ranks for each in own):
        findings.setdefault(finding.key, finding)
    missing = [f"The findings of {counted(size - len(ranks), 'rank')} did not reach rank 0."] * (len(ranks) < size)
    return list(findings.values()), [*dict.fromkeys(each for _, own in ranks for each in own), *missing]
