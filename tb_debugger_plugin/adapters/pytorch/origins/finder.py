"""Following a bad tensor back: through a replay of the step, or through ops that were traced as they ran."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from ....agent.contract import Agent, FailedStep, OriginTrace, Suspect
from ....agent.faults import examples
from ....agent.faults.nonfinite import origins, replays
from ....agent.faults.nonfinite.origins import TracedOp, chain_to
from ....agent.faults.trials import ran_twice
from ....agent.stacks import current_stack, resolved
from ....agent.values import Flaws, Value
from ....schema.catalog import user_line
from .. import private
from ..checks.ranks import SharedFault
from ..examples.finder import ExampleFinder
from ..foreign import ForeignCode
from ..mode import SEVERAL_THREADS, Mode
from ..models import Models
from ..recording.batches import LoadedBatches
from ..recording.calls import Call, HeldTensor, MadeTensor
from ..recording.recording import Recording
from ..replay.guard import Guard
from ..replay.replay import Replay, Request
from ..replay.replayer import Replayer
from ..values import TorchValue, flaws_of, is_readable
from .data_sets import traced_back
from .provenance import Provenance
from .tracer import Tracer

Taken: TypeAlias = Sequence[tuple[Any, Any]]

ELSEWHERE = object()  # As a suspect's tensor, it stands for one that only another rank has.

_NOT_KEPT = "The ops that made it were not watched, so its true origin may lie further back."
_OTHER_DRAWS = (
    "Compiled code rounds and draws random numbers in its own way. The step was run again eagerly, and gave the fault "
    "but other numbers, so this may not be the first run's origin."
)
_ONLY_COMPILED = (
    "It exists only under torch.compile: run eagerly, the same step is finite. Compiled code fuses ops, which changes "
    "rounding, and draws other random numbers."
)
_INTERLEAVED = "Several threads train at once, so ops may have been missed, and the true origin may lie further back."
# An error with these words may be one example's doing. A wrong shape is the whole batch's.
_ABOUT_VALUES = re.compile(r"out of (range|bounds)|between 0 and 1|class values|invalid values|negative", re.IGNORECASE)
_TRACE_OPS = " Run again with --trace-ops to watch every op as it runs."
_ANY_RANK = "It may have been born on any rank."
_ALONE = "its weights are sharded, and the other ranks are not replaying"


@dataclass(eq=False)
class OriginFinder:
    """The search for a fault's origin. It replays, and gives replays up once one has proved not to be enough."""

    _agent: Agent
    _mode: Mode
    _models: Models
    _foreign: ForeignCode
    _tracer: Tracer
    _recording: Recording
    _batches: LoadedBatches
    _replayer: Replayer
    _examples: ExampleFinder

    def find_origin(self, bad: Suspect, shared: SharedFault | None, is_ending: bool, taken: Taken = ()) -> OriginTrace:
        """Follow a suspect back. The fault may be `shared` only while a job's ranks are at an update.

        `taken` has the weights whose gradients an engine took, each with the norm of this rank's own.
        """
        self._tracer.pending.settle()
        self._replayer.begin("end" if is_ending else "finding" if bad.is_unused else "fault")
        replay = None
        # Reduced gradients do not show which rank has spoiled them. Its own, where they were measured, do.
        is_own = any(flaws_of(norm) for _, norm in taken) if taken and bad.kind == "gradient" else None
        if self._mode.traces_every_op or self._mode.why_partial:
            trace = self._from_tracing(bad)
        elif obstacle := self._obstacle(shared, is_ending):
            trace = self._not_replayed(bad, obstacle, is_own)
        else:
            with_backward = self._is_of_gradients(bad) or shared is not None
            sought = next((weight for weight, norm in taken if norm is bad.tensor), bad.tensor)
            replay = self._replay(self._request(sought, with_backward), shared)
            trace = self._from_replay(bad, replay, is_own)
        if shared:
            shared.leave()
        if self._agent.job and bad.kind == "gradient" and is_own is None and trace.end.op == origins.UNKNOWN_OP:
            trace = trace._replace(remark=_ANY_RANK)
        return self._completed(trace, bad, replay, self._examples.guilty_call(bad.tensor, trace.end))

    def _replay(self, request: Request, shared: SharedFault | None) -> Replay:
        """Replay in lockstep with any other ranks. Once one has failed, none enters another collective op."""

        def all_ranks_enter() -> bool:
            has_failed = self._mode.replay is None or bool(self._mode.replay.failure)
            return shared is not None and not has_failed and shared.all_enter_collective()

        replay = None
        try:
            replay = self._replayer.run(request, Guard(all_ranks_enter, saves=not self._models.is_sharded))
            return replay
        finally:
            if self._models.is_sharded and not self._models.stateful_wrapper and (replay is None or replay.failure):
                self._foreign.mend_sharding()

    def _not_replayed(self, bad: Suspect, obstacle: str, is_own: bool | None) -> OriginTrace:
        """Say what is known without a replay. Nothing has gone wrong with one, so the run is not slowed by tracing."""
        if is_own is False or (bad.tensor is ELSEWHERE and not is_own):
            return OriginTrace(_received(None))
        end = self._unknown_op(bad._replace(tensor=ELSEWHERE) if is_own else bad)
        return OriginTrace(end, replays.could_not_run(obstacle, was_tried=False) + _TRACE_OPS)

    def _request(self, suspect: Any, with_backward: bool) -> Request:
        return Request(self._recording.calls, with_backward, suspect, shows=self._agent.setup.shows_faults)

    def trace_state(self, read: Callable[[], list[Any]]) -> list[TracedOp]:
        """Find the ops of this step that have spoiled the tensors which `read` gives, and keep them in mind."""
        ends: list[TracedOp | None] = []
        self._replayer.begin("finding")
        if self._replayer.can_run_alone and not self._mode.why_partial:
            note = lambda replay: ends.extend(map(replay.tracer.provenance.source_of, read()))  # noqa: E731
            self._replayer.run(Request(self._recording.calls, False, at_end=note))
        for tensor, end in zip(read(), ends, strict=False):
            if end:
                self._tracer.provenance.note_source(tensor, end)
        return list(filter(None, ends))

    def trace_failure(self) -> OriginTrace | None:
        self._tracer.pending.settle()
        self._replayer.begin("end")
        end, calls = self._tracer.provenance.latest, self._recording.calls
        replay = self._replayer.run(self._request(None, True)) if calls and self._replayer.can_run_alone else None
        end = (replay and replay.tracer.provenance.latest) or end or self._latest_bad_input()
        if end is None or not (end.flaws.nan or chain_to(end)[0].computed or end.flaws.pos_inf):
            return None
        trace = OriginTrace(end, tensors=replay.tensors() if replay and not replay.differs else ())
        last = next((each for each in reversed(calls) if each.has_raised), None)
        return self._completed(trace, Suspect("value", "", None), replay, last)

    def failed_step(self, error: BaseException) -> FailedStep | None:
        """Replay up to an error. A device that has failed or is full cannot, and a loader's error has no batch."""
        moment, calls = self._agent.moment, self._recording.calls
        last = _failing_call([each for each in calls if each.moment == moment])
        if last is None or private.is_from_loader(error) or private.has_broken_device(error):
            return None
        self._replayer.begin("end")
        replay = None
        is_compiled = last.has_raised and last.is_compiled
        has_room = not isinstance(error, MemoryError | torch.OutOfMemoryError)
        can_replay = self._replayer.can_run_alone and not self._mode.why_partial and has_room
        if can_replay and (self._agent.setup.shows_faults or is_compiled):
            shows = self._agent.setup.shows_faults
            replay = self._replayer.run(Request(calls[: calls.index(last) + 1], False, shows=shows, only_moment=moment))
        tensors = replay.tensors(only_batch=replay.differs) if replay else ()
        op = replay.tracer.provenance.raised if replay and is_compiled and replay.has_raised_again else None
        step = FailedStep(tensors, op=op)
        has_trials = bool(can_replay and last.has_raised and _ABOUT_VALUES.search(str(error.args[:1])))
        with self._agent.attempt("read the batch of a fault"), np.errstate(all="ignore"):
            if (found := self._examples.pass_to(last, has_trials, is_cut_short=True)).given.model_calls:
                step = step._replace(batch=self._examples.batch_of(found, tensors))
                raised = TracedOp("", "", "forward", (), Flaws(), None)
                if has_trials and (guilty := found.blame([raised], lambda held: None, is_sure=True)).worst_first:
                    step = step._replace(examples=guilty)
        return step

    def _completed(self, trace: OriginTrace, bad: Suspect, replay: Replay | None, last: Call | None) -> OriginTrace:
        """Add what is known of the data. `last` is the last call of the pass that went wrong."""
        source_of = (replay.tracer if replay else self._tracer).provenance.source_of
        if last is not None:
            is_sure = trace.caveat in ("", _OTHER_DRAWS)
            can_run = replay is not None and is_sure and self._replayer.can_run_alone and not replay.failure
            with self._agent.attempt("read the batch of a fault"), np.errstate(all="ignore"):
                found = self._examples.pass_to(last, can_run, bad)
                batch = self._examples.batch_of(found, trace.tensors)
                chain = chain_to(trace.end)
                guilty = found.blame(chain, lambda held: source_of(held.real() if replay else held.tensor), is_sure)
                trace = trace._replace(batch=batch, examples=guilty)
        elif self._recording.calls:
            trace = trace._replace(examples=examples.unknown("it is not known which pass of the step went wrong"))
        trace = trace._replace(remark=f"{trace.remark} {ran_twice(self._replayer.ran_twice)}".strip())
        return traced_back(trace, list(self._batches.batches), self._tracer, self._replayer.may_repeat)

    def _latest_bad_input(self) -> TracedOp | None:
        """Explain the latest input with a NaN, which a module may have refused before any op ran on it."""
        for call in reversed(self._recording.calls):
            for tensor in (each.real() for each in call.inputs):
                if (flaws := flaws_of(tensor)).nan:
                    return self._tracer.provenance.explain(tensor, flaws, resolved(call.stack))
        return None

    def _from_tracing(self, bad: Suspect) -> OriginTrace:
        provenance = self._tracer.provenance
        if bad.tensor is ELSEWHERE:
            return OriginTrace(provenance.sent or _received(None))
        tensor = bad.tensor.tensor if isinstance(bad.tensor, HeldTensor) else _real(bad)
        with private.unobserved():
            end = provenance.explain(private.local_shard(tensor), TorchValue(tensor).flaws(), current_stack())
        end = _own_doing(end, provenance) or end
        if bad.kind == "gradient":
            origins.relabel_after(end, self._tracer.backward_ended, "backward")
        if self._models.threads.are_several:
            return OriginTrace(end, _INTERLEAVED)
        return OriginTrace(end, self._mode.why_partial or _NOT_KEPT * chain_to(end)[0].is_unseen)

    def _obstacle(self, shared: SharedFault | None, is_ending: bool) -> str:
        """Return why the step cannot be run again, if it cannot."""
        if reason := self._foreign.why_no_replay(is_ending):
            return reason
        if self._models.is_sharded and not (shared and shared.is_on_all_ranks()):
            return _ALONE
        return SEVERAL_THREADS if self._models.threads.are_several else ""

    def _is_of_gradients(self, bad: Suspect) -> bool:
        call = bad.tensor.call if isinstance(bad.tensor, MadeTensor) else None
        return bad.kind == "gradient" or bool(call and call.needs_gradients and call in self._recording.calls)

    def _from_replay(self, bad: Suspect, replay: Replay, is_own: bool | None) -> OriginTrace:
        is_shared = self._agent.job is not None and bad.kind != "loss" and not is_own
        is_of_gradients = self._is_of_gradients(bad)
        provenance = replay.tracer.provenance
        end = _own_doing(replay.found, provenance)
        if is_own is not None and self._models.is_sharded:  # The replay has added to the real step's reduced gradients.
            end = provenance.sent or end if is_own else None
        compiled = [call for call in self._recording.calls if call.is_compiled]
        if end is not None:
            return self._reproduced(bad, end, replay, bool(compiled))
        if replay.failure and (bad.tensor is not ELSEWHERE or is_own):
            return self._unknown(bad, replays.could_not_run(replay.failure), replay)
        if is_shared or (bad.tensor is ELSEWHERE and not is_own):
            return OriginTrace(_received(_value(bad)), tensors=replay.tensors(only_batch=replay.differs))
        if compiled and (end := self._only_compiled(bad, replay, compiled[-1], is_of_gradients)):
            return OriginTrace(end, tensors=replay.tensors(only_batch=True))
        return self._unknown(bad, replays.NOT_REPRODUCED, replay)

    def _reproduced(self, bad: Suspect, end: TracedOp, replay: Replay, is_compiled: bool) -> OriginTrace:
        if bad.kind == "gradient" and replay.tracer.backward_ended:
            origins.relabel_after(end, replay.tracer.backward_ended, "backward")
        caveat = ""
        if chain_to(end)[0].is_unseen:
            caveat = _NOT_KEPT + self._fall_back(bad)
        elif replay.differs:
            caveat = _OTHER_DRAWS if is_compiled else replays.DIFFERS + self._fall_back(bad)
        return OriginTrace(end, caveat, replay.tensors(only_batch=replay.differs))

    def _unknown(self, bad: Suspect, caveat: str, replay: Replay) -> OriginTrace:
        return OriginTrace(self._unknown_op(bad), caveat + self._fall_back(bad), replay.tensors(only_batch=True))

    def _unknown_op(self, bad: Suspect) -> TracedOp:
        calls = self._recording.calls
        known = [(call, flaws) for call in calls if (flaws := _real_flaws(call)) is not None]
        first_bad = next((call for call, flaws in known if flaws and not _may_be_mask(call, flaws)), None)
        earlier = calls[: calls.index(first_bad)] if first_bad else calls
        finite = [call for call, flaws in known if not flaws and call in earlier]
        modules = [call for call in finite if call.role == "python"] or finite
        cause = f"It reached {bad.name}."
        cause += f" The last result known to be finite is that of {_placed(modules[-1])}." if modules else ""
        first = "The first known not to be" if modules else "The first result known not to be finite"
        cause += f" {first} is that of {_placed(first_bad)}." if first_bad else ""
        stack = resolved(first_bad.stack) if first_bad else current_stack()
        return replays.unknown_origin(bad, _value(bad), stack, cause, "forward" if first_bad else None)

    def _fall_back(self, bad: Suspect) -> str:
        """Return the sentence that says how to learn more. A mere finding is not worth slowing the run for.

        Nor may one rank of a sharded job trace by itself, since the others could then never replay.
        """
        if self._agent.setup.ends_at_fault or bad.is_unused or self._models.is_sharded:
            return _TRACE_OPS
        self._mode.give_up_replays("a replay did not show where a fault came from")
        return " Every op is traced from now on, so the next fault will have its exact origin."

    def _only_compiled(self, bad: Suspect, eager: Replay, last: Call, with_backward: bool) -> TracedOp | None:
        """Run the step once more as it was compiled. In a job that could start collective ops, so it is left out."""
        end = None
        if self._agent.job is None:
            replay = self._replayer.run(self._request(bad.tensor, with_backward), eager.guard, is_traced=False)
            if replay.found is None:
                return None
            end = replay.first_bad_compiled
        if end is None:
            name, value = f"torch.compile({last.name})", _value(bad)
            phase: Any = "backward" if with_backward else "forward"
            end = TracedOp(name, name, phase, resolved(last.stack), value.flaws() if value else Flaws(True), value)
        end.cause = _ONLY_COMPILED if self._agent.job is None else _ONLY_COMPILED.replace("It exists", "It may exist")
        return end


