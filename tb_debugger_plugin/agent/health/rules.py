"""The rules that say what is wrong in one sample. docs/reference/health.md gives each of them.

What they yield is only a symptom, which the judge makes a finding if it lasts.
"""

import itertools
import math
from collections.abc import Collection, Iterator

from ...schema.control import Breakpoint
from ...schema.health import Finding, HealthSample, WeightHealth

_DEAD_SHARE = 0.8
_ENOUGH_ROWS = 16  # A healthy unit is zero for most examples, so with fewer than this only a wholly dead layer tells.
_SATURATED_SHARE = 0.7
_VANISHING_RATIO = 1e-5
_EXPLODING_RATIO = 1e4
_NEAR_ZERO = 1e-3


def of_layers(sample: HealthSample) -> Iterator[Finding]:
    for layer in sample.layers:
        name, stuck = layer.name, layer.stuck or 0
        if layer.activation == "relu" and stuck >= (_DEAD_SHARE if layer.rows >= _ENOUGH_ROWS else 1):
            text = f"{stuck:.0%} of the ReLU units of {name} are zero for the whole batch."
            yield Finding("dead_relu", name, text, sample.step, None, Breakpoint(name), layer=name)
        elif layer.activation != "relu" and stuck >= _SATURATED_SHARE:
            text = f"{stuck:.0%} of the {layer.activation} outputs of {name} are saturated."
            yield Finding("saturated", name, text, sample.step, None, Breakpoint(name), layer=name)


def exploding(sample: HealthSample) -> Iterator[Finding]:
    def excess(weight: WeightHealth) -> float:
        ratio = (weight.gradient_norm or 0) / max(weight.norm, 1)
        return 0 if math.isnan(ratio) else ratio

    worst = max(sample.weights, key=excess, default=None)
    if worst and excess(worst) > _EXPLODING_RATIO:
        gradient, limit = f"{worst.name}.grad", _EXPLODING_RATIO * max(worst.norm, 1)
        text = f"The gradient of {worst.name} explodes: norm {worst.gradient_norm:.3g}, the weight's {worst.norm:.3g}."
        point = Breakpoint(gradient, condition=f"norm(`{gradient}`) > {limit:.3g}")
        yield Finding("exploding_gradient", worst.name, text, sample.step, None, point, layer=worst.layer)


def vanishing(sample: HealthSample, began_at_zero: Collection[str]) -> Iterator[Finding]:
    """Find a gradient that vanishes through several layers. Attention's queries and keys merely begin small."""
    kernels = [each for each in sample.weights if each.rank >= 2 and each.gradient_norm]
    if any(each.name in began_at_zero and each.rms < _NEAR_ZERO for each in kernels):
        return  # An adapter or a head that begins at zero passes little back until it has grown.
    # The gradient of a kernel that no optimizer has is never zeroed, and grows without end.
    largest = max((each.gradient_norm or 0 for each in kernels if each.is_optimized), default=0)
    starved: list[WeightHealth] = []
    for is_faint, group in itertools.groupby(kernels, lambda k: (k.gradient_norm or 0) < _VANISHING_RATIO * largest):
        if is_faint and len(run := list(group)) >= (2 if run[0] is kernels[0] else 3):
            starved += run
    if worst := min(starved, key=lambda weight: weight.gradient_norm or 0, default=None):
        text = (
            f"The gradient of {worst.name} vanishes: its norm is {worst.gradient_norm:.2g}, "
            f"while another layer's is {largest:.2g}."
        )
        point = Breakpoint(f"{worst.name}.grad")
        yield Finding("vanishing_gradient", worst.name, text, sample.step, None, point, layer=worst.layer)
