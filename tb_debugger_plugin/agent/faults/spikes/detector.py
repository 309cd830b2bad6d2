"""The spike rule of each optimizer, and a few earlier batches to compare a spike with."""

from collections import deque
from collections.abc import Callable

from msgspec import structs

from ....schema.catalog import BEFORE_UPDATE, user_line
from ....schema.control import Breakpoint
from ....schema.health import Finding
from ....tensors.dtypes import Array
from ...stacks import user_stack
from ...steps import Steps
from ...timeline import Numbers, is_known, joined
from .explanation import described
from .rule import Spike, SpikeRule

_MOST_OPTIMIZERS = 16
_KEPT_BATCHES = 3


class SpikeDetector:
    """The run's spike rules. Each optimizer has its own, since a GAN's two losses have little in common."""

    def __init__(self, sensitivity: float, steps: Steps, publish: Callable[[Finding], None]) -> None:
        self.sensitivity = sensitivity
        self._steps = steps
        self.pending: Numbers | None = None  # These have been checked since the latest update was judged.
        self._publish = publish
        self._rules: dict[int, SpikeRule] = {}
        self._batches: dict[int, deque[tuple[int, list[Array]]]] = {}
        self._finding: Finding | None = None

    def start_over(self, optimizer: int | None = None) -> None:
        """Forget the history of a new optimizer, or of all for a new model."""
        for key in [each for each in self._rules if optimizer in (None, each)]:
            del self._rules[key]
            self._batches.pop(key, None)

    def set_sensitivity(self, sensitivity: float) -> None:
        if sensitivity != self.sensitivity:
            self.sensitivity = sensitivity
            self.start_over()

    def add(self, numbers: Numbers) -> None:
        self.pending = joined(self.pending, numbers) if self.pending else numbers

    def drop_pending(self) -> None:
        self.pending = None

    def take(self) -> tuple[SpikeRule, int, float | None, float | None]:
        """Return the rule for the update that is about to be applied, and what it is to judge."""
        assert self.pending is not None
        (step, loss, norm, _), self.pending = self.pending, None
        if (rule := self._rules.get(self._steps.optimizer_id)) is None:
            if len(self._rules) == _MOST_OPTIMIZERS:
                self.start_over(next(iter(self._rules)))
            rule = self._rules[self._steps.optimizer_id] = SpikeRule(self.sensitivity)
        return rule, step, loss if is_known(loss) else None, norm if is_known(norm) else None

    def keep_batch(self, step: int, batch: list[Array]) -> None:
        if batch:
            self._batches.setdefault(self._steps.optimizer_id, deque(maxlen=_KEPT_BATCHES)).append((step, batch))

    def batch_before(self, step: int) -> tuple[int, list[Array]] | None:
        """Return the latest kept batch from before that step, with its own."""
        kept = self._batches.get(self._steps.optimizer_id, ())
        return next((each for each in reversed(kept) if each[0] < step), None)

    def note_applied(self, spike: Spike, step: int) -> None:
        """Make a finding of a spike that is no reason to stop. A later one only adds to the count."""
        if earlier := self._finding:
            text = earlier.text.partition(" The latest")[0] + f" The latest was at step {step}."
            self._finding = structs.replace(earlier, text=text, count=earlier.count + 1)
        else:
            text = f"{described(spike)} Run until spike, or --break-on spike, stops there and explains it."
            self._finding = Finding("spike", "loss", text, step, user_line(user_stack()), _breakpoint(spike))
        self._publish(self._finding)


def _breakpoint(spike: Spike) -> Breakpoint:
    if spike.measure == "loss" and spike.shape == "sudden":
        return Breakpoint("loss", condition=f"loss > {(spike.highest + spike.value) / 2:.3g}")
    return Breakpoint(BEFORE_UPDATE, condition=f"step >= {spike.since}")
