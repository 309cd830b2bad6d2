"""The rules `never_changes` and `no_gradient`. All the weights that one cause keeps from learning are one finding."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...schema.catalog import AFTER_UPDATE, BEFORE_UPDATE, Line, user_line
from ...schema.control import Breakpoint
from ...schema.health import Finding, HealthSample, Rule, WeightHealth
from ..contract import Placement
from ..program import Program
from .rates import Rates

# An optimizer or a task may take its turn only now and then, so unasked, a weight gets so many steps to change.
_SOON, _LATE = 12, 32
_NAMED = 3


class _Cause(NamedTuple):
    rule: Rule
    text: str  # It has no word that depends on how many weights there are.
    remedy: str


_FREEZE = "or make them untrainable if they are meant to be frozen."
_LEFT_OUT: Mapping[Placement | None, _Cause] = {
    "left_out": _Cause(
        "never_changes", "trainable, but in no optimizer", f"Give the weights to the optimizer, {_FREEZE}"
    ),
    "unregistered": _Cause(
        "never_changes",
        "in no optimizer, since parameters() does not look into a plain list or dict",
        "Keep them in an nn.ModuleList, nn.ModuleDict or nn.ParameterList.",
    ),
    "replaced": _Cause(
        "never_changes",
        "in no optimizer, which still has the weights that were replaced",
        "Make the optimizer after the model's last change.",
    ),
}
_IDLE = _Cause("never_changes", "in an optimizer that has never stepped", "Call that optimizer's step() too.")
_DEAD = _Cause(
    "never_changes",
    "the gradient is exactly 0, since every ReLU unit of {dead} is dead",
    "Revive that layer: look at its bias, its initialization and its input's scale.",
)
_BLOCKED = _Cause(
    "never_changes",
    "the gradient is exactly 0, though later layers get one",
    "Look for what has no slope after it, such as a rounding, a sign, a clamp or a factor of 0.",
)
_NO_RATE = _Cause("never_changes", "the learning rate is 0", "Set a rate above 0, and step its schedule if it has one.")
_LOW_RATE = _Cause("never_changes", "a learning rate of {rate:.2g} moves no weight at all", "Raise the rate.")
_NO_UPDATE = _Cause("never_changes", "the optimizer turns every gradient into an update of 0", "Check its rate.")
_DROPPED = _Cause(
    "never_changes",
    "every step begins with the same weights, and its update is thrown away",
    "Hand the weights that a step returns to the next one.",
)
_CUT_OFF = _Cause(
    "no_gradient",
    "trainable, but cut off from the loss",
    f"Look for a detach, a stop_gradient or a result that is not used after these weights, {_FREEZE}",
)
_NOT_CALLED = _Cause("no_gradient", "trainable, but the layer is never called", "Call the layer, or remove it.")


class Unchanged:
    """Knows which weights have changed since they were first sampled, and says why the others have not."""

    def __init__(self, program: Program, rates: Rates) -> None:
        self.placements: Mapping[str, Placement] = {}
        self.first_norms: dict[str, float] = {}
        self._program, self._rates = program, rates
        self._changed: set[str] = set()
        self._has_kept_any = False  # An update has lasted until a later step.
        self._graded: set[str] = set()  # These have had a gradient other than 0.
        self._called: set[str] = set()

    def place(self, placements: Mapping[str, Placement]) -> None:
        for name, placement in placements.items():
            if placement == "replaced" != self.placements.get(name):  # What is known was of its namesake.
                self._changed.discard(name)
                self.first_norms.pop(name, None)
        self.placements = placements

    def note(self, name: str, norm: float, has_moved: bool = False) -> bool:
        """Return whether the weight has changed for the first time."""
        differs = self.first_norms.setdefault(name, norm) != norm
        self._has_kept_any |= differs
        is_first = name not in self._changed and (differs or has_moved)
        if is_first:
            self._changed.add(name)
        return is_first

    def is_untrained(self, name: str, norm: float) -> bool:
        """Return whether a weight is still as the first sample found it, or was frozen in every sample."""
        return bool(self.first_norms) and name not in self._changed and self.first_norms.get(name, norm) == norm

    def symptoms(self, sample: HealthSample, age: int, is_viewed: bool, is_rounded: bool) -> Iterator[Finding]:
        """`age` is the number of steps since the first sample. Updates that are rounded away have their own rule."""
        dead = next((each.name for each in sample.layers if each.activation == "relu" and each.stuck == 1), "")
        groups: dict[_Cause, list[WeightHealth]] = {}
        waiting: dict[Rule, str] = {}
        for weight, cause, wait in self._causes(sample, bool(dead)):
            if is_rounded and cause in (_LOW_RATE, _NO_UPDATE):
                continue
            if age >= wait or (is_viewed and cause not in (_IDLE, _DROPPED)):
                groups.setdefault(cause, []).append(weight)
            elif cause is not _DROPPED:  # At the first step that is always so.
                waiting.setdefault(cause.rule, f"{weight.name} is given {wait} steps to learn")
        for rule in ("never_changes", "no_gradient") if sample.weights else ():
            self._program.findings.looked(rule, waiting.get(rule, ""))
        total = sum(each.size for each in sample.weights if self.placements.get(each.name) != "aside")
        for (rule, why, remedy), weights in groups.items():
            first, is_one = weights[0], len(weights) == 1
            if rule == "no_gradient":
                what, point = "gets no gradient" if is_one else "get no gradient", BEFORE_UPDATE
            else:
                what, point = "never learns" if is_one else "never learn", AFTER_UPDATE
            share = sum(each.size for each in weights) / total
            why = why.format(dead=dead, rate=self._rates.latest)
            text = f"{_listed(weights)} ({100 * share:.3g}% of the parameters) {what}: {why}."
            line = self.line_of(first)
            yield Finding(rule, first.name, text, sample.step, line, Breakpoint(point), 1, first.layer, remedy)

    def _causes(self, sample: HealthSample, has_dead: bool) -> Iterator[tuple[WeightHealth, _Cause, int]]:
        """Yield each weight that does not learn, with the cause and the steps that it is given to disprove that."""
        self._graded.update(each.name for each in sample.weights if each.gradient_norm)
        self._called.update(each.name for each in sample.layers)
        learning = [each for each in sample.weights if each.name in self._graded]
        layers, lines = {each.layer for each in learning}, set(map(self.line_of, learning))
        # Behind the first layer that learns, a branch may be unused by design, as a library's pooler often is.
        leading = set(itertools.takewhile(lambda name: name not in layers, (each.name for each in sample.layers)))
        for weight in sample.weights:
            placement, gradient = self.placements.get(weight.name), weight.gradient_norm
            if placement == "aside" or weight.update_norm is None:
                continue
            if not (self._has_kept_any or placement) and weight.update_norm > 1e-4 * weight.norm:
                yield weight, _DROPPED, _SOON
            elif (
                gradient == 0 and weight.is_optimized and placement not in _LEFT_OUT
            ):  # Weight decay may still move it.
                if weight.name not in self._graded and (has_dead or (self._changed and weight.layer in leading)):
                    yield weight, _DEAD if has_dead else _BLOCKED, _SOON
            elif weight.name in self._changed:  # It only rests, as another task's head does.
                continue
            elif placement in ("held", "paused") and not weight.is_optimized:
                if gradient:  # Otherwise its turn has not come.
                    yield weight, _IDLE, _SOON
            elif gradient is None and not self._is_called(weight):
                yield weight, _NOT_CALLED, _LATE
            elif placement in _LEFT_OUT:
                if gradient is not None:  # With neither a gradient nor an optimizer, it is a target network's.
                    yield weight, _LEFT_OUT[placement], 0
            elif not weight.is_optimized and self._program.steps.has_optimizer:
                is_used = gradient is not None or weight.layer in self._called
                yield weight, _LEFT_OUT["left_out"], _SOON if is_used else _LATE
            elif gradient is None:
                is_plain = weight.layer in leading or self.line_of(weight) not in lines
                yield weight, _CUT_OFF, _SOON if is_plain else _LATE
            elif not (self._changed or self._rates.is_rising) and gradient > max(1e-4 * weight.norm, 1e-6):
                rate = self._rates.latest
                is_meant = rate == 0 and not self._rates.line  # No schedule has set it.
                cause = _NO_UPDATE if rate is None else _LOW_RATE if rate else _NO_RATE
                yield weight, cause, _LATE if is_meant else _SOON

    def _is_called(self, weight: WeightHealth) -> bool:
        """Return False only for a layer that would have been seen. Attention uses its `out_proj` without a call."""
        is_layer = weight.layer != weight.name and weight.layer in self._program.publisher.catalog.tensors
        return not (is_layer and self._called) or weight.layer.removesuffix(".out_proj") in self._called

    def line_of(self, weight: WeightHealth) -> Line | None:
        info = self._program.publisher.catalog.tensors.get(weight.name)
        return user_line(info.stack) if info else None


def _listed(weights: Sequence[WeightHealth]) -> str:
    names = [each.name for each in weights]
    *others, last = names if len(names) <= _NAMED else [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1:,} more"]
    return f"{', '.join(others)} and {last}" if others else last
