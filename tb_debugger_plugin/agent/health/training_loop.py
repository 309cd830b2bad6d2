"""The rules on whether a step's work reaches the weights, which judge each sample together."""

from collections.abc import Callable, Collection

from msgspec import structs

from ...schema.catalog import Line, user_line
from ...schema.health import Finding, HealthSample
from ..contract import LocatesUpdates
from ..program import Program
from ..stacks import user_stack
from ..values import Value
from .gradients import GradientRules
from .rates import Rates
from .rounding import Rounding
from .unchanged import Unchanged


class LoopRules:
    """Holds those rules. A cause that stops all the weights is given without its effects."""

    def __init__(self, program: Program) -> None:
        self.rates, self.gradients = Rates(program), GradientRules(program)
        self.unchanged = Unchanged(program, self.rates)
        self._program, self._rounding = program, Rounding()
        self._first_step: int | None = None
        self._passes_before = 0
        self._update_line: Line | None = None  # It stands in for a line that is not known.

    def sample_began(self) -> None:
        self._passes_before = self._program.steps.backward_passes

    def update_began(self) -> None:
        stacks = (each.update_stack() for each in LocatesUpdates.among(self._program.adapters))
        self._update_line = self._update_line or user_line(next(filter(None, stacks), ()) or user_stack())

    def symptoms(
        self,
        sample: HealthSample,
        narrow: Collection[str],
        sides: Callable[[str], tuple[Value, Value]],
        is_viewed: bool,
    ) -> list[Finding]:
        """The `narrow` weights have 16 bits. `sides` gives some elements of one, before and after the update."""
        self._first_step = sample.step if self._first_step is None else self._first_step
        age, passes = sample.step - self._first_step, self._program.steps.backward_passes - self._passes_before
        self.rates.judge(sample, self._update_line)
        discarded = self.gradients.discarded(sample.step, age, passes)
        found = [self.gradients.nothing_trained(sample, age) if discarded is None else discarded]
        if not found[0] or any(each.gradient_norm for each in sample.weights):
            rounded = self._rounded(sample, age, narrow, sides)
            found += [rounded, *self.unchanged.symptoms(sample, age, is_viewed, is_rounded=rounded is not None)]
        return [structs.replace(each, line=each.line or self._update_line) for each in found if each]

    def _rounded(
        self, sample: HealthSample, age: int, narrow: Collection[str], sides: Callable[[str], tuple[Value, Value]]
    ) -> Finding | None:
        rounding, placements = self._rounding, self.unchanged.placements
        updated = (each for each in sample.weights if each.is_optimized and each.update_norm is not None)
        moving = [each for each in updated if each.gradient_norm and placements.get(each.name) != "paused"]
        for weight in moving:
            if weight.name in narrow and not rounding.is_healthy:
                rounding.measure(*sides(weight.name), weight.size, self.unchanged.line_of(weight))
        symptom = rounding.symptom(sample.step, age, sum(each.size for each in moving))
        if moving:
            self._program.findings.looked("rounded_updates", rounding.why_open)
        return None if self.rates.is_rising or self.rates.latest == 0 else symptom
