"""Following the updates that a program writes by hand although it has an optimizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ....agent.contract import Agent, Update
from ...common.hand_updates import HandLead
from ...common.identity import Reference
from .. import private
from ..checks.update import UpdateCheck
from ..mode import Mode
from ..models import Models
from ..values import storage_of

_HAS_BEGUN = "the program updates its weights by hand, and has begun to"


@dataclass(eq=False)
class HandUpdates:
    """The program's own update, which the agent takes for one more optimizer.

    A write is seen as the recorder meets it, or else by the version of one weight.
    """

    _agent: Agent
    _mode: Mode
    _models: Models
    _check: UpdateCheck
    check_gradients: Callable[[list[tuple[Any, Any]], str], None] = lambda pairs, why_no_skip: None
    version: int | None = None  # The witness had this after the latest backward pass, which no update has followed.
    is_pending: bool = False  # An optimizer's update is to be reported here.
    _witness: Callable[[], Any] = lambda: None
    _sets_grad: bool = True
    _storages: set[int | None] | None = None
    _is_written: bool = False
    _precedes_optimizer: bool = False  # The latest write was followed by an optimizer's update, as a weight decay is.

    def __post_init__(self) -> None:
        self.lead = HandLead(self._agent, self)  # While they have it, gradients are checked as they are computed.

    def backward_ended(self, sets_grad: bool) -> None:
        self._sets_grad, self._storages = sets_grad, None
        if (witness := self._witness()) is None or not witness.requires_grad:
            if not (weights := self._learning()):
                return
            self._witness = Reference(witness := weights[-1])
        self.version = private.version(witness)

    def _learning(self) -> list[Any]:
        models = self._models
        is_out_of_reach = models.is_sharded or models.gradient_takers.entries or models.threads.are_several
        if is_out_of_reach or not self._agent.has_optimizer:
            return []
        weights = (each for each, _ in models.weight_names.items() if each.requires_grad and each.is_leaf)
        return [each for each in weights if each.grad is not None or not self._sets_grad]

    def before_write(self, targets: Sequence[Any]) -> None:
        """Check the gradients ahead of the first write to a weight, after which their pass cannot be run again."""
        if self._is_written or not any(each.ndim or each.requires_grad for each in targets):
            return
        if self._storages is None:
            self._storages = set(map(storage_of, self._learning())) - {None}
        if self._storages.isdisjoint(map(storage_of, targets)):
            return
        self._is_written = self.is_pending = True
        is_left = self.lead.is_taken or self._precedes_optimizer or self._check.reads.is_loss_scaled
        if self._mode.is_checking and not is_left and not self._check.check_early():
            self.check_gradients([(each, each.grad) for each in self._learning()], _HAS_BEGUN)

    def model_called(self) -> None:
        """End the step, if the weights have been written since its backward pass and that is the program's update."""
        agent, witness = self._agent, self._witness()
        if not (self._is_written or (witness is not None and private.version(witness) != self.version)):
            return
        self.version, self._is_written, self.is_pending = None, False, True
        if not (steps := self.lead.updated_by_hand()):
            return
        self._precedes_optimizer = False
        agent.update_began(self)
        self._check.check_after_hand_update()
        self._models.buffers.update_ended()
        agent.update_ended(self)
        for _ in range(steps - 1):
            agent.updates_ran(self, 1)
            if self._mode.is_checking:
                agent.faults.found_finite(Update())

    def optimizer_stepped(self, optimizer: Any) -> None:
        """Give the lead back. What was written by hand just ahead of this update was a part of its step."""
        self.lead.optimizer_updated(optimizer)
        self._precedes_optimizer = self._is_written
        self._is_written = self.is_pending = False
