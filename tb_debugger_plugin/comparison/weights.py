"""The weights and buffers of both runs, with the verdicts on their starting values and their updates."""

import functools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..tensors.dtypes import Array
from .matching import Pairs
from .rounding import MAGNIFIES, Rounding, Ruling, Upstream, epsilon_of
from .steps import UPDATED, PassPair, Step, is_weight
from .tensors import Distance, Numbers, Tensor, are_sampled_alike, distance_between
from .verdicts import Agreement, Verdict, is_reordered, scales_by_layer

# Adam gives a full-size step to a gradient that is only rounding. So where gradients are not bit-identical, an update
# differs only if this share of the elements that moved did so by more than their own gradients' errors explain.
_SHARE_OF_ELEMENTS = 0.25
_EARLIER_EPSILONS = 8


@dataclass
class Weight:
    """A weight or a buffer as it is now in both runs."""

    a: Tensor
    b: Tensor
    distance: Distance
    gradient: Agreement | None = None  # Of the latest.
    gradient_error: float = 0.0  # The worst so far, since an optimizer's averages remember it.
    element_errors: Array | None = None  # The same, for each element of the sample.
    largest_change: float = 0.0  # Momentum can cancel to a small step, which still has the errors of the large ones.
    # Updates that were bit-identical, so that their sizes have not been read. Each is the new value and the old one.
    unread: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def is_judged(self) -> bool:
        """Whether it gets a verdict. A buffer that is a counter, a random key or a setting shows in its effects."""
        return is_weight(self.a) or (self.a.is_float and self.a.size > 1)

    def note_gradient(self, verdict: Verdict, error_of_all: float) -> None:
        """Note a gradient's verdict. Clipping by the global norm passes the error of all gradients on to each."""
        a, b, distance = verdict.a, verdict.b, verdict.distance
        self.gradient = Agreement(distance, verdict.ruling.differs)
        self.gradient_error = max(self.gradient_error, min(distance.error, 2.0), error_of_all)
        if a and b and 0 < distance.error < math.inf and are_sampled_alike(a, b):
            first, second = a.numbers().sample, b.numbers().sample * verdict.factor
            errors = np.abs(first - second) / np.maximum(np.maximum(np.abs(first), np.abs(second)), 1e-300)
            earlier = 0 if self.element_errors is None else self.element_errors
            self.element_errors = np.maximum(errors.astype(np.float32), earlier)


