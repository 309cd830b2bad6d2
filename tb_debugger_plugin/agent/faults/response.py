"""`--on-fault`: reporting a fault and saving its stop, and then pausing, skipping, exiting or opening pdb."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

from msgspec import structs

from ...schema import messages
from ...schema.control import Stop
from ...schema.origin import ChainOp
from ...schema.timeline import Mark
from ..console import warn
from ..demand_keeper import DemandKeeper
from ..program import Program
from ..stops import saving
from ..stops.pauses import Release
from ..stops.pruning import own_stops
from ..stops.run_control import RunControl
from . import pdb_prompt, rank_meeting, report, standing_down
from .diagnosis import Fault
from .report_file import ReportFile
from .retention import POLICY

FOUND_FAULT = 3
MOST_IN_A_ROW = 10  # `skip` gives up at this many. `pause` never does, but then saves only those of a new origin.
_GOES_ON = "The program goes on. Unless it begins to train, this is a fault."


class FaultExit(SystemExit):
    """The end of the program at a fault, with status 3. The program's `except Exception` does not swallow it."""


class FaultReport(NamedTuple):
    """A fault's report, for people and for scripts."""

    text: str
    report: dict[str, Any]


class Responder:
    """Carries out `--on-fault`. The report comes ahead of the saved stop, which takes long and may not fit.

    Each way of telling of the fault is an attempt of its own, and none of them decides what follows.
    """

    def __init__(self, program: Program, demands: DemandKeeper, control: RunControl, prints: bool = True) -> None:
        """Without `prints`, the report's text is left to whoever reads `latest`."""
        self.options = program.setup.options
        self._prints = prints
        self.count = 0
        self.latest: FaultReport | None = None
        self.has_exited = False
        self.has_died = False  # The error that ended the program was a fault.
        self._program = program
        self._attempt = program.error_boundary.attempt
        self._demands = demands
        self._control = control
        self._in_a_row = 0  # So many faults have come since the latest healthy update.
        self._first_of_streak = 0  # Its step.
        self._report_file = ReportFile(self.options.report) if self.options.report else None
        self._printed: Counter[ChainOp] = Counter()
        self._has_told_of_output = False

    @property
    def wants_output_fault(self) -> bool:
        """Whether a bad output is to be explained. Where nobody waits for the next, the first stands for all."""
        return not self._has_told_of_output or (self.options.on_fault == "pause" and self._program.setup.can_pause)

    def take_back(self) -> None:
        """Forget the faults so far, which were bad outputs ahead of training. Their saved stops are left."""
        self.count, self.latest = 0, None
        self._printed.clear()
        if self._report_file:
            self._report_file.remove()
            self._report_file = ReportFile(self._report_file.path)

    def died(self) -> None:
        """Note that the program has died of the fault that was reported last."""
        self.has_died = True

    def cell_began(self) -> None:
        """Answer faults afresh in a notebook's next cell, though the last one was ended by one."""
        self.has_exited = self._has_told_of_output = False

    def respond(self, fault: Fault, in_a_row: int) -> bool:
        """Return whether somebody chose to apply the bad update. It raises `FaultExit` to end the program."""
        program, origin, action = self._program, fault.origin, self.options.on_fault
        if self.has_exited:  # The program has swallowed that, or trains on in a `finally` block.
            raise FaultExit(FOUND_FAULT)
        self.count += 1
        self._in_a_row = in_a_row
        self.has_died = bool(origin.ended_in)
        self._has_told_of_output |= origin.is_inference
        goes_on = origin.is_inference and not origin.ended_in  # The program may yet train, and then this is no fault.
        if not (origin.weights_changed or origin.ended_in):  # Else the framework's count may have moved on.
            with self._attempt("read the program's own step"):
                program.program_step.read(at_once=True)
        program.program_step.expire()
        with program.lock:
            stop = self._stop_at(fault)
            if not self._continues_streak(fault):
                self._first_of_streak = stop.step
            program.timeline.mark(Mark(stop.step, "stop", stop.text))
            with self._attempt("show a fault"):
                program.publisher.send(messages.Charted(program.timeline.timeline()))
            if action == "pause" and program.setup.can_pause:
                return self._pause(self._saved(stop, fault), fault)
            gives_up = self._reason_to_give_up(fault)
            self.has_exited = (action == "exit" and not goes_on) or bool(gives_up)
            stop = self._report_and_save(
                stop, fault, gives_up or self._outcome(fault, str(self._control.absence.value))
            )
            with self._attempt("show a fault"):
                self._control.show_without_pausing(stop)
        if action == "pdb":
            self.has_exited = not pdb_prompt.debug(fault)
        if self.has_exited and not origin.ended_in:
            raise FaultExit(FOUND_FAULT)
        self._disarm_if_spoiled(fault)
        return False

    def _stop_at(self, fault: Fault) -> Stop:
        with self._attempt("keep the tensors of a fault"):
            return self._control.stop_at(fault)
        origin, moment = fault.origin, self._program.steps.moment
        return Stop(0, origin.kind, moment.step, origin.headline, None, origin.stack, origin, next_step=moment.step + 1)

    def _pause(self, stop: Stop, fault: Fault) -> bool:
        release = None
        with self._attempt("show a fault"):
            release = self._control.pause_at(stop, fault)
        if release in (None, Release.UNATTENDED, Release.DETACHED, Release.TERMINATING):
            why = str(release.value) if release else "The stop cannot be shown"
            self._print(self._worded(stop, fault).text, stop, fault, self._outcome(fault, why))
            self._disarm_if_spoiled(fault)
        return release is Release.LET_THROUGH

    def _worded(self, stop: Stop, fault: Fault) -> FaultReport:
        origin, recent = fault.origin, self._program.timeline.recent()
        text, data = report.in_brief(origin, stop.step)
        with self._attempt("word a report"):
            text = report.as_text(origin, stop.step, recent, stop.batch if origin.is_inference else None)
        with self._attempt("word a report"):
            data = report.as_data(origin, stop, recent)
        return FaultReport(text, data)

    def _disarm_if_spoiled(self, fault: Fault) -> None:
        if fault.origin.weights_changed:  # Every later step would be a fault too.
            self._demands.obey(structs.replace(self._demands.orders, until_nan=False))

    def _reason_to_give_up(self, fault: Fault) -> str:
        if self.options.on_fault != "skip" or fault.origin.ended_in or fault.origin.is_inference:
            return ""
        if fault.origin.weights_changed:
            return "It is too late to skip the update, so the program is stopped."
        if self._in_a_row < MOST_IN_A_ROW:
            return ""
        first = f"Begin with the first, at step {self._first_of_streak}."
        return f"That is {MOST_IN_A_ROW} faults in a row, so the program is stopped. {first}"

    def _outcome(self, fault: Fault, why: str) -> str:
        action = self.options.on_fault
        if fault.origin.is_inference and not fault.origin.ended_in and action != "pdb":
            return _GOES_ON
        if action not in ("pause", "skip") or fault.origin.ended_in:
            return ""
        outcome = "the update is skipped and training goes on" if fault.origin.can_skip else "training goes on"
        return f"{why}, so {outcome}." if action == "pause" else f"{outcome.capitalize()}."

    def _report_and_save(self, stop: Stop, fault: Fault, outcome: str) -> Stop:
        """Report the fault and save its stop. Of a job's ranks, one writes the report, and each saves its own part."""
        job, file, origin = self._program.job, self._report_file, fault.origin
        text, data = self.latest = self._worded(stop, fault)
        with ExitStack() as meeting:
            is_elected, written = True, []
            if job and file:
                is_partial = standing_down.RANKS_GAP in self._program.findings.gaps
                with self._attempt("meet the other ranks"):
                    ballot = rank_meeting.electing(file.path, job, self.count, stop.step, origin.received, is_partial)
                    is_elected = meeting.enter_context(ballot)
            if is_elected:
                if file:  # It comes first, in case stderr holds us up.
                    with self._attempt("write a report"):
                        written = file.add(data, fault.values, origin.chain[0], self._continues_streak(fault))
                self._print(text, stop, fault, outcome, written)
            elif job and file:
                if not self._continues_streak(fault):
                    file.cede()
                doing = "stops" if self.has_exited else "has a fault"
                places = {"exception": "the first to fail", "spike": "with the spike"}
                where = places.get(origin.kind, f"where the {origin.born} was born")
                warn(f"rank {job.rank} {doing} at step {stop.step}; the rank {where} reports it.")
        folder, ends = self.options.save, self.has_exited or origin.ended_in
        with rank_meeting.holding_exit(folder, job, self.count) if job and folder and ends else nullcontext():
            stop = self._saved(stop, fault)
            data["saved"] = stop.saved or None
            if stop.saved and file and is_elected:
                with self._attempt("write a report"):
                    file.refresh()
        return stop

    def _continues_streak(self, fault: Fault) -> bool:
        """Return whether no healthy update has come since the last fault. The policy does not count a fatal one."""
        return self.count > 1 and self._in_a_row > (0 if fault.origin.ended_in else 1)

    def _saved(self, stop: Stop, fault: Fault) -> Stop:
        folder, origin = self.options.save, fault.origin.chain[0]
        if folder is None or (self._in_a_row > MOST_IN_A_ROW and own_stops(folder).has_saved(origin)):
            return stop
        if not own_stops(folder).has_room_for(origin):
            return stop
        with self._attempt("save a stop"):
            try:
                path = self._control.save(stop, fault, folder)
                stop = structs.replace(stop, saved=str(path))
                for each in own_stops(folder).add(path, origin, self._continues_streak(fault)):
                    warn(f"removed {each.name}; {POLICY}.")
            except OSError as error:  # The disk has failed, and not the debugger.
                warn(saving.failure(folder, error))
        return stop

    def _print(self, text: str, stop: Stop, fault: Fault, outcome: str, written: Sequence[str] = ()) -> None:
        """Print an origin's report once. A run that never gives up gets ever fewer lines after that."""
        origin = fault.origin
        self._printed[origin.chain[0]] += 1
        count = self._printed[origin.chain[0]]
        if not self._prints:
            return
        if count == 1 or origin.ended_in or self.has_exited or self.options.on_fault == "pdb":
            warn(f"{text}\n  {outcome}" if outcome else text)
            for line in written:
                warn(line)
        elif self.options.on_fault == "skip" or count.bit_count() == 1:
            example = f" {origin.examples.text}" if origin.examples and origin.examples.worst_first else ""
            again = f"{origin.headline}. A spike" if origin.spike else "the same fault"
            warn(f"{again} came again at step {stop.step}, {count:,} times so far.{example} {outcome}")
