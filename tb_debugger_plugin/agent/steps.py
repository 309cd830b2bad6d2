"""The step's state machine. It is told what the program does, and answers with the boundaries that it crossed.

    WAITING -> STARTED -> FORWARD -> BACKWARD -> UPDATED -> WAITING, one step later
                             ^----------'  (accumulation, or an update that does not end the step)

Evaluation interrupts any of these phases and leaves it as it was. The machine holds no tensor and calls nothing,
so it is tested on its own. docs/reference/steps-and-names.md gives its rules in a user's words.
"""

import enum
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ..schema.moment import Moment
from .call_names import CallNames
from .contract import ModelCall

# An optimizer that updates this often while the leading one does not has taken over the training.
UPDATES_TO_TAKE_OVER = 20
# A forward pass may call a teacher this often. More calls mean that the pass was given up, and evaluation runs.
_HELPER_CALLS = 16

# `promoted` means that what looked like an evaluation batch has led to an update, and so was the step's own pass.
Boundary: TypeAlias = Literal["step_ended", "step_began", "pass_began", "batch_began", "evaluation_ended", "promoted"]
Crossed: TypeAlias = tuple[Boundary, ...]


class Phase(enum.Enum):
    """How far the current step has come."""

    WAITING = enum.auto()  # Nothing of the step has run.
    STARTED = enum.auto()  # The step has begun, and no model has run with gradients.
    FORWARD = enum.auto()  # A forward pass awaits its backward pass.
    BACKWARD = enum.auto()  # A backward pass has run. Another pass or the update follows.
    UPDATED = enum.auto()  # The step is over, unless another optimizer applies the same gradients.


@dataclass
class _Batch:
    """The evaluation batch that is running."""

    number: int
    opener: str  # The first model that it called.
    models: set[str]
    names: CallNames = field(default_factory=CallNames)
    records_gradients: bool = False
    was_differentiated: bool = False


