"""The one check of a step, which then lets go of the recording that it has cleared."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from ....agent.contract import Agent, FrameworkAdapter, Gradient, ModelCall, OriginTrace, Suspect, Update
from ....agent.demand import Demand
from ....agent.faults import standing_down
from ....schema.moment import Moment
from .. import private
from ..compiler import Compiler
from ..foreign import ForeignCode
from ..mode import Mode
from ..models import Models
from ..origins.finder import ELSEWHERE, OriginFinder
from ..origins.tracer import Tracer
from ..recording.calls import Call
from ..recording.recording import Recording
from ..taps import as_suspects
from ..values import flaws_of, is_readable
from .outputs import ModelOutputs
from .ranks import Ranks, SharedFault
from .readback import Many, Readback, read_back
from .reads import ProgramReads
from .running_state import RunningState
from .store import JobStore
from .taken import TakenGradients
from .weights import Weights

Gradients: TypeAlias = Callable[[], list[Gradient]]  # Naming them costs time, so it is done only on request.
Scale: TypeAlias = Callable[[], float] | None

_PLAIN = (float, type(None))
_CLIPPING_ERROR = 0.02  # This allows for gradients in bfloat16.
_NO_BACKWARD = "an update's gradients came from no backward pass that could be replayed"
_IN_BACKWARD = "an optimizer steps inside the backward pass"
_UNSEEN_OPS = "gradients pass through ops that run outside any module and out of Python's sight"


class PendingUpdate(NamedTuple):
    """An update that is about to run."""

    number: int  # It is the same on all ranks that vote at every update.
    gradients: list[Any]
    named: Gradients
    scale: Scale = None  # Reads that of a loss scaler which judges the gradients.
    # The learning rate, and the loss scale that the gradients still carry. Each is a number, a tensor or None.
    rate: Any = None
    carried: Any = 1.0
    trailing: Sequence[Any] = ()  # The weights of other optimizers, which may yet apply the same backward pass.
    # An engine has taken these weights' gradients. Each has the norm of this rank's own, which stands for it above.
    taken: list[tuple[Any, Any]] | None = None
    why_no_skip: str = ""
    is_ahead: bool = False  # Compiled code is yet to run ahead of it, and may clean the gradients.


@dataclass(eq=False)
class UpdateCheck:
    """The check of each update. The fault policy is handed the tensors themselves only if a sum is not finite."""

    _agent: Agent
    _adapter: FrameworkAdapter
    _mode: Mode
    _models: Models
    _foreign: ForeignCode
    _store: JobStore
    _taken: TakenGradients
    _tracer: Tracer
    _recording: Recording
    _compiler: Compiler
    weights: Weights
    _finder: OriginFinder

    def __post_init__(self) -> None:
        self.losses: list[Any] = []  # No update has followed these yet.
        self.reads = ProgramReads(partial(self._agent.faults.nonfinite_seen, self._adapter))
        self._running = RunningState(self._agent, self._models.buffers, self._finder)
        self.outputs = ModelOutputs(self._agent, self._adapter, self._recording, self.reads)
        self.spike_ranks = Ranks(self._store, "spike")
        self.norm = math.nan  # That of the gradients which the latest check read.
        self.was_clean = True  # That check found nothing non-finite, on any rank.
        self.was_put_off = False  # That check came ahead of compiled code, and left its bad gradients to a later one.
        self.met_unseen_ops = self.has_met_model = False
        self._ranks = Ranks(self._store, "nonfinite")
        self.has_stages = False  # Each rank runs some of a pipeline's stages.
        self._pending: PendingUpdate | None = None
        self._shared: SharedFault | None = None  # The ranks can agree only while they are at a check.
        self._traced_ahead: dict[str, OriginTrace] = {}  # This gradient was followed back ahead of its update.
        self._clipping: tuple[Any, float] | None = None  # `clip_grad_norm_` has found this norm, and had this bound.
        self._batch: Moment | None = None  # The latest batch, if it trains nothing.
        self._has_seen_backward = False

    def tell_ranks(self, demand: Demand) -> None:
        """Tell the other ranks what this one checks for."""
        self._ranks.set_armed(self._mode.is_checking)
        self.spike_ranks.set_armed(demand.until_spike)

    def loss_computed(self, loss: Any) -> None:
        self._agent.faults.loss_computed(self._adapter, loss)
        self.losses.append(loss)

    def backward_ended(self) -> None:
        if self.outputs.is_busy:  # They were a part of the step.
            self.outputs.forget()
        self._recording.backward_ended()
        if not self._has_seen_backward:
            self._has_seen_backward = True
            self.weights.training_began()
            with self._agent.error_boundary:
                self._foreign.report_gap()

    def pipeline_seen(self) -> None:
        self.has_stages = True

    @property
    def can_stop_all_ranks(self) -> bool:
        """Whether a NaN that this rank put into its gradients would be skipped by every rank."""
        store = self._store
        return (store.is_whole or store.may_be_whole()) and not self._foreign.taker

    def gradients_clipped(self, norm: Any, bound: float) -> None:
        self._clipping = norm, bound

    def check(self, pending: PendingUpdate) -> bool:
        """Check an update, and return whether to skip it."""
        _, gradients, named, scale, rate, carried, trailing, taken, *_ = self._pending = pending
        if taken is None and self._models.gradient_takers.entries:
            self._pending = pending._replace(taken=self._taken.take())
        weights, is_sharded = self.weights, self._models.is_sharded or taken is not None
        unread = weights.unread
        flawed = weights.take_flawed() if weights.flawed else ()
        besides = [each.tensor for each in unread] if unread else []
        are_plain = type(rate) in _PLAIN and type(carried) in _PLAIN
        numbers = [] if are_plain else [each for each in (rate, carried) if is_readable(each)]
        if clipping := self._clipping:
            self._clipping = None
            numbers.append(clipping[0])
        read = partial(self._read_with_trailing, trailing) if trailing else self._read
        running = self._running.tensors() if self._models.buffers.has_running else ()
        sums = read(gradients, besides, numbers, running)
        if pending.is_ahead and not (scale or flawed) and self._puts_off(sums.norm):
            self._pending = None
            return False
        self.norm = math.hypot(sums.norm, sums.norm_besides)
        if not are_plain:
            values = iter(sums.numbers)
            rate, carried = (next(values) if is_readable(each) else _as_float(each) for each in (rate, carried))
        # A rank of a sharded job has only its own part of the gradients.
        norm = sums.norm / carried if gradients and carried and not is_sharded else None
        # A clipped norm is only the bound. If it is not, the clipping was of other gradients or by another norm.
        if clipping and norm and math.isclose(norm, clipping[1], rel_tol=_CLIPPING_ERROR):
            norm = max(norm, sums.numbers[-1])
        is_clean, remote = sums.are_finite and not flawed, []
        if self._agent.job:
            remote = self._meet_ranks(pending, is_clean, votes_always=is_sharded or self.has_stages)
            is_clean = is_clean and not remote
        self.was_clean = is_clean
        why = self._why_no_skip
        try:
            if is_clean:
                if not sums.is_state_finite:
                    self._running.trace_spoiled()
                if self._batch:
                    self._look_over_batch()
                is_finite = bool(gradients or self.losses)
                evidence = Update(is_finite=is_finite, loss=sums.loss, norm=norm, learning_rate=rate, why_no_skip=why)
            else:
                own = as_suspects(named())
                suspects = [*remote, *own] if remote and remote[0].kind == "loss" else [*own, *remote]
                spoiled = [*flawed, *unread]
                evidence = Update(
                    suspects, spoiled, scale, loss=sums.loss, norm=norm, learning_rate=rate, why_no_skip=why
                )
            return self._agent.faults.check(self._adapter, evidence)
        finally:
            if self._shared:
                self._shared.leave()
            self._pending = self._shared = None
            if unread:
                weights.were_checked()
            self._cut(bool(gradients), _IN_BACKWARD if private.in_backward() else "")

    def puts_off(self, gradients: list[Gradient]) -> bool:
        """Return whether these, which compiled code has yet to apply, are bad and so are to be checked later."""
        return self._puts_off(read_back((), [each.tensor for each in as_suspects(gradients)]).norm)

    def _puts_off(self, norm: float) -> bool:
        """Every replica has the same gradients, and so does the same. A rank with a part of them would be alone."""
        self.was_put_off = not (math.isfinite(norm) or self._models.is_sharded or self.has_stages)
        return self.was_put_off

    def _meet_ranks(self, pending: PendingUpdate, is_clean: bool, votes_always: bool) -> list[Suspect]:
        """Return what stands for another rank's fault.

        Replicas all get a NaN through their all-reduce, and need vote only then. Other ranks must at every update.
        """
        store, number = self._store, pending.number
        if not store.is_whole and (debugged := store.take_census()):
            self._agent.report_gap(standing_down.RANKS_GAP, standing_down.missing_ranks(debugged, store.size))
        if not votes_always:
            if not is_clean:
                self._shared = SharedFault(self._ranks)
            return []
        bad = None if is_clean else self._first_bad(as_suspects(pending.named()))
        vote = self._ranks.agree(number, "clean" if bad is None else "loss" if bad.kind == "loss" else "gradient")
        outcome = None if vote == "clean" else vote
        if outcome or not is_clean:
            self._shared = SharedFault(self._ranks, has_voted=True, ballot=outcome and str(number))
        return [Suspect(outcome, f"a {outcome} on another rank", ELSEWHERE)] if outcome else []

    def _why_no_skip(self) -> str:
        """Return that. The ranks agree on a spike in a vote of its own."""
        pending, shared = self._pending, self._shared
        if reason := (pending and pending.why_no_skip) or self._foreign.why_no_skip():
            return reason
        return standing_down.NOT_ALL_RANKS if shared and not shared.is_on_all_ranks() else ""

    def check_weights(self, named: Gradients) -> None:
        """Check the weights that an update has changed, unless it was a safe one."""
        if suspects := self.weights.update_ended(named):
            self._agent.faults.check(self._adapter, Update(weights=suspects))

    def find_origin(self, bad: Suspect) -> OriginTrace:
        if bad.kind == "weight":
            return self.weights.find_origin(bad)
        if bad.name in self._traced_ahead and not self._recording.backward_passes:
            return self._traced_ahead[bad.name]
        pending = self._pending
        taken = (pending and pending.taken) or ()
        # A loss scaler's overflow may yet turn out to be no fault.
        is_fault = not (bad.is_unused or (bad.kind == "gradient" and pending and pending.scale))
        return self._finder.find_origin(bad, self._shared, is_fault and self._agent.setup.ends_at_fault, taken)

    def _read(self, tensors: Many, besides: Many = (), numbers: Many = (), state: Many = ()) -> Readback:
        pending = self._tracer.pending
        others = [each.ends for each in pending.ops] if pending.ops else ()
        sums = read_back(self.losses, tensors, others, besides, numbers, state)
        if pending.ops:
            pending.forget() if math.isfinite(sums.others) else pending.settle()
        return sums

    def _read_with_trailing(self, weights: Many, own: Many, besides: list[Any], *rest: Many) -> Readback:
        """Read, and follow a later optimizer's fault back now: after this update the step cannot be replayed."""
        graded = [weight for weight in weights if weight.grad is not None]
        sums = self._read(own, besides + [weight.grad for weight in graded], *rest)
        self._traced_ahead = {}
        if sums.are_finite or not (sums := self._read(own, besides, *rest)).are_finite:
            return sums
        # An optimizer that is left over from an earlier run may still have that run's bad gradients.
        used = [each for each in graded if self._models.weight_names.get(each) or id(each) in self._recording.known]
        if bad := first_nonfinite(self._named(used)):
            self._traced_ahead = {bad.name: self._finder.find_origin(bad, None, self._agent.setup.ends_at_fault)}
        return sums

    def _cut(self, has_gradients: bool, obstacle: str = "", is_same_batch: bool = False) -> None:
        """Let go of what has been checked. An `obstacle` says why no replay could have repeated it."""
        obstacle = _UNSEEN_OPS if self._recording.cut() else obstacle
        self.met_unseen_ops = bool(obstacle)
        obstacle = obstacle or (_NO_BACKWARD if has_gradients and not self._has_seen_backward else "")
        # Tracing would turn compilation off, and so change the results of a healthy run.
        if obstacle and not (self._compiler.exists or self._mode.why_partial):
            self._mode.give_up_replays(obstacle)
        self.losses, self.was_put_off = [], False
        self._batch = None
        self.reads.recording_cut(is_same_batch)
        self._models.buffers.recording_moved_on()

    def pass_over(self) -> bool:
        """Let an update go unchecked. Its step was recorded, if at all, only for Health or in case of an exception."""
        if self._mode.is_recording:
            self._recording.cut()
            self._batch = None
            self._models.buffers.recording_moved_on()
        return self._agent.faults.check(self._adapter, Update())

    def forget(self) -> None:
        self.outputs.forget()
        self._recording.clear()
        self.losses = []
        self._batch = None

    def check_after_hand_update(self) -> None:
        """Check the losses that are left, and the weights that the program has written."""
        self.check(PendingUpdate(0, [], list)) if self._mode.is_checking else self.pass_over()

    def check_early(self) -> bool:
        """Let go of the passes so far, as when many large batches are accumulated. Return whether they were finite."""
        recording = self._recording
        if are_finite := not recording.backward_passes or self._read(self._all_gradients()).are_finite:
            if recording.backward_passes:
                self._models.buffers.recording_moved_on()
            recording.cut(is_early=True)
        recording.raise_limits()
        return are_finite

    def _all_gradients(self) -> list[Any]:
        weights = (weight for weight, _ in self._models.weight_names.items() if weight.is_leaf)
        return [gradient for weight in weights if (gradient := weight.grad) is not None and is_readable(gradient)]

    def model_called(self, call: ModelCall, moment: Moment) -> None:
        recording, agent, latest = self._recording, self._agent, self._batch
        if self._batch is not None and moment != self._batch:
            calls = self._look_over_batch()
            if not any(each.losses for each in calls) and (moment.batch is not None or not agent.has_optimizer):
                trains = agent.has_optimizer
                recording.drop_batch([each for each in recording.calls if each.moment.batch is not None or not trains])
        self._batch = moment if moment.batch is not None or not agent.has_optimizer else None
        if self.reads.has_reported:
            self.reads.batch_began()
        if self._batch or not self._has_seen_backward:
            self.has_met_model = True
            self.outputs.expect(call, begins_batch=moment != latest)

    def _look_over_batch(self) -> list[Call]:
        calls = [call for call in self._recording.calls if call.moment == self._batch] if self._batch else []
        if calls and not any(call.losses for call in calls):
            self.reads.look_over(calls)
        return calls

    def end_evaluation(self) -> None:
        """Let go of an evaluation batch, so that it keeps no model alive while another is built, as in a sweep."""
        recording = self._recording
        if recording.calls and self._batch and self._batch.batch is not None and not recording.backward_passes:
            self.outputs.settle()
            self._look_over_batch()
            self.forget()

    def program_ended(self) -> None:
        self.outputs.settle()
        self.reads.confirm_doubt()
        self._look_over_batch()

    def before_zero_grad(self, weights: list[Any]) -> None:
        """Check gradients that no update has used and that are about to be thrown away, as to skip a batch."""
        graded = [weight for weight in weights if weight.grad is not None]
        if not graded or self._read([weight.grad for weight in graded]).are_finite:
            return
        bad = self._first_bad(self._named(graded))
        own = {id(weight.grad) for weight in graded}
        if bad is None or not read_back((), [each for each in self._all_gradients() if id(each) not in own]).are_finite:
            return  # Another optimizer is still to be given the same NaN.
        self.reads.gradients_dropped(bad, self._recording.calls[-1])
        self._agent.faults.gradients_dropped(self._adapter)
        self._cut(has_gradients=False, is_same_batch=True)

    def _first_bad(self, gradients: list[Suspect]) -> Suspect | None:
        return first_nonfinite([*(Suspect("loss", "loss", each) for each in self.losses), *gradients])

    def _named(self, weights: list[Any]) -> list[Suspect]:
        return [Suspect("gradient", f"{self._models.name_of(each)}.grad", each.grad) for each in weights]


def _as_float(number: object) -> float | None:
    return float(number) if isinstance(number, Real) else None


def first_nonfinite(suspects: Sequence[Suspect]) -> Suspect | None:
    return next((each for each in suspects if each.tensor is ELSEWHERE or flaws_of(each.tensor)), None)
