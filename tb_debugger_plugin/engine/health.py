"""This keeps a program's health samples, and turns them into findings. docs/health.md gives each rule."""

import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence

from ..schema.catalog import AFTER_UPDATE, BEFORE_UPDATE, Catalog, user_line
from ..schema.control import Breakpoint
from ..schema.health import Finding, HealthSample, LayerHealth, Rule, WeightHealth

IN_A_ROW = 3
DEAD_SHARE = 0.8
SATURATED_SHARE = 0.7
VANISHING_RATIO = 1e-5
EXPLODING_RATIO = 1e4

_LEASE_SECONDS = 4.0
_SAMPLES = 120
_ROWS = 40_000
_FINDINGS = 500

_Found = tuple[Rule, str, str, Breakpoint]


class Health:
    """It holds one program's recent samples and its findings, and knows whether anyone is looking."""

    def __init__(self) -> None:
        self.samples: deque[HealthSample] = deque()
        self.findings: dict[Hashable, Finding] = {}
        self._wanted_until = 0.0

    def want(self, seconds: float = _LEASE_SECONDS) -> None:
        self._wanted_until = max(self._wanted_until, time.monotonic() + seconds)

    def is_wanted(self) -> bool:
        return time.monotonic() < self._wanted_until

    def add(self, sample: HealthSample, catalog: Catalog) -> None:
        self.samples.append(sample)
        rows = len(sample.layers) + len(sample.weights) + 1
        while len(self.samples) > max(IN_A_ROW, min(_SAMPLES, _ROWS // rows)):
            self.samples.popleft()
        recent = list(self.samples)[-IN_A_ROW:]
        for rule, name, text, point in (*_exploding(sample), *_lasting_faults(recent)):
            info = catalog.tensors.get(name)
            self.find(Finding(rule, name, text, sample.step, user_line(info.stack) if info else None, point))

    def find(self, finding: Finding) -> None:
        known = self.findings.get(finding.key)
        if finding.count > known.count if known else len(self.findings) < _FINDINGS:
            self.findings[finding.key] = finding


def _exploding(sample: HealthSample) -> Iterator[_Found]:
    """One sample is enough: an explosion may leave no time for more."""

    def excess(weight: WeightHealth) -> float:
        ratio = (weight.gradient_norm or 0) / max(weight.norm, 1)
        return 0 if math.isnan(ratio) else ratio

    worst = max(sample.weights, key=excess, default=None)
    if worst and excess(worst) > EXPLODING_RATIO:
        gradient, limit = f"{worst.name}.grad", EXPLODING_RATIO * max(worst.norm, 1)
        text = f"The gradient of {worst.name} explodes: norm {worst.gradient_norm:.3g}, the weight's {worst.norm:.3g}."
        yield (
            "exploding_gradient",
            worst.name,
            text,
            Breakpoint(gradient, condition=f"norm(`{gradient}`) > {limit:.3g}"),
        )


def _lasting_faults(recent: Sequence[HealthSample]) -> Iterator[_Found]:
    if len(recent) < IN_A_ROW:
        return

    def layers(faulty: Callable[[LayerHealth], bool]) -> list[LayerHealth]:
        always = set.intersection(*({each.name for each in sample.layers if faulty(each)} for sample in recent))
        return [layer for layer in recent[-1].layers if layer.name in always]

    def weights(faulty: Callable[[WeightHealth, HealthSample], bool]) -> list[WeightHealth]:
        found = ({each.name for each in sample.weights if faulty(each, sample)} for sample in recent)
        always = set.intersection(*found)
        return [weight for weight in recent[-1].weights if weight.name in always]

    dead = layers(lambda layer: layer.activation == "relu" and (layer.stuck or 0) >= DEAD_SHARE)
    for layer in dead:
        text = f"{layer.stuck:.0%} of the ReLU units of {layer.name} are zero for the whole batch."
        yield "dead_relu", layer.name, text, Breakpoint(layer.name)
    for layer in layers(lambda layer: layer.activation != "relu" and (layer.stuck or 0) >= SATURATED_SHARE):
        text = f"{layer.stuck:.0%} of the {layer.activation} outputs of {layer.name} are saturated."
        yield "saturated", layer.name, text, Breakpoint(layer.name)
    largest = {sample.step: _largest_gradient(sample) for sample in recent}
    faint = weights(
        lambda weight, sample: (
            weight.rank >= 2 and 0 < (weight.gradient_norm or 0) < VANISHING_RATIO * largest[sample.step]
        )
    )
    if faint:  # One cause starves a run of layers: name the worst.
        worst = min(faint, key=lambda weight: weight.gradient_norm or 0)
        text = (
            f"The gradient of {worst.name} vanishes: its norm is {worst.gradient_norm:.2g}, "
            f"while another layer's is {largest[recent[-1].step]:.2g}."
        )
        yield "vanishing_gradient", worst.name, text, Breakpoint(f"{worst.name}.grad")
    for weight in weights(lambda weight, _: weight.gradient_norm is None and weight.update_norm is not None):
        text = f"{weight.name} is trainable but gets no gradient: it is unused, or cut off from the loss."
        yield "no_gradient", weight.name, text, Breakpoint(BEFORE_UPDATE)
    for weight in weights(_gets_gradient_but_stays):
        text = f"{weight.name} gets a gradient but never changes: no optimizer has it, or its learning rate is 0."
        yield "never_changes", weight.name, text, Breakpoint(AFTER_UPDATE)


def _largest_gradient(sample: HealthSample) -> float:
    """Of the kernels that change: the gradient of one that no optimizer has is never zeroed, and grows without end."""
    return max((each.gradient_norm or 0 for each in sample.weights if each.rank >= 2 and each.update_norm), default=0)


def _gets_gradient_but_stays(weight: WeightHealth, _: HealthSample) -> bool:
    """A gradient too faint to move a float32 at a common learning rate is no fault of the optimizer."""
    return weight.update_norm == 0 and (weight.gradient_norm or 0) > max(1e-4 * weight.norm, 1e-6)
