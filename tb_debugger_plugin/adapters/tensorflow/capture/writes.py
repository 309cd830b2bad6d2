"""What the program writes to its variables besides an optimizer's update: updates by hand, and spoiled buffers."""

from collections.abc import Callable, Sequence
from typing import Any

from ....agent.contract import Agent, FrameworkAdapter, Suspect, Update
from ....agent.faults.nonfinite.origins import TracedOp
from ...common.hand_updates import HandLead
from ...common.identity import IdentityMap
from ..recording.earlier_values import EarlierValue
from ..recording.journal import Journal
from .variables import Variables

_MOST_TRACES = 3  # Of one variable, which may be a mask that is written at every step.


class HandUpdates:
    """The stand-in for the optimizer of a program that has one, and yet applies its gradients by hand."""

    def __init__(self, agent: Agent) -> None:
        self.lead = HandLead(agent, self)
        self._agent = agent
        self._has_gradients = self._has_written = False

    def differentiated(self) -> None:
        self._has_gradients = True

    def weights_written(self) -> None:
        self._has_written |= self._has_gradients

    def optimizer_applied(self, optimizer: object) -> None:
        self.lead.optimizer_updated(optimizer)
        self._has_gradients = self._has_written = False

    def settle(self, check_weights: Callable[[], None]) -> None:
        """Count the update that has followed the latest gradients, if one has."""
        agent = self._agent
        if not (self._has_written and agent.has_optimizer):
            return
        self._has_gradients = self._has_written = False
        if (steps := self.lead.updated_by_hand()) > 1:
            agent.updates_ran(self, steps)
        elif steps:
            agent.update_began(self)
            check_weights()
            agent.update_ended(self)


class Writes:
    """The reader of the journal's writes. It traces a spoiled variable at once, while the ops behind it are there."""

    def __init__(self, agent: Agent, adapter: FrameworkAdapter, journal: Journal, variables: Variables) -> None:
        self.by_hand = HandUpdates(agent)
        self.trace: Callable[[Sequence[Any]], None]  # Fills `origins`, for these handles.
        self.origins: IdentityMap[TracedOp] = IdentityMap()  # By the handle of each variable that is still spoiled.
        self._agent, self._adapter, self._journal, self._variables = agent, adapter, journal, variables
        self._traces: IdentityMap[int] = IdentityMap()

    def take_weights(self) -> list[Suspect]:
        return [self._variables.suspect(each, None) for each in self._journal.take_writes(self._variables.is_trained)]

    def check_weights(self) -> None:
        if self._agent.demand.until_nan and (bad := self._adapter.first_nonfinite(self.take_weights())):
            self._agent.faults.check(self._adapter, Update(weights=[bad]))

    def review(self) -> None:
        """Look at the writes since the latest model call. The fault policy asks for those to trained weights."""
        if self._journal.written or self.origins.entries:
            is_trained = self._variables.is_trained
            if any(map(is_trained, self._journal.written.values())):
                self.by_hand.weights_written()
            if self._note_origins(self._journal.take_writes(lambda handle: not is_trained(handle))):
                self._agent.faults.audit_state()
        self.by_hand.settle(self.check_weights)

    def origin_of(self, handle: Any) -> TracedOp | None:
        self._note_origins(self._journal.take_writes(lambda each: each is handle))
        return self.origins.get(handle)

    def _note_origins(self, written: Sequence[Any]) -> bool:
        """Return whether one of these is newly spoiled."""
        for handle, _ in self.origins.items():
            if not _is_spoiled(handle):
                self.origins.discard(handle)
        fresh = (each for each in written if not self.origins.get(each) and self._variables.is_watched(each))
        bad = [each for each in fresh if (self._traces.get(each) or 0) < _MOST_TRACES and _is_spoiled(each)]
        for handle in bad:
            self._traces[handle] = (self._traces.get(handle) or 0) + 1
        if bad and self._agent.demand.until_nan:
            with self._agent.attempt("explain a NaN or Inf"):
                self.trace(bad)
        return bool(bad)


def _is_spoiled(handle: Any) -> bool:
    return EarlierValue(handle, None).spoiled() is not None
