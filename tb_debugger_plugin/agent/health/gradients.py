"""The rules `nothing_trained` and `discarded_gradients`, on a step's gradients as a whole."""

from ...schema.catalog import BEFORE_UPDATE, Line, user_line
from ...schema.control import Breakpoint
from ...schema.health import Finding, HealthSample
from ..program import Program
from ..timeline import is_known

_FEWEST_STEPS = 8
_CONVERGED = 0.1  # Of the first loss. A hinge loss that has come down to 0 by way of this has nothing left to learn.
_NO_LOSS = "Look at the labels and the mask: every target may be ignored, cut off by truncation, or the output itself."
_NO_SLOPE = "Look for what has no slope ahead of the loss, such as a rounding, a clamp, or weights that are all 0."


class GradientRules:
    """Says whether a sampled step's gradients held anything, and whether they all reached an update."""

    def __init__(self, program: Program) -> None:
        self._loss_line: Line | None = None
        self._program = program
        self._first_loss: float | None = None
        self._is_idle = True  # No gradient has been seen yet, or they have ceased while much was left to learn.
        self._trained_at = -1  # The latest step that is known to have had a gradient.
        self._discarded = 0
        self._zeroed_at: Line | None = None
        self._has_kept_all = False  # So it has in some step, and in any other it has only skipped a batch.

    def loss_seen(self, line: Line | None) -> None:
        self._loss_line = line

    def passes_discarded(self, count: int, line: Line | None) -> None:
        self._discarded, self._zeroed_at = self._discarded + count, line

    def discarded(self, step: int, age: int, passes: int) -> Finding | None:
        """Judge the sampled step, which had so many backward passes."""
        count, self._discarded = self._discarded, 0
        self._has_kept_all |= bool(passes) and not count
        if self._has_kept_all or not count or age < _FEWEST_STEPS:
            return None
        if count < passes:
            text = f"{count} of the {passes} backward passes of each step are zeroed before any update has used them."
        else:
            text = "Every backward pass is zeroed before any update has used it, so the optimizer gets nothing."
        remedy, point = "Call zero_grad() only once for each update, right after step().", Breakpoint(BEFORE_UPDATE)
        return Finding("discarded_gradients", BEFORE_UPDATE, text, step, self._zeroed_at, point, remedy=remedy)

    def nothing_trained(self, sample: HealthSample, age: int) -> Finding | None:
        """A loss of 0 alone proves nothing: a policy gradient's is 0 by design."""
        norms = [each.gradient_norm for each in sample.weights if each.is_optimized and each.gradient_norm is not None]
        if not norms:
            return None
        self._program.findings.looked("nothing_trained")
        updates = self._program.timeline.latest
        losses = {step: abs(loss) for step, loss, *_ in updates if is_known(loss)}
        self._first_loss = self._first_loss or next(filter(None, losses.values()), None)
        trained = sample.step if any(norms) else max((step for step, _, norm, _ in updates if norm), default=-1)
        if trained > self._trained_at:
            before = [losses.get(trained - back, 0) for back in range(_FEWEST_STEPS)]
            self._trained_at, self._is_idle = trained, min(before) > _CONVERGED * (self._first_loss or 0)
        steps, loss = min(age + 1, sample.step - self._trained_at), losses.get(sample.step)
        if steps <= _FEWEST_STEPS or not (self._is_idle or (loss or 0) > _CONVERGED * (self._first_loss or 0)):
            return None
        if loss == 0:
            text, remedy = f"The loss and all {len(norms)} gradients have been exactly 0 for {steps:,} steps.", _NO_LOSS
        else:
            though = f", though the loss is {loss:.3g}" if loss else ""
            text, remedy = f"All {len(norms)} gradients have been exactly 0 for {steps:,} steps{though}.", _NO_SLOPE
        info = self._program.publisher.catalog.tensors.get("loss")
        line = self._loss_line or (user_line(info.stack) if info else None)
        return Finding("nothing_trained", "loss", text, sample.step, line, Breakpoint("loss"), remedy=remedy)
