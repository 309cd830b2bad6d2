"""The rule `rate_collapsed`: the learning rate has fallen to nothing, and the run has gone on for long since."""

import math

from ...schema.catalog import BEFORE_UPDATE, Line
from ...schema.control import Breakpoint
from ...schema.health import Finding, HealthSample
from ..program import Program
from ..timeline import is_known

_NOTHING, _LOW_RATE = 1.001e-4, 1.001e-5  # The first is relative to the peak, which a search for a rate may have set.
_LITTLE, _TIMES_AS_LONG = 10, 4  # A rate so many times higher counts too, once it has lasted so much longer.
_NO_PACE, _SLOW = 1e-5, 1e-2  # Updates also shrink as the gradients do, so they must fall further.
_FEWEST_STEPS = 8
_REMEDY = "If the schedule counts epochs, step it once an epoch. If it counts updates, give it the whole run's."


class _Fall:
    """The course of a number since its peak."""

    def __init__(self) -> None:
        self.peak = self.latest = 0.0
        self.peak_step = 0
        self.since: int | None = None  # From this step on it has been next to nothing.
        self._has_declined = False  # A number that drops to nothing at once has been switched off.

    def add(self, step: int, level: float, is_nothing: bool) -> None:
        self.latest = level
        if level >= self.peak:
            self.peak, self.peak_step, self.since, self._has_declined = level, step, None, False
        elif not is_nothing:
            self.since, self._has_declined = None, True
        elif self.since is None and self._has_declined:
            self.since = step


class Rates:
    """Follows the leading optimizer's rate. Where that is out of sight, as in Optax, its updates' size stands in."""

    def __init__(self, program: Program) -> None:
        self.latest: float | None = None
        self.is_rising = False
        self.line: Line | None = None  # The schedule's.
        self.due_step: int | None = None  # A sample at this step may settle the rule.
        self._program = program
        self._follows_loss = False
        self._found: Finding | None = None
        self._step, self._optimizer, self._first_step, self._peak_gradient = -1, 0, 0, 0.0
        self._rate, self._low_rate, self._pace = _Fall(), _Fall(), _Fall()

    def schedule_seen(self, line: Line | None, follows_loss: bool) -> None:
        self.line = line or self.line
        self._follows_loss |= follows_loss

    def judge(self, sample: HealthSample, update_line: Line | None) -> None:
        self._add(sample)
        findings = self._program.findings
        if finding := self._finding(self.line or update_line):
            findings.add(finding)
        elif self._found and self._fall.since is None:  # It was only a pause.
            findings.withdraw(self._found.key)
        self._found = finding or self._found

    @property
    def _fall(self) -> _Fall:
        return self._pace if self.latest is None else self._low_rate if self._rate.since is None else self._rate

    def _add(self, sample: HealthSample) -> None:
        if (optimizer := id(self._program.steps.leader.current[0])) != self._optimizer:
            self._optimizer, self._first_step, self._step = optimizer, sample.step, sample.step - 1
            self._rate, self._low_rate, self._pace, self._found = _Fall(), _Fall(), _Fall(), None
        for step, *_, rate in self._program.timeline.latest:
            if step > self._step and is_known(rate):
                self.is_rising, self.latest = self.latest is not None and rate > self.latest, rate
                nothing = min(_NOTHING * self._rate.peak, _LOW_RATE)
                self._rate.add(step, rate, rate <= nothing)
                self._low_rate.add(step, rate, rate <= _LITTLE * nothing)
        self._step = sample.step
        updated = [each for each in sample.weights if each.is_optimized and each.update_norm is not None]
        update = math.hypot(*(each.update_norm or 0 for each in updated))
        gradient = math.hypot(*(each.gradient_norm or 0 for each in updated))
        if gradient and math.isfinite(update + gradient):
            has_converged = gradient < _SLOW * self._peak_gradient
            self._pace.add(sample.step, update, update <= _NO_PACE * self._pace.peak and not has_converged)
            self._peak_gradient = gradient if update == self._pace.peak else self._peak_gradient

    def _finding(self, line: Line | None) -> Finding | None:
        """Return it once the time at nothing is a third of the run, which no schedule's last stretch is."""
        step, fall = self._step, self._fall
        is_slow = self._pace.latest <= _SLOW * self._pace.peak  # Else other groups of weights have rates of their own.
        self.due_step = None
        if fall.peak:
            self._program.findings.looked("rate_collapsed")
        if self._follows_loss or not is_slow:
            return None
        if fall.since is None:
            is_falling = fall.latest < _SLOW * fall.peak
            self.due_step = step + max(_FEWEST_STEPS, (step - self._first_step) // 4) if is_falling else None
            return None
        before = fall.since - self._first_step
        wait = max(_FEWEST_STEPS, before * _TIMES_AS_LONG if fall is self._low_rate else before // 2)
        if step < fall.since + wait:
            self.due_step = min(fall.since + wait, step + max(_FEWEST_STEPS, (step - self._first_step) // 4))
            return None
        what = "The norm of an update" if self.latest is None else "The learning rate"
        text = (
            f"{what} has fallen from {fall.peak:.2g} at step {fall.peak_step:,} to {fall.latest:.2g}. It has been next "
            f"to nothing since step {fall.since:,}, and the run has gone on for {step - fall.since:,} more steps."
        )
        point = Breakpoint(BEFORE_UPDATE)
        return Finding("rate_collapsed", BEFORE_UPDATE, text, fall.since, line, point, remedy=_REMEDY)
