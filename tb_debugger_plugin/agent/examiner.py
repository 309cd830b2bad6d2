"""Having the experiments run in rounds, at the healthy updates that come next."""

from collections.abc import Callable

from ..schema.health import Examined, Rule
from .contract import FrameworkAdapter
from .experiments.examination import EXPERIMENTS, examine
from .program import Program

_MOST_PASSES = 4  # A program may make a new optimizer for each step.
_WEAKEST_FIRST = ("not_applicable", "not_examined", "passed", "found")


class Examiner:
    """Examines one pass of each optimizer in a round, so both of a GAN's, and merges what comes of them."""

    def __init__(self, program: Program, on_begin: Callable[[Rule], None]) -> None:
        self._has_begun = False
        self._program, self._on_begin = program, on_begin
        self._passes: dict[int, list[Examined]] = {}  # By optimizer, for the latest round.
        self._backward_passes = -1  # So many had run at the latest update.

    @property
    def results(self) -> list[Examined]:
        """What has come of the latest round. An experiment that could examine only some of its passes has two."""
        merged: list[Examined] = []
        for of_rule in zip(*self._passes.values(), strict=True):
            merged.append(best := max(of_rule, key=lambda each: _WEAKEST_FIRST.index(each.outcome)))
            left_out = next((each for each in of_rule if each.outcome == "not_examined"), None)
            if left_out and best.outcome == "passed":
                merged.append(Examined(best.rule, "not_examined", f"in another optimizer's pass, {left_out.text}"))
        return merged

    def begin_round(self) -> None:
        """Begin with the update that is being checked."""
        self._has_begun, self._passes, self._backward_passes = True, {}, -1

    def update_passed(self, adapter: FrameworkAdapter) -> None:
        """Examine the update that is being checked, if its turn has come. A finding stays, whatever comes later."""
        steps, findings = self._program.steps, self._program.findings
        # An optimizer that follows another on the same gradients has no pass of its own.
        is_new = steps.optimizer_id not in self._passes and steps.backward_passes != self._backward_passes
        self._backward_passes = steps.backward_passes
        if self._has_begun and is_new and len(self._passes) < _MOST_PASSES:
            earlier = [each for each in findings.standing.values() if each.rule in EXPERIMENTS]
            self._passes[steps.optimizer_id] = examine(self._program, adapter, self._on_begin)
            for finding in earlier:
                findings.add(findings.standing.get(finding.key, finding))
            findings.flush()
