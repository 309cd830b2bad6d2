"""Beginning each pass, and noticing the bad values of an earlier one that led to no update."""

from collections.abc import Sequence
from typing import Any

from ....agent.contract import Agent, FrameworkAdapter, ModelCall, Suspect
from ..recording.journal import Journal
from ..recording.unused_scalars import unused_scalar
from ..values import flaws_of

_MOST_LOSSES = 4096


class PassTracker:
    """The way of every model's call to the agent, and the owner of the eager losses that wait for an update."""

    def __init__(self, agent: Agent, adapter: FrameworkAdapter, journal: Journal) -> None:
        self._agent, self._adapter, self._journal = agent, adapter, journal
        self._losses: list[Any] = []  # Unlike the journal's, they outlast the records of their pass.
        self._earlier_losses = 0  # This many of them belong to earlier batches.
        self._has_differentiated = False  # A loss has been differentiated since the latest model call.

    def model_called(self, call: ModelCall) -> None:
        self.review()
        self._has_differentiated = False
        self._earlier_losses = len(self._losses)
        self._agent.model_called(call)
        self._journal.begin_pass(is_evaluation=self._agent.moment.batch is not None)

    def review(self) -> None:
        """Report a NaN that the ops since the latest model call have made, if no update has followed it."""
        records = self._journal.unreviewed()
        self._journal.mark_reviewed()
        is_unused = len(records) > 1 if self._journal.has_step_ended else not self._has_differentiated
        if is_unused and self._agent.demand.until_nan and (found := unused_scalar(records)):
            suspect = Suspect("value", "a value that no update used", found[0])
            self._agent.faults.nonfinite_seen(self._adapter, suspect, found[1])

    def loss_differentiated(self, loss: Any) -> None:
        self._agent.faults.loss_computed(self._adapter, loss)
        self._has_differentiated = True
        if self._agent.demand.until_nan:
            self._journal.add_loss(loss)
            self._losses = [*self._losses[-_MOST_LOSSES:], loss]
        else:
            self._losses = []

    def take_losses(self, gradients: Sequence[Suspect]) -> list[Any]:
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
