"""Turning symptoms that last into findings, and withdrawing a finding that no longer holds."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from ...schema.catalog import AFTER_UPDATE, BEFORE_UPDATE, Catalog, user_line
from ...schema.health import Finding, HealthSample, Rule
from . import rules
from .findings import Findings
from .unchanged import Unchanged

IN_A_ROW = 3
_OF_LAYERS: tuple[Rule, ...] = ("dead_relu", "saturated")
_OF_GRADIENTS: tuple[Rule, ...] = ("vanishing_gradient", "exploding_gradient")
_OF_UNCHANGED: tuple[Rule, ...] = ("no_gradient", "never_changes")
_OF_WEIGHTS: tuple[Rule, ...] = (*_OF_GRADIENTS, *_OF_UNCHANGED, "nothing_trained", "rounded_updates")
_OF_THE_CODE: tuple[Rule, ...] = ("stale_gradients", "double_softmax", "eval_mode")  # These stay once they are found.


class _Streak(NamedTuple):
    """A symptom, and how many samples in a row have shown it or, if that is negative, have been without it."""

    finding: Finding
    length: int


class Judge:
    """Follows each symptom through the samples of a run, which it is given in order."""

    def __init__(self, findings: Findings, catalog: Catalog, unchanged: Unchanged) -> None:
        self.is_unsure = False  # The latest sample has left something open that the next may settle.
        self._findings, self._catalog, self._unchanged = findings, catalog, unchanged
        self._has_samples = self._has_layers = False
        self._streaks: dict[Hashable, _Streak] = {}

    def add(self, sample: HealthSample, others: Sequence[Finding]) -> None:
        """Judge a sample. `others` are the symptoms that take more than the sample to see, and have their lines."""
        began_at_zero = {name for name, norm in self._unchanged.first_norms.items() if not norm}
        symptoms = [*rules.of_layers(sample), *rules.exploding(sample), *rules.vanishing(sample, began_at_zero)]
        self._note_outcomes(sample)
        shown = {each.key: each for each in (*map(self._with_line, symptoms), *others)}
        self.is_unsure = False
        for finding in shown.values():
            self._holds(finding)
        measured = set(_measured(sample))
        for key, streak in list(self._streaks.items()):
            if key not in shown and (streak.finding.tensor in measured or key not in self._findings.standing):
                self._is_absent(streak)

    def _note_outcomes(self, sample: HealthSample) -> None:
        for layer in sample.layers:
            if layer.activation:
                self._findings.looked("dead_relu" if layer.activation == "relu" else "saturated")
        self._has_samples = True
        self._has_layers |= bool(sample.layers)
        for rule in _OF_GRADIENTS if sample.weights else ():
            self._findings.looked(rule)

    def program_ended(self) -> None:
        for rule in _OF_LAYERS if self._unchanged.first_norms and not self._has_layers else ():
            self._findings.looked(rule, "no layer was seen, as in compiled code")
        for rule in _OF_WEIGHTS if self._has_samples and not self._unchanged.first_norms else ():
            self._findings.looked(rule, "no weight's gradient was seen, as under DeepSpeed")

    def note_weight(self, name: str, norm: float, has_moved: bool = False) -> None:
        if self._unchanged.note(name, norm, has_moved):
            for rule in _OF_UNCHANGED:
                self._forget((rule, name, None))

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
    yield from ("loss", BEFORE_UPDATE, AFTER_UPDATE) if sample.weights else ()
    for each in sample.weights:
        if each.update_norm is not None and math.isfinite(each.gradient_norm or 0):
            yield each.name