def _failing_call(calls: list[Call]) -> Call | None:
    """Return the call that raised. A handler may have run ops since, but a module shows that it recovered."""
    latest = next((each for each in reversed(calls) if each.has_raised or each.role != "op"), None)
    return latest if latest and latest.has_raised else next(reversed(calls), None)


def _real(bad: Suspect) -> Any:
    return bad.tensor.real() if isinstance(bad.tensor, MadeTensor | HeldTensor) else bad.tensor


def _value(bad: Suspect) -> Value | None:
    return None if bad.tensor is ELSEWHERE else TorchValue(_real(bad)).snapshot()


def _received(value: Value | None) -> TracedOp:
    return origins.entering(value, value.flaws() if value else Flaws(nan=True), current_stack(), received=True)


def _own_doing(end: TracedOp | None, provenance: Provenance) -> TracedOp | None:
    """Prefer what this rank put into a collective op, which may have come back or gone to another's shard."""
    return end if end and not chain_to(end)[0].received else provenance.sent or end


def _real_flaws(call: Call) -> Flaws | None:
    """Return the flaws of the real call's results, or None if no floating-point one is left to look at."""
    reals = [(each, each.real()) for each in call.results if not call.needs_gradients]
    intact = [real for each, real in reals if real is not None and each.version == private.version(real)]
    found = [TorchValue(each).flaws() for each in intact if each.is_floating_point() and is_readable(each)]
    return max(found, key=bool, default=None)


def _may_be_mask(call: Call, flaws: Flaws) -> bool:
    return not (flaws.nan or flaws.pos_inf) and all(each.scalar is None for each in call.results)


def _placed(call: Call) -> str:
    line = user_line(resolved(call.stack))
    return f"{call.name} at {os.path.basename(line.file)}:{line.line}" if line else call.name
