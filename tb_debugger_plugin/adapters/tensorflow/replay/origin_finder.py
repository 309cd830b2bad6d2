"""Following a non-finite value back through the journal's eager ops, and through replays of its calls."""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, OriginTrace, Suspect
from ....agent.faults import examples
from ....agent.faults.nonfinite import origins, replays
from ....agent.setup import Setup
from ....agent.stacks import current_stack
from ....agent.values import Flaws, Value
from ....schema.moment import Moment
from .. import private
from ..capture.variables import Variables
from ..capture.writes import Writes
from ..recording.earlier_values import EarlierValue
from ..recording.recorder import Recorder
from ..recording.records import Record, RecordedCall
from ..values import TensorValue, flaws_of, numbers_of
from .call_replay import ShownTensors
from .datasets import DatasetSearch
from .origin_replay import NOT_REPRODUCED, OriginReplay
from .pass_finder import PassFinder
from .provenance import Provenance
from .reruns import PassRun


class _StepReplay:
    """One walk through the journal, which gives each eager op to a provenance and replays each call for it."""

    def __init__(self, recorder: Recorder, provenance: Provenance, setup: Setup, suspect: Any, asks_xla: bool) -> None:
        self.provenance, journal = provenance, recorder.journal
        self.shown = ShownTensors(setup.spill)
        self.batches: dict[RecordedCall, dict[str, Any]] = {}  # Of each call that was replayed.
        self.caveat = ""
        self.may_be_xla = False  # The replay differs from a call that XLA compiled.
        self._starts: list[tuple[int, Record]] = []  # Each record's traced ops have an `order` above this.
        shown = self.shown if setup.shows_faults else None
        records = list(journal.records)
        for record in records:
            self._starts.append((origins.next_order(), record))
            if not isinstance(record, RecordedCall):
                for each in record.inputs:
                    provenance.label(each, recorder.infos_of(each))
                provenance.add(record)
            elif record.function.roles or record.earlier or record.error or any(map(flaws_of, record.outputs)):
                is_running = record is journal.checked_call
                replay = OriginReplay(record, self.provenance, shown, is_running, asks_xla)
                self.caveat = replay.run(suspect if record is records[-1] else None) or self.caveat
                self.may_be_xla |= replay.met_xla and not replay.is_reproduced
                self.batches[record] = replay.batch
                if any(record.exported[key] is suspect for key in record.checked):
                    self.shown.settle()

    def record_of(self, op: origins.TracedOp) -> Record | None:
        place = bisect.bisect(self._starts, op.order, key=lambda each: each[0])
        return self._starts[place - 1][1] if place else None

    def tensors(self, is_trusted: bool) -> list[tuple[str, Value, Moment]]:
        """Return the named tensors. The real calls' inputs, labels and loss take the place of the replay's."""
        found = dict(self.shown.tensors) if is_trusted else {}
        training = (call for call in self.batches if call.moment.batch is None)
        real = {name: (name, TensorValue(each), call.moment) for call in training for name, each in call.named.items()}
        found |= {name: each for name, each in real.items() if name not in found or found[name][2] == each[2]}
        return list(found.values())