class Weights:
    """The matched weights and buffers as they are now, each by its name in A."""

    def __init__(self, pairs: Pairs, rounding: Rounding) -> None:
        self.now: dict[str, Weight] = {}
        self.reordered: set[str] = set()  # Those that cannot be compared element by element.
        self._names, self._rounding = {a.name: b.name for a, b in pairs}, rounding
        self._scales: dict[str, float] = {}

    def scaled_distance(self, weight: Weight) -> Distance:
        """Return a weight's distance at its layer's scale, as a bias that cannot learn is moved by rounding alone."""
        return weight.distance.at_scale(self._scales.get(weight.a.entry.layer, 0.0) * math.sqrt(weight.a.size))

    def _drift(self) -> Upstream:
        distances = (self.scaled_distance(each) for each in self.now.values() if each.is_judged)
        return functools.reduce(Upstream.with_distance, distances, Upstream())

    def begin_step(self, a: Step, b: Step) -> list[Verdict]:
        """Judge those that are new, or that the program has changed since the last update."""
        is_first, drift = not self.now, self._drift()
        changed = [each for each in self._take_changes(a, b) if each.is_judged]
        has_trained = bool(a.number or b.number)
        if is_first and has_trained and changed:
            drift = _drift_of_earlier_steps(changed)
        in_layers = (each.a for each in self.now.values() if each.is_judged and each.a.entry.layer)
        scales = scales_by_layer((each.entry.layer, each.root_mean_square) for each in in_layers)
        self._scales, verdicts = scales if has_trained else {}, []
        for weight in changed:
            verdict = self._as_value(weight, drift, is_stored=True)
            if is_reordered(weight.a, weight.b, verdict.distance, verdict.ruling):
                self.reordered.add(self.now.pop(weight.a.name).a.name)
            else:
                verdict.role = "weight" if is_weight(weight.a) else "buffer"
                verdicts.append(verdict)
        self._scales = scales
        return verdicts

    def _take_changes(self, a: Step, b: Step) -> Iterator[Weight]:
        for name, other in self._names.items():
            first, second = a.state.get(name), b.state.get(other)
            if first is None or second is None or name in self.reordered:
                continue
            known = self.now.get(name)
            if known is None or (known.a, known.b) != (first, second):
                weight = self.now[name] = known or Weight(first, second, Distance())
                weight.a, weight.b, weight.distance = first, second, distance_between(first, second)
                yield weight

    def _as_value(self, weight: Weight, upstream: Upstream, is_stored: bool = False) -> Verdict:
        upstream = upstream.with_dtypes(weight.a, weight.b)
        ruling = self._rounding.of_value(self.scaled_distance(weight), upstream, weight.a.size, is_stored)
        role = UPDATED[0] if is_weight(weight.a) else UPDATED[1]
        return Verdict(role, weight.a, weight.b, weight.distance, ruling, upstream)

    def update(self, passes: PassPair, forward: Upstream) -> list[Verdict]:
        """Judge a pass's updates. Those without a gradient, as moving averages, come last: they may follow others."""
        first, second = ({each.name: each for each in run if each.entry.role in UPDATED} for run in passes[:2])
        changed = [each for each in self.now.values() if each.a.name in first or each.b.name in second]
        verdicts, drift = [], None
        for weight in [] if passes.is_cut else sorted(changed, key=lambda each: each.gradient is None):
            if weight.gradient is None and drift is None:
                drift = self._drift().with_all(forward)
            old, earlier = (weight.a, weight.b), Agreement(weight.distance)
            weight.a, weight.b = first.get(weight.a.name, weight.a), second.get(weight.b.name, weight.b)
            weight.distance = distance_between(weight.a, weight.b)
            if weight.is_judged:
                verdicts.append(verdict := self._as_value(weight, drift or Upstream()))
                verdict.sources, verdict.weights, verdict.given = old, earlier, weight.gradient
                if weight.gradient and all(are_sampled_alike(weight.a, each) for each in (weight.b, *old)):
                    verdict.ruling = self._of_update(weight, old)
        return verdicts

    def _of_update(self, weight: Weight, old: tuple[Tensor, Tensor]) -> Ruling:
        """Rule on an update by comparing the changes, since one update is small beside its weight."""
        of_weight, of_change = self._rounding.of_update(epsilon_of(weight.a, weight.b))
        of_change += MAGNIFIES * weight.gradient_error
        if not math.isfinite(weight.distance.error) or weight.distance.is_identical:
            weight.unread += [(weight.a, old[0])] * weight.distance.is_identical
            return Ruling(not weight.distance.is_identical, of_change, "update")
        first, second = changes_of((weight.a, weight.b), old)
        apart, change = first - second, max(first.norm, second.norm)
        earlier = [(after.numbers() - before.numbers()).norm for after, before in weight.unread]
        weight.largest_change, weight.unread = max(weight.largest_change, change, *earlier), []
        allowed = of_weight * weight.distance.norm + of_change * weight.largest_change
        if weight.element_errors is None:
            largest = of_weight * weight.a.digest.largest + of_change * max(first.largest, second.largest)
            differs = apart.norm > allowed or apart.largest > MAGNIFIES * largest
        else:
            moved = np.maximum(np.abs(first.sample), np.abs(second.sample))
            usual = np.maximum(moved, change / math.sqrt(weight.a.size))
            rounded = of_weight * np.abs(weight.a.numbers().sample)
            each = rounded + (of_change + MAGNIFIES * weight.element_errors) * usual
            unexplained = int(np.count_nonzero(np.abs(apart.sample) > each))
            differs = apart.norm > allowed and unexplained > _SHARE_OF_ELEMENTS * int(np.count_nonzero(moved))
        return Ruling(differs, allowed / (change or 1), "update")


def _drift_of_earlier_steps(weights: list[Weight]) -> Upstream:
    """Return the drift from rounding in unrecorded steps: a little in most weights, and a lot in a few elements."""
    usual = statistics.median(each.distance.error for each in weights)
    return Upstream(min(usual, _EARLIER_EPSILONS * epsilon_of(*(each.a for each in weights))), float(usual > 0))


def changes_of(new: tuple[Tensor, Tensor], old: tuple[Tensor, Tensor]) -> tuple[Numbers, Numbers]:
    return new[0].numbers() - old[0].numbers(), new[1].numbers() - old[1].numbers()