class Steps:
    """The step, its phase, the pass or evaluation batch within it, and the optimizer that ends steps."""

    def __init__(self) -> None:
        self.moment = Moment()
        self.phase = Phase.WAITING
        self.ends_at: Literal["call", "update", "request"] = "call"
        self.has_optimizer = False
        self.leader = _Leader()
        self.optimizer_id = 0  # Of the one that is updating, or that updated last.
        # These two only ever rise, while a step's number may begin again.
        self.endings = 0  # So many updates and steps have ended.
        self.backward_passes = 0
        self.calls_that_train_nothing = 0  # Of models with weights: evaluation, a rollout or a teacher's pass.
        self._is_shown = False
        self._step = self._part = 0
        self._ended = Moment()  # The last pass of the step before.
        self._names = CallNames()
        self._batch: _Batch | None = None
        self._learning: set[str] = set()  # The models that this pass has called with gradients.
        self._helping: dict[str, int] = {}  # How often this pass has called each of the others.
        self._roles = _Roles()
        self._has_differentiated = False

    @property
    def is_evaluating(self) -> bool:
        return self._batch is not None

    @property
    def may_be_promoted(self) -> bool:
        """Whether the evaluation batch that is running could yet turn out to be a step's pass."""
        return self._batch is not None and self._batch.records_gradients

    @property
    def next_step(self) -> int:
        """The step whose start comes next."""
        return self._step + (self.phase is not Phase.WAITING)

    @property
    def latest_pass(self) -> Moment:
        """The training pass that ran last, whatever has been evaluated since, unless `tbdbg.step` has ended it."""
        has_no_pass = self.phase is Phase.WAITING or (self.phase is Phase.STARTED and self._batch and not self._part)
        is_over = has_no_pass and self._step and self.ends_at != "request"
        return self._ended if is_over else Moment(self._step, None, self._part)

    @property
    def between_batches(self) -> Moment:
        """The moment of a place outside any batch, where the step is the number of those that are over."""
        return Moment(self._step + 1) if self.phase is Phase.UPDATED else Moment(self._step, None, self._part)

    @property
    def names(self) -> CallNames:
        """The names of the calls so far. Evaluation counts its own, so it leaves no trace in the training pass's."""
        return self._batch.names if self._batch else self._names

    def show(self) -> None:
        """Note that TensorBoard has seen the step's number, so that the count never goes back."""
        self._is_shown = True

    def optimizer_made(self, optimizer: object | None) -> None:
        """Note a new optimizer. None stands for a trainer that will make its optimizer later."""
        self.has_optimizer = True
        if optimizer is not None:
            self.leader.made(optimizer)

    def model_called(self, call: ModelCall) -> Crossed:
        crossed = self._end_step() if self.phase is Phase.UPDATED else ()
        if not self.has_optimizer:
            return self._called_without_optimizer(call)
        if self.ends_at == "call":
            crossed += self._await_updates()
        if self._roles.learns(call):
            if self._batch or self._helping:
                self._training_follows(call)
            return crossed + self._forward(call)
        self.calls_that_train_nothing += call.has_weights
        if self._batch is None and self._is_helping(call):
            crossed += self._begin_pass() if self.phase is Phase.BACKWARD else self._begin_step()
            if call.has_weights:
                self._helping[call.model] = self._helping.get(call.model, 0) + 1
            self._roles.helped(call)
            return crossed
        return crossed + self._evaluate(call)

    def backward_began(self) -> Crossed:
        self.backward_passes += 1
        if self.phase is Phase.FORWARD and self._batch is None:
            return ()
        if self._batch and self._batch.records_gradients:  # It may be a saliency map or an attack, so wait and see.
            self._batch.was_differentiated = True
            return ()
        return self.settle() + self._end_evaluation() + self._begin_step()

    def backward_ended(self) -> Crossed:
        self._has_differentiated = True
        if self._batch:
            return ()
        if self.ends_at == "call" and not (self.has_optimizer or self._learning):
            return self._end_step()  # A loop over bare tensors has nothing else to end its steps.
        self._close_pass()
        self.phase = Phase.BACKWARD
        return ()

    def pass_abandoned(self) -> None:
        """Close a forward pass that an exception has ended, so that the next call is not its continuation."""
        if self.phase is Phase.FORWARD:
            self._close_pass()
            self.phase = Phase.BACKWARD

    def update_began(self, optimizer: object) -> Crossed:
        self.has_optimizer = True
        self.optimizer_id = id(optimizer)
        if self.phase is Phase.BACKWARD and self._batch is None and self.ends_at != "call":
            return ()
        if self.ends_at == "call":
            self._count_from_first("update")
        if self.phase is Phase.UPDATED and not self.leader.has_updated(optimizer):
            return ()
        batch, crossed = self._batch, self.settle()
        if batch is None or not batch.was_differentiated:
            return crossed + self._end_evaluation() + self._begin_step()
        self._roles.learn_in_eval_mode |= batch.models
        self._batch, self.phase = None, Phase.BACKWARD
        self._note_moment()
        return ("promoted",)

    def update_ended(self, optimizer: object) -> bool:
        """Return whether the step is over. It keeps its number until `settle`, in case another optimizer follows."""
        self.endings += 1
        if self._roles.on_trial:
            self._roles.updated()
        ends_step = self.leader.updated(optimizer, is_trailing=self.phase is Phase.UPDATED)
        self._close_pass()
        self.phase = Phase.UPDATED if ends_step and self.ends_at == "update" else Phase.BACKWARD
        return self.phase is Phase.UPDATED

    def updates_ran(self, optimizer: object, count: int) -> Crossed:
        """Count whole steps that compiled code has run while nobody watched."""
        crossed = self.settle() + self._end_evaluation()
        for _ in range(count):
            self.update_began(optimizer)
            self.update_ended(optimizer)
            crossed += self.settle()
        return crossed

    def tensor_watched(self) -> Crossed:
        """Begin the step at a watch ahead of its first model call, or nothing could stop on it."""
        return () if self._batch else self.settle() + self._begin_step()

    def before_request(self) -> Crossed:
        """Begin a step in which nothing else has happened, so that it can be stopped at."""
        return self._begin_step() if self._batch is None and (self.ends_at == "request" or not self._step) else ()

    def step_requested(self) -> Crossed:
        """End the step at `tbdbg.step`. If a step has just ended by itself, the first request stands for that."""
        if self.ends_at != "request":
            self._count_from_first("request")
            if self._step and self.phase is not Phase.UPDATED:
                self.pass_abandoned()
                return self._end_evaluation()
        return self._end_evaluation() + self._end_step()

    def settle(self) -> Crossed:
        """End an updated step, since the program has gone on to something else and no other optimizer follows."""
        return self._end_step() if self.phase is Phase.UPDATED else ()

    def _called_without_optimizer(self, call: ModelCall) -> Crossed:
        """Follow a call where nothing marks the end of a batch, except that a model is called again."""
        is_next_batch = call.model in self._learning or self.phase is Phase.BACKWARD
        crossed: Crossed = ()
        if is_next_batch and self.ends_at == "call":
            crossed = self._end_step()
        elif is_next_batch:
            self.pass_abandoned()
        if self._has_differentiated and not call.records_gradients and self.phase is not Phase.FORWARD:
            return crossed + self._evaluate(call)  # The program trains, with updates of its own making.
        return crossed + self._forward(call)

    def _await_updates(self) -> Crossed:
        """Count by updates from now on. A lone call before the first optimizer only built the model, and is no step."""
        crossed = self._end_step() if self.phase is not Phase.WAITING and self._step else ()
        if self._learning or self.phase is Phase.BACKWARD:
            self._close_pass()
            self.phase = Phase.STARTED
        self._count_from_first("update")
        return crossed

    def _count_from_first(self, ends_at: Literal["update", "request"]) -> None:
        self.ends_at = ends_at
        if not self._is_shown:
            self._step = 0
            self._note_moment()

    def _is_helping(self, call: ModelCall) -> bool:
        """Return whether a call that trains nothing serves the step all the same, as a teacher's does."""
        calls = self._helping.get(call.model, 0)
        if self.phase is not Phase.FORWARD:
            return not calls and self._roles.may_lead_a_pass(call)
        if call.model in self._learning:
            return not calls and call.in_training_mode
        return calls < _HELPER_CALLS

    def _training_follows(self, call: ModelCall) -> None:
        """Settle what the calls without gradients were, now that one which trains has come after them."""
        if batch := self._batch:
            if not batch.number and call.model not in batch.models:
                self._roles.helpers |= batch.models
            if call.model in self._learning or self._helping:
                self.pass_abandoned()
        if self.phase is not Phase.FORWARD and (batch or call.model in self._helping):
            self._close_pass()  # The call that trains gets the plain names.

    def _forward(self, call: ModelCall) -> Crossed:
        crossed = self._end_evaluation() if self._batch else ()
        crossed += self._begin_pass() if self.phase is Phase.BACKWARD else self._begin_step()
        self.phase = Phase.FORWARD
        if call.has_weights:
            self._learning.add(call.model)
        return crossed

    def _evaluate(self, call: ModelCall) -> Crossed:
        batch = self._batch
        if batch is None:
            # What was taken for a helper's call turns out to have been the first evaluation batch, or part of it.
            is_second = call.model in self._helping and self.phase is not Phase.FORWARD
            self._batch = _Batch(int(is_second), call.model, set() if is_second else set(self._helping))
        elif call.model in batch.models and (call.has_weights or call.model == batch.opener):
            self._batch = _Batch(batch.number + 1, call.model, set())
        assert self._batch is not None
        self._batch.models.add(call.model)
        self._batch.records_gradients |= call.records_gradients
        self._note_moment()
        return () if self._batch is batch else ("batch_began",)

    def _end_evaluation(self) -> Crossed:
        if self._batch is None:
            return ()
        self._batch = None
        self._note_moment()
        return ("evaluation_ended",)

    def _begin_step(self) -> Crossed:
        if self.phase is not Phase.WAITING:
            return ()
        self.phase = Phase.STARTED
        return ("step_began",)

    def _begin_pass(self) -> Crossed:
        self.phase, self._part = Phase.STARTED, self._part + 1
        self._note_moment()
        return ("pass_began",)

    def _close_pass(self) -> None:
        if self._learning or self._helping or self._names.counts:
            self._names.counts.clear()
            self._learning, self._helping = set(), {}

    def _end_step(self) -> Crossed:
        self._close_pass()
        self.phase = Phase.WAITING
        self.endings += 1
        self._ended, self._step, self._part = self.moment, self._step + 1, 0
        self._note_moment()
        return ("step_ended",)

    def _note_moment(self) -> None:
        self.moment = Moment(self._step, self._batch.number if self._batch else None, self._part)


