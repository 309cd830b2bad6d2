"""Beginning each pass, checking its eager update, and noticing bad values that led to no update."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from ....agent.contract import Agent, FrameworkAdapter, ModelCall, OptimizerCall, Suspect, Update
from ....agent.faults.nonfinite.handled import Results
from .. import private
from ..graphs.functions import TESTS
from ..optimizers import eager_numbers
from ..recording.earlier_values import first_values
from ..recording.journal import Journal
from ..recording.records import Record, RecordedCall, RecordedOp
from ..values import flaws_of
from .outputs import Outputs
from .variables import Variables
from .writes import Writes

_MOST_LOSSES = 4096
_NOT_COMPUTED = (private.EAGER_CONSTANT, "Const", "Identity", "ReadVariableOp", "OptionalGetValue")


class PassTracker:
    """The way of every model's call to the agent, and the owner of the eager losses that wait for an update."""

    def __init__(self, agent: Agent, adapter: FrameworkAdapter, journal: Journal, variables: Variables) -> None:
        self._agent, self._adapter, self._journal, self._variables = agent, adapter, journal, variables
        self.writes = Writes(agent, adapter, journal, variables)
        self.outputs = Outputs(agent, adapter, journal)
        self._losses: list[Any] = []  # Unlike the journal's, they outlast the records of their pass.
        self._earlier_losses = 0  # This many of them belong to earlier batches.
        self._has_differentiated = False  # A loss has been differentiated since the latest model call.

    def model_called(self, call: ModelCall) -> None:
        self.review()
        self._has_differentiated = False
        self._earlier_losses = len(self._losses)
        self._agent.model_called(call)
        self._journal.begin_pass(is_evaluation=self._agent.moment.batch is not None)
        self.outputs.model_called(call)

    def review(self) -> None:
        """Report a NaN that the ops since the latest model call have made, if no update has followed it."""
        records = self._journal.unreviewed()
        self._journal.mark_reviewed()
        is_unused = len(records) > 1 if self._journal.has_step_ended else not self._has_differentiated
        is_unused &= not self.outputs.review(records)
        if is_unused and self._agent.demand.until_nan and (found := _unused_scalar(records)):
            suspect = Suspect("value", "a value that no update used", found[0])
            self._agent.faults.nonfinite_seen(self._adapter, suspect, found[1])
        self.writes.review()

    def loss_differentiated(self, loss: Any) -> None:
        self._agent.faults.loss_computed(self._adapter, loss)
        self._has_differentiated = True
        self.writes.by_hand.differentiated()
        if self._agent.demand.until_nan:
            self._journal.add_loss(loss)
            self._losses = [*self._losses[-_MOST_LOSSES:], loss]
        else:
            self._losses = []

    def check_gradients(
        self, suspects: list[Suspect], call: OptimizerCall | None, is_shared: bool, why_no_skip: str
    ) -> bool:
        """Hand eager gradients to the fault policy, and return whether to skip their update."""
        losses = self._take_losses(suspects)
        update = Update(suspects, scale=call.scale if call else None, why_no_skip=lambda: why_no_skip)
        if self._agent.demand.until_nan and suspects:
            gradients = [each.tensor for each in suspects]
            loss, norm, rate = eager_numbers(call and call.optimizer, losses, gradients)
            if math.isfinite(norm):  # Then so is every gradient, and none need be read again.
                suspects = [each._replace(tensor=None) for each in suspects]
            is_whole = not (is_shared or (call and call.is_accumulating))
            update = update._replace(gradients=suspects, loss=loss, norm=norm if is_whole else None, learning_rate=rate)
            self._journal.begin_check(gradients)
        try:
            return self._agent.faults.check(self._adapter, update)
        finally:
            self._journal.end_check(was_update=True)

    def check_weights(self, handles: list[Any]) -> None:
        earlier = {key: each.value for key, each in first_values(self._journal.records).items()}
        weights = [self._variables.suspect(each, earlier.get(id(each))) for each in handles]
        self._agent.faults.check(self._adapter, Update(weights=weights))

    def _take_losses(self, gradients: Sequence[Suspect]) -> list[Any]:
        """Take the update's losses. If its gradients are finite, the program has skipped an earlier batch's bad one."""
        losses, self._losses = self._losses, []
        count, self._earlier_losses = self._earlier_losses, 0
        skipped = list(filter(flaws_of, losses[:count]))
        if not skipped or self._adapter.first_nonfinite(gradients):
            return losses
        faults = self._agent.faults
        faults.gradients_dropped(self._adapter)
        for loss in skipped:
            faults.nonfinite_seen(self._adapter, Suspect("value", "loss", loss), "a skipped batch")
        for loss in losses[count:]:
            faults.loss_computed(self._adapter, loss)
        return losses[count:]


def _unused_scalar(records: Sequence[Record]) -> tuple[Any, Hashable] | None:
    """Return a bad scalar, such as a loss, that the program has not dealt with, and the place that made it."""
    unchecked = (each for each in records if not (isinstance(each, RecordedCall) and each.has_checked_losses))
    scalars = [(output, record) for record in unchecked for output in record.outputs if _is_scalar(output)]
    makers = {id(output): record for output, record in scalars}

    def inputs_of(value: Any) -> list[Any]:
        return list(filter(_is_scalar, makers[id(value)].inputs))

    def is_computed(value: Any) -> bool:
        if id(value) not in makers:
            return False
        return getattr(makers[id(value)], "type", "") not in _NOT_COMPUTED or any(map(flaws_of, inputs_of(value)))

    results = Results(lambda value: bool(flaws_of(value)), inputs_of, is_computed)
    if (found := results.first_unhandled(results.loose_ends([output for output, _ in scalars]))) is None:
        return _tested(records)
    maker = makers[id(found)]
    return found, maker.where if isinstance(maker, RecordedOp) else maker.function.name


def _tested(records: Sequence[Record]) -> tuple[Any, Hashable] | None:
    """Return a bad tensor whose test was reduced to one answer, as for skipping a batch. Any other test is a mask."""
    ops = [each for each in records if isinstance(each, RecordedOp)]
    answers = [each for each in ops if each.type in ("Any", "All") and isinstance(each.outputs[0], private.EagerTensor)]
    reduced = {id(each.inputs[0]) for each in answers if not private.rank_of(each.outputs[0])}
    tests = (each for each in ops if each.type in TESTS and id(each.outputs[0]) in reduced)
    return next(((each.inputs[0], each.where) for each in tests if flaws_of(each.inputs[0])), None)


def _is_scalar(tensor: Any) -> bool:
    return isinstance(tensor, private.EagerTensor) and not private.rank_of(tensor) and tensor.dtype.is_floating
