"""This runs the pass of a spiking step again, on other rows of its batch or on an earlier batch."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from ....agent.contract import Agent, ReplayedPass
from ....agent.stacks import resolved
from .. import private
from ..origins.finder import OriginFinder
from ..replay.entries import Entry, Held
from ..replay.player import mean_of
from ..replay.recording import Recording
from .passes import Pass
from .rows import Rows

_NOT_RECORDED = "the step's passes were not recorded"


class _Kept(NamedTuple):
    """These are the first rows of one tensor of an earlier batch, on the host."""

    rows: Any
    axis: int
    is_merged: bool  # In the tensor as it was given, the first two axes were one.


class SpikeTrials:
    """It reads the recording, so it must be asked while the update is being checked."""

    def __init__(self, agent: Agent, recording: Recording, finder: OriginFinder) -> None:
        self._agent, self._recording, self._finder = agent, recording, finder

    def _passes(self) -> list[Entry]:
        """Gives the last entry of each."""
        return [each for each in self._recording.entries if any(loss is not None for loss in each.losses)]

    def keep_batch(self, most_bytes: int) -> list[_Kept] | None:
        if not (passes := self._passes()) or self._finder.why_no_trials():
            return None
        rows = Rows(Pass(self._recording.entries, passes[-1]), ())
        count = min(rows.size, most_bytes * rows.size // (sum(each.tensor.nbytes for each in rows.tensors) or 1))
        kept = []
        with private.unobserved():
            for held in rows.tensors if count else ():
                tensor, axis = rows.laid_out(held)
                kept.append(_Kept(tensor.narrow(axis, 0, count).to("cpu", copy=True), axis, rows.axis_in(held) is None))
        return kept or None

    def replay_pass(self, measure: Literal["loss", "gradient_norm"], losses: int, is_scaled: bool) -> ReplayedPass:
        """The update has so many `losses`. If they are scaled, a replay gives multiples of them."""
        finder, entries = self._finder, self._recording.entries
        if not (passes := self._passes()):
            return ReplayedPass(_NOT_RECORDED)
        why_not = finder.why_no_trials()
        if measure == "loss" or why_not or len(passes) == 1:
            last = max(passes, key=_real_loss)
        else:
            last = max(passes, key=lambda each: self._measure(Pass(entries, each), measure, {}) or 0)
        given, tensors = Pass(entries, last), []
        if not why_not:
            replay = finder.new(given.entries, None)
            replay.shows, replay.only_moment = True, last.moment
            finder.play(replay, with_backward=self._agent.setup.shows_faults)
            tensors = replay.tensors(only_batch=replay.differs)
            why_not = replay.failure and f"the step could not be run again: {replay.failure}"
        rows, batch, describe = finder.witness.of_spike(given, tensors, self._agent.moment.part + 1)
        stack = resolved((given.calls or [last])[0].stack)
        found = ReplayedPass(
            why_not or _why_no_rows(given, rows), batch, tensors, stack, rows.size, losses, describe=describe
        )
        if found.why_not:
            return found
        scale = 1.0
        if is_scaled and measure == "loss":
            scale = (self._measure(given, measure, {}) or math.nan) / (_real_loss(last) or math.nan)
        run = partial(self._measure, given, measure, scale=scale)
        return found._replace(
            measure=lambda chosen: run(rows.rearranged(chosen)),
            measure_kept=lambda kept: run(instead) if (instead := _in_place_of(rows, kept)) else None,
        )

    def _measure(self, given: Pass, measure: str, substitutes: Mapping[Held, Any], scale: float = 1.0) -> float | None:
        replay = self._finder.new(given.entries, None, shows=False)
        replay.substitutes, replay.measures_gradients = substitutes, measure != "loss"
        self._finder.play(replay, with_backward=replay.measures_gradients)
        result = replay.gradient_norm if replay.measures_gradients else replay.loss
        return None if replay.failure or result is None else result / scale


def _real_loss(entry: Entry) -> float:
    return sum(mean_of(each) for each in entry.losses if each is not None)


def _why_no_rows(given: Pass, rows: Rows) -> str:
    if given.has_side_door:
        return "a part of the loss leaves its module by a hook or an attribute, so other rows cannot be tried"
    return "" if rows.size else "no tensor with a row for each example was seen to go into the model"


def _in_place_of(rows: Rows, kept: Sequence[_Kept]) -> dict[Held, Any]:
    """Gives nothing if the earlier batch had other tensors. Its lengths may differ, and then the trial may fail."""
    if len(kept) != len(rows.tensors):
        return {}
    found = {}
    with private.unobserved():
        for held, (tensor, axis, is_merged) in zip(rows.tensors, kept, strict=True):
            filled = tensor.index_select(axis, torch.arange(rows.size) % tensor.shape[axis])
            filled = filled.flatten(0, 1) if is_merged else filled
            if (filled.dtype, filled.ndim) != (held.tensor.dtype, held.tensor.ndim):
                return {}
            found[held] = filled.to(held.tensor.device).requires_grad_(held.requires_grad)
    return found
