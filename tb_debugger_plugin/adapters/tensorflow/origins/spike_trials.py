"""This runs the pass of a spiking step again, on other rows of its batch or on an earlier batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import tensorflow as tf

from ....agent.contract import Agent, ReplayedPass
from ....agent.values import Value
from ....schema.moment import Moment
from .. import devices, private
from ..graphs.annotations import layers_among
from ..values import TensorValue
from .entries import Executed, numbers_of
from .finder import OriginFinder
from .journal import Journal
from .passes import Pass, passes_of
from .trials import Trial, results_of

_NOT_KEPT = "the ops of this step were not kept"
_IN_PARTS = "its gradients are a sum over several passes"


class SpikeTrials:
    """It reads the journal, so it must be asked while the update is being checked."""

    def __init__(self, agent: Agent, journal: Journal, finder: OriginFinder) -> None:
        self._agent, self._journal, self._finder = agent, journal, finder

    def keep_batch(self, most_bytes: int) -> list[Any] | None:
        with private.unobserved():
            last = passes_of(self._journal.unbroken(), self._agent.moment)[-1]
            if self._finder.batches.is_shared or not last.by_row:
                return None
            tensors = [shares[0] for shares in last.by_row]
            count = min(size := len(tensors[0]), most_bytes * size // (sum(map(devices.bytes_of, tensors)) or 1))
            return [devices.on_host(tf.gather(each, tf.range(count))) for each in tensors] if count else None

    def replay_pass(self, measure: Literal["loss", "gradient_norm"]) -> ReplayedPass:
        """For a gradient norm, the largest gradient stands for all."""
        journal, batches = self._journal, self._finder.batches
        with private.unobserved():
            entries, size_of = journal.unbroken(), _total if measure == "loss" else _norm
            suspect = max(journal.losses if measure == "loss" else journal.gradients, key=size_of, default=None)
            maker = next((each for each in entries if any(one is suspect for one in results_of(each))), None)
            if suspect is None or maker is None:
                return ReplayedPass(_NOT_KEPT)
            guilty, tensors = self._finder.shown_pass(maker)
            batch = batches.batch_of(guilty)
            found = ReplayedPass(
                "", batch, [*tensors, *self._eager_outputs(guilty)], (), guilty.size or 0, len(journal.losses)
            )
        if measure != "loss" and guilty.moment.part:
            return found._replace(why_not=_IN_PARTS)
        if not guilty.by_row:
            return found._replace(why_not="the rows of this step's batch were not seen")
        run = partial(_measure, Trial(guilty, suspect), size_of)
        return found._replace(
            measure=lambda rows: run(partial(guilty.rearranged, rows)),
            measure_kept=lambda kept: run(partial(guilty.filled_from, kept)) if guilty.fits(kept) else None,
            describe=lambda blame: batches.examples_of(guilty, batch, lambda _: blame),
        )

    def _eager_outputs(self, guilty: Pass) -> list[tuple[str, Value, Moment]]:
        """While nothing is tapped, no stop can be shown and no output is named. A layer's last op then stands in."""
        found: dict[str, Value] = {}
        for op in guilty.entries:
            is_forward = isinstance(op, Executed) and op.is_in_forward_pass and op.type != "ReadVariableOp"
            if not (is_forward and op.outputs and (value := numbers_of(op.outputs[0]))):
                continue
            if self._agent.demand.taps:
                found |= dict.fromkeys(layers_among(self._journal.infos_of(op.outputs[0])), value)
            elif (info := self._agent.listing.known(op.setting.layer)) and (info.shape or ())[1:] == value.shape[1:]:
                found[info.name] = value
        return [(name, value, guilty.moment) for name, value in found.items()]


def _measure(trial: Trial, size_of: Callable[[Any], float], changes: Callable[[], dict[int, Any]]) -> float | None:
    with private.unobserved():
        result = trial.suspect_with(changes)
        return None if result is None else size_of(result)


def _total(loss: Any) -> float:
    return float(TensorValue(loss).numpy().astype(float).sum())


def _norm(gradient: Any) -> float:
    return TensorValue(gradient).norm() if gradient.dtype.is_floating else 0.0
