"""The experiments at a stop's request: the program runs on to an update, is examined, and stops ahead of it."""

from contextlib import suppress
from dataclasses import dataclass

from ...schema import messages
from ...schema.control import Plan
from ...schema.health import Checklist, Rule
from ..contract import CannotRun, FrameworkAdapter, OffersExperiments, Replays, Update
from ..demand_keeper import DemandKeeper
from ..faults.policy import FaultPolicy
from ..program import Program
from .pauses import Release
from .run_control import RunControl


@dataclass(eq=False)
class ExaminePlan:
    """Carries out the plan `examine`. Each rank of a job does so alone, and waits for no other."""

    _program: Program
    _demands: DemandKeeper
    _control: RunControl
    _faults: FaultPolicy

    def follow(self, plan: Plan) -> None:
        """Listen to the updates only under this plan, so that no other step pays for it."""
        others = [each for each in self._faults.on_healthy if each != self._update_passed]
        self._faults.on_healthy = others + [self._update_passed] * (plan.mode == "examine")

    def _update_passed(self, adapter: FrameworkAdapter, update: Update) -> None:
        """Examine a healthy update and stop. If that stop asks for the experiments again, they run on the same one."""
        from ..experiments.examination import EXPERIMENTS, examine  # Most runs have no use for what this imports.

        def began(rule: Rule) -> None:
            program.publisher.send(messages.Examining(rule, EXPERIMENTS.index(rule), len(EXPERIMENTS)))

        program, demands = self._program, self._demands
        while (plan := demands.orders.plan).mode == "examine":
            if (step := program.steps.moment.step) < plan.step and not self._has_pass(adapter):
                return  # The recording began in the middle of this step, so the next may do better.
            checklist = Checklist(step, tuple(examine(program, adapter, began)))
            program.publisher.stand("checklist", messages.Checked(checklist), even_if_same=True)
            # A Pause that came meanwhile is met here too. Any other command has sent the program on.
            if demands.orders.plan.mode not in ("examine", "pause"):
                return
            if self._stop(adapter, update, checklist) is not Release.RESUMED:
                return

    def _has_pass(self, adapter: FrameworkAdapter) -> bool:
        with self._program.error_boundary.attempt("run an experiment"), suppress(CannotRun):
            return isinstance(adapter, OffersExperiments) and bool(adapter.trained_pass())
        return False

    def _stop(self, adapter: FrameworkAdapter, update: Update, checklist: Checklist) -> Release:
        program, rollback = self._program, update.rollback
        if isinstance(adapter, Replays):
            with program.error_boundary.attempt("show the examined pass"):
                self._control.keep_replayed(adapter.replay_pass("loss").tensors)
        text = f"Experiments done, ahead of the update of step {checklist.step}"
        if rollback:
            rollback.take_back()
        try:
            with program.lock:
                return self._control.stop_examined(text, is_computed=rollback is not None)
        finally:
            if rollback:
                rollback.finish(keep_update=True)
