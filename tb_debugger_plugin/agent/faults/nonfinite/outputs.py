"""The NaNs and +Infs in a model's output: a fault of a program that never trains, and a finding of one that does.

Which kind of program it is shows only later. So the fault is reported at once but ends nothing, and is taken back if
training follows.
"""

from collections.abc import Callable
from typing import NamedTuple

from ....schema.catalog import Line
from ....schema.moment import Moment
from ....schema.origin import Origin
from ...console import warn
from ...contract import ModelCall
from ...program import Program
from .. import report
from ..diagnosis import Fault
from ..response import Responder
from . import intent
from .unused import UnusedValues

_TAKEN_BACK = "the program has begun to train, so the {} in its model's output ahead of that is no fault."


class _Standing(NamedTuple):
    origin: Origin
    moment: Moment
    is_made_up: bool
    responder: Responder


class Outputs:
    """Counts the model calls whose outputs were looked at, and answers the bad ones."""

    def __init__(self, program: Program, unused: UnusedValues, count_checks: Callable[[], int]) -> None:
        self.checked = 0
        self.cleaned = 0  # So many of those held a NaN or +Inf that the program dealt with, or came of a dummy input.
        self.bad = 0  # So many held one that it did not deal with.
        self.standing: list[_Standing] = []  # These faults hold unless the program goes on to train.
        self._program, self._unused, self._count_checks = program, unused, count_checks
        self._dummies: dict[tuple[Line, ...], bool] = {}  # Whether the call at each place is a dummy pass.
        self._printed: set[tuple[Line, ...]] = set()

    @property
    def has_trained(self) -> bool:
        steps = self._program.steps
        return bool(steps.backward_passes or steps.optimizer_id or self._count_checks())

    def is_wanted(self, call: ModelCall) -> bool:
        steps = self._program.steps
        is_for_training = steps.has_optimizer and call.records_gradients and call.in_training_mode
        return steps.is_evaluating or not (is_for_training or self.has_trained)

    def passed(self, count: int, were_cleaned: bool) -> None:
        self.checked += count
        self.cleaned += count * were_cleaned

    def failed(
        self,
        diagnose: Callable[[], Fault],
        stack: tuple[Line, ...],
        is_used: bool,
        moment: Moment,
        responder: Responder,
    ) -> Fault | None:
        """Return the fault to respond to, if there is one. Later ones are mostly the first one's effects."""
        is_excused = not is_used and (intent.expects_nans(stack) or self._is_dummy(diagnose, stack))
        self.passed(1, is_excused)
        if is_excused:
            return None
        self.bad += 1
        if self.has_trained:
            self._unused.add(stack, moment, diagnose)
            if stack not in self._printed and self._unused.latest:
                self._printed.add(stack)
                warn(report.as_text(self._unused.latest().origin, moment.step, (), moment.batch))
        elif responder.wants_output_fault:
            fault = diagnose()
            self.standing.append(_Standing(fault.origin, moment, intent.is_made_up(fault.batch), responder))
            return fault
        return None

    def take_back_if_training(self) -> None:
        """Make findings of the standing faults, unless they came of made-up inputs."""
        if not self.has_trained:
            return
        standing, self.standing = self.standing, []
        for each in standing:
            each.responder.take_back()
            if not each.is_made_up:
                self._unused.add_known(each.origin, each.moment)
        warn(_TAKEN_BACK.format(standing[0].origin.born))

    def _is_dummy(self, diagnose: Callable[[], Fault], stack: tuple[Line, ...]) -> bool:
        if stack not in self._dummies:
            self._dummies[stack] = intent.passes_blank(stack) and intent.is_made_up(diagnose().batch)
        return self._dummies[stack]
