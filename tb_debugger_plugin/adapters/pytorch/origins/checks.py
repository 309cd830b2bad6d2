"""This makes the one check of a PyTorch step, and lets go of the recording that the check has cleared."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from numbers import Real
from typing import Any, TypeAlias

from ....agent.contract import Agent, FrameworkAdapter, RankVote, Suspect, Update
from ....schema.moment import Moment
from ..compiler import Compiler
from ..models import Models
from ..replay.entries import Entry
from ..replay.ranks import Ranks
from ..replay.readings import Readings
from ..replay.recording import Recording
from ..values import TorchValue, is_readable
from .finder import ELSEWHERE, OriginFinder
from .sums import Sums, read_sums
from .tracer import Tracer
from .weights import Weights

Named: TypeAlias = Callable[[], list[Suspect]]

_PLAIN = (float, type(None))
_CLIPPING_ERROR = 0.02  # This allows for gradients in bfloat16.
_NO_BACKWARD = "an update's gradients came from no backward pass that could be replayed"


class Checks:
    """It reads the sums, and hands the policy the suspects themselves only if a sum is not finite."""

    def __init__(
        self,
        agent: Agent,
        adapter: FrameworkAdapter,
        parts: tuple[Models, Tracer, Recording, Compiler, Weights, OriginFinder],
    ) -> None:
        self.losses: list[Any] = []  # No update has followed these yet.
        self.readings, self.ranks = Readings(self._sighted), Ranks("nonfinite")
        self.spike_ranks = Ranks("spike")
        self.norm = math.nan  # This is the norm of the gradients that the latest check read.
        self.clipping: tuple[Any, float] | None = None  # `clip_grad_norm_` has found this norm, and had this bound.
        self._agent, self._adapter = agent, adapter
        self._models, self._tracer, self._recording, self._compiler, self._weights, self._finder = parts
        self._batch: Moment | None = None  # This is the batch that trains nothing, if the latest one is such.
        self._has_seen_backward = self.met_unseen_ops = False

    def _sighted(self, suspect: Suspect, site: Hashable, moment: Moment | None) -> None:
        self._agent.faults.nonfinite_seen(self._adapter, suspect, site, moment)

    def backward_ended(self) -> None:
        self._has_seen_backward = True
        self._recording.backward_passes += 1
        self._weights.backward_ended()

    def check(
        self,
        gradients: list[Any],
        name: Named,
        scale: Callable[[], float] | None,
        update: int,
        trailing: Sequence[Any],
        rate: Any,
        carried: Any,
    ) -> bool:
        """Says whether to skip the update. `name` gives the gradients as suspects, and `update` counts updates.

        `trailing` are the weights of other optimizers, which may go on to apply gradients of the same backward pass.
        The learning `rate`, and the loss scale that is still `carried` by the gradients, are each a number, a tensor
        or None if unknown.
        """
        agent, weights, finder = self._agent, self._weights, self._finder
        unread, doubted, weights.bad_from_start = weights.unread, weights.bad_from_start, []
        besides = [each.tensor for each in unread] if unread else []
        are_plain = type(rate) in _PLAIN and type(carried) in _PLAIN
        numbers = () if are_plain else [each for each in (rate, carried) if is_readable(each)]
        clipping, self.clipping = self.clipping, None
        if clipping:
            numbers = [*numbers, clipping[0]]
        if trailing:
            sums = self._read_with_trailing(gradients, besides, numbers, trailing)
        else:
            sums = self._read(gradients, besides, numbers)
        self.norm = math.hypot(sums.norm, sums.norm_besides)
        if not are_plain:
            read = iter(sums.numbers)
            rate, carried = (next(read) if is_readable(each) else _as_float(each) for each in (rate, carried))
        # A rank of a sharded job has only its own part of the gradients.
        norm = sums.norm / carried if gradients and carried and not self._models.is_sharded else None
        # A clipped norm is only the bound. If it is not, the clipping was of other gradients or by another norm.
        if clipping and norm and math.isclose(norm, clipping[1], rel_tol=_CLIPPING_ERROR):
            norm = max(norm, sums.numbers[-1])
        is_clean, remote = sums.are_finite and not doubted, []
        if self._models.is_sharded:
            verdict = self.ranks.agree(update, "clean" if sums.are_finite else self._verdict(name()))
            finder.all_ranks_replay = lambda: verdict not in (None, "clean")
            if verdict in ("gradient", "loss"):
                is_clean, remote = False, [Suspect(verdict, f"a {verdict} on another rank", ELSEWHERE)]
        elif agent.job and not is_clean:
            finder.all_ranks_replay = cache(lambda: self.ranks.agree(update, "gradient") is not None)
        try:
            if is_clean:
                if self._batch:
                    self._look_over_batch()
                is_finite = bool(gradients or self.losses)
                return agent.faults.check(
                    self._adapter, Update(is_finite=is_finite, loss=sums.loss, norm=norm, learning_rate=rate)
                )
            suspects = [*remote, *name()] if remote and remote[0].kind == "loss" else [*name(), *remote]
            evidence = Update(suspects, [*doubted, *unread], scale, loss=sums.loss, norm=norm, learning_rate=rate)
            return agent.faults.check(self._adapter, evidence)
        finally:
            finder.all_ranks_replay, weights.unread = None, []
            self._cut(has_gradients=bool(gradients))

    def _read(self, tensors: Sequence[Any], besides: Sequence[Any] = (), numbers: Sequence[Any] = ()) -> Sums:
        pending = self._tracer.pending
        sums = read_sums(self.losses, tensors, pending.ends() if pending.ops else (), besides, numbers)
        if pending.ops:
            pending.forget() if math.isfinite(sums.others) else pending.settle()
        return sums

    def _read_with_trailing(
        self, own: list[Any], besides: list[Any], numbers: Sequence[Any], weights: Sequence[Any]
    ) -> Sums:
        """After this update the step cannot be replayed, so a later optimizer's fault is followed back now."""
        graded = [weight for weight in weights if weight.grad is not None]
        sums = self._read(own, besides + [weight.grad for weight in graded], numbers)
        self._finder.prepared = None
        if sums.are_finite or not (sums := self._read(own, besides, numbers)).are_finite:
            return sums
        # An optimizer that is left over from an earlier run may still have that run's bad gradients.
        used = [each for each in graded if self._models.weight_names.get(each) or id(each) in self._recording.known]
        if bad := first_nonfinite(self._named(used)):
            self._finder.prepared = bad.name, self._finder.find_origin(bad)
        return sums

    def _verdict(self, gradients: list[Suspect]) -> RankVote:
        bad = first_nonfinite([*self._loss_suspects(), *gradients])
        return "clean" if bad is None else "loss" if bad.kind == "loss" else "gradient"

    def _cut(self, has_gradients: bool) -> None:
        recording, finder = self._recording, self._finder
        recording.cut()
        self.met_unseen_ops = bool(recording.obstacle)
        if has_gradients and not (self._has_seen_backward or finder.late_start):
            recording.obstacle = recording.obstacle or _NO_BACKWARD
        # Tracing would turn compilation off, and so change the results of a healthy run.
        if recording.obstacle and not (self._compiler.exists or finder.late_start):
            finder.trace_from_now_on(recording.obstacle)
        recording.obstacle, self.losses, self._batch = "", [], None
        self.readings.has_sighted = self.readings.has_sighted_any = self.readings.is_loss_scaled = False
        self._models.buffers.is_start_of_recording = False

    def pass_over(self) -> None:
        """The step was recorded only for Health or in case of an exception, and has come to its update."""
        self._recording.cut()
        self._recording.obstacle, self._batch = "", None
        self._models.buffers.is_start_of_recording = False

    def forget(self) -> None:
        self._recording.clear()
        self.losses, self._batch = [], None

    def make_room(self) -> None:
        """The recording holds too much, as when many large batches are accumulated. They are checked early."""
        recording = self._recording
        if not recording.backward_passes or self._read(self._all_gradients()).are_finite:
            self._models.buffers.is_start_of_recording &= not recording.backward_passes
            recording.cut(is_early=True)
        recording.make_room()

    def _all_gradients(self) -> list[Any]:
        weights = (weight for weight, _ in self._models.weight_names.items() if weight.is_leaf)
        return [gradient for weight in weights if (gradient := weight.grad) is not None and is_readable(gradient)]

    def model_called(self, moment: Moment) -> None:
        recording, agent = self._recording, self._agent
        if self._batch is not None and moment != self._batch:
            entries = self._look_over_batch()
            if not any(entry.losses for entry in entries) and (moment.batch is not None or not agent.has_optimizer):
                recording.drop_batch([each for each in recording.entries if self._trains_nothing(each.moment)])
        self._batch = moment if moment.batch is not None or not agent.has_optimizer else None
        self.readings.has_sighted = False

    def _trains_nothing(self, moment: Moment) -> bool:
        return moment.batch is not None or not self._agent.has_optimizer

    def _look_over_batch(self) -> list[Entry]:
        entries = [entry for entry in self._recording.entries if entry.moment == self._batch] if self._batch else []
        if entries and not any(entry.losses for entry in entries):
            self.readings.look_over(entries)
        return entries

    def end_evaluation(self) -> None:
        """Another model is being built, as in a sweep, so the recording must not keep the last one alive."""
        if self._batch is not None and self._batch.batch is not None and not self._recording.backward_passes:
            self._look_over_batch()
            self.forget()

    def program_ended(self) -> None:
        self._look_over_batch()
        if suspects := self._weights.at_end():
            self._agent.faults.check(self._adapter, Update(weights=suspects))

    def before_zero_grad(self, weights: list[Any]) -> None:
        """The program is about to throw gradients away that no update has used, as it does to skip a batch."""
        graded = [weight for weight in weights if weight.grad is not None]
        if not graded or self._read([weight.grad for weight in graded]).are_finite:
            return
        bad = first_nonfinite([*self._loss_suspects(), *self._named(graded)])
        own = {id(weight.grad) for weight in graded}
        if bad is None or not read_sums((), [each for each in self._all_gradients() if id(each) not in own]).are_finite:
            return  # Another optimizer is still to be given the same NaN.
        readings, had_sighted = self.readings, self.readings.has_sighted
        if not (readings.has_sighted_any or (bad.kind == "gradient" and readings.is_loss_scaled)):
            readings.report(bad, self._recording.entries[-1])
        self._agent.faults.gradients_dropped(self._adapter)
        self._cut(has_gradients=False)
        readings.has_sighted = had_sighted

    def _loss_suspects(self) -> list[Suspect]:
        return [Suspect("loss", "loss", each) for each in self.losses]

    def _named(self, weights: list[Any]) -> list[Suspect]:
        return [Suspect("gradient", f"{self._models.name_of(each)}.grad", each.grad) for each in weights]


def _as_float(number: object) -> float | None:
    return float(number) if isinstance(number, Real) else None


def first_nonfinite(suspects: Sequence[Suspect]) -> Suspect | None:
    for each in suspects:
        if each.tensor is ELSEWHERE or (is_readable(each.tensor) and TorchValue(each.tensor).flaws()):
            return each
    return None
