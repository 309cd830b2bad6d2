"""Turning symptoms that last into findings, and withdrawing a finding that no longer holds."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from ...schema.catalog import Catalog, user_line
from ...schema.health import Finding, HealthSample, Rule
from . import rules
from .findings import Findings

IN_A_ROW = 3
# An optimizer or a task may take its turn only now and then, so unasked, a weight gets so many steps to change.
_STEPS_TO_CHANGE = 32
_OF_UNCHANGED: tuple[Rule, ...] = ("no_gradient", "never_changes")
_OF_THE_CODE: tuple[Rule, ...] = ("stale_gradients", "double_softmax", "eval_mode")  # These stay once they are found.


class _Streak(NamedTuple):
    """A symptom, and how many samples in a row have shown it or, if that is negative, have been without it."""

    finding: Finding
    length: int


class Judge:
    """Follows each symptom through the samples of a run, which it is given in order."""

    def __init__(self, findings: Findings, catalog: Catalog) -> None:
        self.is_unsure = False  # The latest sample has left something open that the next may settle.
        self._findings, self._catalog = findings, catalog
        self._streaks: dict[Hashable, _Streak] = {}
        self._first_step: int | None = None
        self._first_norms: dict[str, float] = {}
        self._changed: set[str] = set()

    def add(self, sample: HealthSample, seen_by_adapters: Sequence[Finding], is_viewed: bool) -> None:
        self._first_step = sample.step if self._first_step is None else self._first_step
        for each in sample.weights:
            self.note_weight(each.name, each.norm, has_moved=bool(each.update_norm))
        began_at_zero = {name for name, norm in self._first_norms.items() if not norm}
        symptoms = [*rules.of_layers(sample), *rules.exploding(sample), *rules.vanishing(sample, began_at_zero)]
        if is_viewed or sample.step >= self._first_step + _STEPS_TO_CHANGE:
            symptoms += rules.not_learning(sample, self._changed)
        shown = {each.key: each for each in (*map(self._with_line, symptoms), *seen_by_adapters)}
        self.is_unsure = False
        for finding in shown.values():
            self._holds(finding)
        measured = set(_measured(sample))
        for key, streak in list(self._streaks.items()):
            if key not in shown and (streak.finding.tensor in measured or key not in self._findings.standing):
                self._is_absent(streak)

    def note_weight(self, name: str, norm: float, has_moved: bool = False) -> None:
        if name not in self._changed and (has_moved or self._first_norms.get(name, norm) != norm):
            self._changed.add(name)
            for rule in _OF_UNCHANGED:
                self._forget((rule, name, None))
        self._first_norms.setdefault(name, norm)

    def is_untrained(self, name: str, norm: float) -> bool:
        """Return whether a weight is still as the first sample found it, or was frozen in every sample."""
        return bool(self._first_norms) and name not in self._changed and self._first_norms.get(name, norm) == norm

    @property
    def unchanged(self) -> set[str]:
        """The weights with a finding which says that they do not learn."""
        return {each.tensor for each in self._findings.standing.values() if each.rule in _OF_UNCHANGED}

    def _with_line(self, symptom: Finding) -> Finding:
        info = self._catalog.tensors.get(symptom.tensor)
        return structs.replace(symptom, line=user_line(info.stack)) if info else symptom

    def _holds(self, finding: Finding) -> None:
        earlier = self._streaks.get(finding.key)
        length = max(0, earlier.length) + 1 if earlier else 1
        # An explosion may leave no time for more samples.
        if length >= IN_A_ROW or finding.rule == "exploding_gradient" or finding.key in self._findings.standing:
            self._findings.add(structs.replace(finding, step=earlier.finding.step if earlier else finding.step))
        else:
            self.is_unsure = True
        self._streaks[finding.key] = _Streak(earlier.finding if earlier else finding, length)

    def _is_absent(self, streak: _Streak) -> None:
        key, length = streak.finding.key, min(0, streak.length) - 1
        if key not in self._findings.standing:
            del self._streaks[key]
        elif streak.finding.rule in _OF_THE_CODE:
            return
        elif length <= -IN_A_ROW:
            self._forget(key)
        else:
            self._streaks[key], self.is_unsure = streak._replace(length=length), True

    def _forget(self, key: Hashable) -> None:
        self._streaks.pop(key, None)
        self._findings.withdraw(key)


def _measured(sample: HealthSample) -> Iterable[str]:
    """Yield the tensors that the sample says something of: not those that it lacks, nor those that have gone NaN."""
    yield from (each.name for each in sample.layers if each.stuck is not None and math.isfinite(each.scale))
    for each in sample.weights:
        if each.update_norm is not None and math.isfinite(each.gradient_norm or 0):
            yield each.name
