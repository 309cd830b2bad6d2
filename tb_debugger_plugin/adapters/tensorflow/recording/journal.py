"""The journal: the records of the current step, unexamined until something goes wrong.

    off --turn--> on --turn--> off                    turning it off drops every record
    in a step --end_step--> ended --begin_pass--> in a step

A second optimizer may still apply a pass's gradients after its step has ended. So an ended step is dropped only when
the next pass begins, or when the next step ends without one. Only transitions change anything; queries never do.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ....agent import log
from ....schema.moment import Moment
from .records import Record, RecordedCall, RecordedOp

MOST_RECORDS = 200_000
_MOST_AFTER_PRUNING = MOST_RECORDS // 100
_MOST_AHEAD = 200


class Journal:
    """The one owner of the records, and of where steps, passes and checks stand among them. It reads no tensor."""

    def __init__(self, is_flawed: Callable[[Record], bool], on_drop: Callable[[Sequence[Record]], None]) -> None:
        """`on_drop` is called whenever records have been dropped, with those that are carried into the next step."""
        self.is_on = False
        self.has_step_ended = False
        self.has_missed_start = False  # It was turned on at a stop, and no whole pass has begun since.
        self.records: list[Record] = []
        self.losses: list[Any] = []  # Those since the latest update.
        self.differentiated: list[Any] = []  # All losses among the records, since one pass may serve two optimizers.
        self.gradients: Sequence[Any] = ()  # Those that are being checked.
        self.checked_call: RecordedCall | None = None  # Python has not returned from it, so its stack is still there.
        self.written: dict[int, Any] = {}  # The handles of the variables that the program's own code has written.
        self.has_trained = False
        self._is_flawed, self._on_drop = is_flawed, on_drop
        # Places among the records.
        self._step_from = 0
        self._unreviewed_from = 0
        self._unbroken_from = 0
        self._guilty_from: int | None = None

    # Transitions

    def turn(self, on: bool) -> None:
        if on != self.is_on:
            log.note("mode", "tensorflow: recording" if on else "tensorflow: not recording")
            self.is_on = on
            if not on:
                self._keep_only([], [])

    def note_late_start(self) -> None:
        self.has_missed_start = True

    def add(self, record: Record) -> None:
        self.records.append(record)

    def add_write(self, handle: Any, is_in_model: bool) -> None:
        """Note a write outside any optimizer. Ahead of training, one outside a model only loads a variable."""
        if self.has_trained or is_in_model:
            self.written[id(handle)] = handle

    def take_writes(self, is_wanted: Callable[[Any], object]) -> list[Any]:
        return [self.written.pop(key) for key, handle in list(self.written.items()) if is_wanted(handle)]

    def mark_reviewed(self) -> None:
        self._unreviewed_from = len(self.records)

    def begin_pass(self, is_evaluation: bool) -> None:
        if self.has_step_ended:
            self._drop_ended_step()
        elif is_evaluation:
            self.prune()
        self.has_step_ended = False
        self.has_missed_start = self.has_missed_start and any(each.is_in_forward_pass for each in self.records)

    def add_loss(self, loss: Any) -> None:
        self.losses.append(loss)
        self.differentiated += [loss]
        self.has_trained = True

    def end_pass(self, moment: Moment) -> None:
        if self.records:
            self.records[-1].ends_pass = moment

    def begin_check(self, gradients: Sequence[Any], call: RecordedCall | None = None) -> None:
        """Hand eager gradients, or a compiled call and its gradients, over to the fault policy."""
        self.gradients, self.checked_call = gradients, call
        self.has_trained |= call is None or call.function.differentiates

    def blame(self, records: Sequence[Record]) -> None:
        """Mark the pass with these records, or none, as the one that went wrong."""
        self._guilty_from = self.records.index(records[0]) if records else None

    def end_check(self, was_update: bool) -> None:
        self.gradients = ()
        self.checked_call = None
        if was_update:
            self.losses = []

    def end_step(self) -> None:
        if self.has_step_ended:  # No model was called in it.
            self._drop_ended_step()
        self.has_step_ended, self.has_missed_start = True, False
        self._step_from = len(self.records)

    def prune(self) -> None:
        """Drop what is finite, which can be on no chain. The last record stays, as it may be about to be checked."""
        flawed = list(filter(self._is_flawed, self.records[:-1]))[:_MOST_AFTER_PRUNING]
        log.note("mode", f"tensorflow: pruning {len(self.records)} records, of which {len(flawed)} flawed ones stay")
        is_last_unbroken = self._unbroken_from < len(self.records)
        self._keep_only(flawed + self.records[-1:], [])
        self._unbroken_from = len(self.records) - is_last_unbroken
        self.mark_reviewed()

    def _drop_ended_step(self) -> None:
        """Keep what has run since, and the flawed ops of other threads, which may be preparing later batches."""
        own = threading.get_ident()
        ahead = [
            each
            for each in self.records[: self._step_from]
            if type(each) is RecordedOp and each.thread != own and not each.context.in_model and self._is_flawed(each)
        ][-_MOST_AHEAD:]
        pruned_since = max(0, self._unbroken_from - self._step_from)
        carried = [*ahead, *self.records[self._step_from :]]
        self._keep_only(carried, carried)
        self._unreviewed_from = len(ahead)
        self._unbroken_from = len(ahead) + pruned_since

    def _keep_only(self, records: list[Record], carried: Sequence[Record]) -> None:
        self.records = records
        self.losses, self.differentiated = [], []
        self._step_from = self._unreviewed_from = self._unbroken_from = 0
        self._guilty_from = None
        self._on_drop(carried)

    # Queries

    def unbroken(self) -> list[Record]:
        """Return the latest records, among which none is missing."""
        return self.records[self._unbroken_from :]

    def current_step(self) -> list[Record]:
        """Return the unbroken records, without those of a step that has ended."""
        return self.records[max(self._unbroken_from, self._step_from) :]

    def unreviewed(self) -> list[Record]:
        """Return the records since `mark_reviewed`, without those of a step that has ended."""
        return self.records[max(self._unreviewed_from, self._step_from) :]

    def since_guilty_pass(self) -> list[Record]:
        """Return the records from the start of the blamed pass on, or none if no pass is blamed."""
        return [] if self._guilty_from is None else self.records[self._guilty_from :]