class _Roles:
    """What each model's earlier calls turned out to be, since a call does not say so itself."""

    def __init__(self) -> None:
        self.helpers: set[str] = set()  # They ran once without gradients, just ahead of another model's training.
        self.learn_in_eval_mode: set[str] = set()
        self.seen_in_training_mode: set[str] = set()
        self.on_trial: set[str] = set()

    def learns(self, call: ModelCall) -> bool:
        """Return whether the call trains. In eval mode, one with gradients is mostly validation that left them on."""
        if call.in_training_mode:
            self.seen_in_training_mode.add(call.model)
        return call.records_gradients and (call.in_training_mode or call.model in self.learn_in_eval_mode)

    def may_lead_a_pass(self, call: ModelCall) -> bool:
        """Return whether a pass may begin with this call. A pretrained model is often trained in eval mode."""
        return call.model not in self.seen_in_training_mode if call.records_gradients else call.model in self.helpers

    def helped(self, call: ModelCall) -> None:
        if call.records_gradients:
            self.on_trial.add(call.model)

    def updated(self) -> None:
        self.learn_in_eval_mode |= self.on_trial - self.seen_in_training_mode
        self.on_trial.clear()


class _Leader:
    """The optimizer whose updates end steps: the first to update, until another takes over."""

    def __init__(self) -> None:
        self._leader: weakref.ref[object] | None = None
        self._newcomer: weakref.ref[object] | None = None
        self._others: Counter[int] = Counter()  # Their updates since the leader's last.
        self._together: set[int] = set()  # They have applied the gradients of the latest pass.
        self._updates = 0

    @property
    def current(self) -> tuple[object | None, int]:
        """The optimizer that is expected to end the next step, and how many it has ended."""
        newcomer = self._newcomer and self._newcomer()
        return (newcomer, 0) if newcomer is not None else (self._leader and self._leader(), self._updates)

    def made(self, optimizer: object) -> None:
        self._newcomer = weakref.ref(optimizer)

    def has_updated(self, optimizer: object) -> bool:
        return id(optimizer) in self._together

    def updated(self, optimizer: object, is_trailing: bool) -> bool:
        """Return whether this update ends the step. A trailing one follows another with no pass between them."""
        if is_trailing:
            self._together.add(id(optimizer))
            return True
        leader = self._leader and self._leader()
        if leader is not optimizer:
            self._others[id(optimizer)] += 1
            if not (leader is None or self._newcomer or self._others[id(optimizer)] >= UPDATES_TO_TAKE_OVER):
                return False
            self._leader, self._updates = weakref.ref(optimizer), 0
        self._newcomer, self._together = None, {id(optimizer)}
        self._updates += 1
        if self._others:
            self._others.clear()
        return True