class OriginFinder:
    """The search for an origin. It looks at the journal only once something has gone wrong."""

    def __init__(
        self,
        agent: Agent,
        recorder: Recorder,
        variables: Variables,
        writes: Writes,
        passes: PassFinder,
        datasets: DatasetSearch,
    ) -> None:
        self._agent, self._recorder, self._journal, self._variables = agent, recorder, recorder.journal, variables
        self._writes, self._passes, self._datasets = writes, passes, datasets

    def trace_writes(self, handles: Sequence[Any]) -> None:
        """Keep the origin of each of these spoiled variables, for the audit and for the step that will read it."""
        with private.unobserved():
            step = self._replay_step(None)
            for handle in () if step.caveat else handles:
                end = step.provenance.of_variable(handle, EarlierValue(handle, None).spoiled())
                first = origins.chain_to(end)[0]
                # A write that is given nothing bad cannot make a NaN, so the variable held that one before.
                is_old = first.is_data or (first is end and end.flaws.nan)
                if not is_old and (first.computed or first.flaws.nan):
                    end.shorten()
                    end.remark = origins.HELD_SINCE.format(self._agent.moment.step)
                    self._writes.origins[handle] = end

    def find_origin(self, bad: Suspect) -> OriginTrace:
        is_weight, is_of_update = bad.kind == "weight", bad.kind != "value"
        tensor = bad.tensor.spoiled() if is_weight else bad.tensor
        step = self._replay_step(tensor)
        caveat = step.caveat
        end = step.provenance.of_variable(bad.tensor.handle, tensor) if is_weight else step.provenance.source_of(tensor)
        if end is None and not step.batches:
            end = origins.entering(numbers_of(tensor), flaws_of(tensor), current_stack())
            caveat = "" if self._journal.is_on else origins.ARMED_LATE
        elif end is None or (is_weight and caveat and not end.entered and not end.causes()):
            phase: Any = "backward" if is_weight else None
            end = replays.unknown_origin(bad, numbers_of(tensor), current_stack(), phase=phase)
            caveat = NOT_REPRODUCED if caveat in ("", replays.DIFFERS) else caveat
        if is_weight and not any(map(flaws_of, self._journal.losses)):  # Then these ops are the update's.
            origins.relabel_after(end, -1, "optimizer")
        if is_of_update:
            replays.tell_overflow(self._agent, step.shown.has_overflowed and not caveat)
        trace = OriginTrace(end, caveat, step.tensors(is_trusted=not caveat))
        trace = self._with_batch(trace, step, tensor if is_of_update else None)
        return self._datasets.traced_back(trace, is_last_use=self._agent.setup.ends_at_fault and is_of_update)

    def trace_failure(self, error: BaseException) -> OriginTrace | None:
        step = self._replay_step(None)
        end = step.provenance.latest
        if end is not None and (end.flaws.nan or origins.chain_to(end)[0].computed):
            trace = self._with_batch(OriginTrace(end, tensors=step.tensors(is_trusted=not step.caveat)), step, None)
            return self._datasets.traced_back(trace, is_last_use=True)
        is_tensorflows_check = isinstance(error, tf.errors.InvalidArgumentError) and "Tensor had" in str(error)
        if is_tensorflows_check and step.batches and list(step.batches)[-1].error:
            cause = "A check inside a tf.function found it."
            end = origins.unseen(origins.UNKNOWN_OP, "forward", (), None, Flaws(nan=True), cause)
            return OriginTrace(end, step.caveat)
        return None

    def _replay_step(self, suspect: Any) -> _StepReplay:
        """Replay with plain kernels. Asking XLA takes compilations, so that comes second."""
        setup = self._agent.setup
        anew = partial(Provenance, self._variables.handle_names.get, setup.spill.keep, self._writes.origins.get)
        step = _StepReplay(self._recorder, anew(), setup, suspect, asks_xla=False)
        if not step.may_be_xla:
            return step
        del step
        return _StepReplay(self._recorder, anew(), setup, suspect, asks_xla=True)

    def _with_batch(self, trace: OriginTrace, step: _StepReplay, suspect: Any) -> OriginTrace:
        """Add the guilty pass's batch and examples. Without a `suspect`, that pass is not run again to test rows."""
        chain = origins.chain_to(trace.end)
        # Ops after the first gradient op may only add this pass's gradients to those of later ones.
        telling = next((op for op in chain if op.phase == "backward"), chain[-1])
        guilty = self._passes.pass_with(step.record_of(telling), step.batches)
        batch = self._passes.blame(guilty)
        if step.record_of(chain[0]) is None and any(each in chain for _, each in self._writes.origins.items()):
            return trace._replace(batch=batch, examples=examples.unknown("it began in an earlier batch"))
        rerun = None if suspect is None else lambda changed, *_: PassRun(guilty, changed, suspect).outcome()
        is_sure = not trace.caveat or chain[0].phase == "input"
        return trace._replace(batch=batch, examples=examples.find(replace(guilty, rerun=rerun), chain, is_sure))
