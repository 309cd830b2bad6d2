"""Picking the pass that went wrong, with the batch that it was given."""

from dataclasses import dataclass
from typing import Any

from ....agent.contract import Agent, Batch, Measure, Outcome, ReplayedPass, Suspect
from ....agent.faults.nonfinite.origins import TracedOp, chain_to
from ....agent.stacks import resolved
from ....schema.moment import Moment
from ...common.identity import NameMap
from ..recording.batches import LoadedBatches
from ..recording.calls import Call, HeldTensor, MadeTensor
from ..recording.recording import Recording
from ..replay.replay import Request
from ..replay.replayer import Replayer
from ..restoring.settings import PassSettings, pass_settings
from .passes import Pass
from .rows import Rows
from .trials import NO_ROWS, Replayed, TorchPass

_SIDE_DOOR = "a part of the loss leaves its module by a hook or an attribute, so other rows cannot be tried"


@dataclass(eq=False)
class ExampleFinder:
    """The source of a step's passes. It reads the recording, so it must be asked before the step is let go."""

    _agent: Agent
    _recording: Recording
    _batches: LoadedBatches
    _replayer: Replayer
    _weights: NameMap
    _settings: tuple[int, PassSettings] | None = None

    def pass_to(self, last: Call, can_run: bool, bad: Suspect | None = None, is_cut_short: bool = False) -> TorchPass:
        """Return the pass that ends in this call. With a fault, its trials tell whether that comes again."""
        given = Pass(self._recording, last, self._weights, is_cut_short)
        parts = self._agent.moment.part + 1 if last.moment.batch is None and not is_cut_short else 1
        rows = Rows(given, list(self._batches.batches), self._replayer.may_repeat)
        can_run &= bad is None or not self._replayer.ran_twice
        return TorchPass(self._agent, given, rows, self._replayer if can_run else None, bad, parts)

    def batch_of(self, found: TorchPass, replayed: Replayed) -> Batch:
        """Copy the pass's batch: the program may go on, and die of a fault only after it has reused that memory."""
        given, tensors = found.given, found.name_tensors(replayed)
        self._settings = given.moment.step, pass_settings(given.autocast(), tensors)
        keep = self._agent.setup.spill.keep
        return Batch({name: keep(each) for name, each in tensors.items()}, given.moment, given.generators())

    def settings_at(self, moment: Moment) -> PassSettings | None:
        """Return those of the latest batch that was copied, if that is of this step."""
        return self._settings[1] if self._settings and self._settings[0] == moment.step else None

    def _last_calls(self) -> list[Call]:
        """Return the last call of each pass."""
        return [each for each in self._recording.calls if any(loss is not None for loss in each.losses)]

    def guilty_call(self, suspect: Any, end: TracedOp) -> Call | None:
        """Return the last call of the pass that went wrong, unless that cannot be told."""
        passes, chain = self._last_calls(), chain_to(end)
        if isinstance(suspect, MadeTensor | HeldTensor):
            return next((each for each in self._recording.calls if suspect in (*each.results, *each.inputs)), None)
        if own := [each for each in passes if any(loss is suspect for loss in each.losses)]:
            return own[0]
        if passes and (len(passes) == 1 or chain[0].received):
            return passes[-1]
        first = next((op for op in chain if op.phase == "backward" and not op.is_unseen), None)
        return next((each for each in passes if first and first.order < each.ended_at), None)

    def latest_pass(self) -> TorchPass | None:
        ends = self._last_calls()
        return self.pass_to(ends[-1], can_run=not self._replayer.why_no_trials()) if ends else None

    def spiking_pass(self, measure: Measure, losses: int) -> ReplayedPass:
        """Replay the pass that is highest in this measure, of an update that has so many `losses`."""
        self._replayer.begin("end" if self._agent.setup.ends_at_fault else "finding")  # Each replay here is a trial.
        why_not = self._replayer.why_no_trials()
        if not (passes := [self.pass_to(each, can_run=not why_not) for each in self._last_calls()]):
            return ReplayedPass("the step's passes were not recorded")
        found = max(passes, key=lambda each: each.given.loss())
        if measure != "loss" and len(passes) > 1 and not why_not:
            outcomes = {each: each.run(each.rows(each.size), gradients=True) or Outcome() for each in passes}
            found = max(passes, key=lambda each: outcomes[each].gradient_norm or 0)
        given, last, tensors = found.given, found.given.calls[-1], []
        if not why_not:
            with_backward = self._agent.setup.shows_faults
            replay = self._replayer.run(Request(given.calls, with_backward, shows=True, only_moment=last.moment))
            tensors = replay.tensors(only_batch=replay.differs)
            why_not = replay.failure and f"the step could not be run again: {replay.failure}"
        why_not = why_not or (_SIDE_DOOR if given.has_side_door else "" if found.size else NO_ROWS)
        stack = resolved((given.model_calls or [last])[0].stack)
        return ReplayedPass(why_not, self.batch_of(found, tensors), tensors, stack, passes=losses, recorded=found)
