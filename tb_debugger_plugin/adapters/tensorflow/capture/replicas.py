"""Giving the replicas of an eager step one verdict on their update.

A strategy runs each replica on a thread of its own, one after the other, until all have reached a `merge_call`. So the
first replica waits for the gradients of the others in one more such call, which is a *meeting*.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, Nesting, Suspect
from ...common.patches import Patches
from .. import private

_SEVERAL_WORKERS = "the workers of an eager step cannot agree on it"
_NO_MEETING = "not every replica's gradients were seen"

# Checks gradients, and returns whether to skip their update. It is given the reason why it must not, if there is one.
Judge = Callable[[list[Suspect], str], bool]


@dataclass
class _Meeting:
    shares: list[list[Suspect] | None] = field(default_factory=list)  # None is from a replica that came with none.
    skips: bool | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Seat:
    """One replica's way to the meetings of a `Strategy.run`."""

    def __init__(self, waiting: list[_Meeting], nesting: Nesting, merge_call: Callable[..., Any]) -> None:
        """`waiting` is shared by the replicas. It has the meeting in which the first one waits, if it does."""
        self._waiting, self._nesting, self._merge_call = waiting, nesting, merge_call

    def meet(self, share: list[Suspect] | None, opens: bool) -> _Meeting | None:
        """Wait for the other replicas, and return their meeting. Return None at once if there is none to go to."""
        if opens:
            self._waiting.append(_Meeting())
        if not self._waiting:
            return None
        meeting = self._waiting[0]
        meeting.shares.append(share)
        self._merge_call(lambda _: self._waiting.clear())
        return meeting

    def merge_call(self, merge_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make the program's own call. It would fail against a meeting, which a replica misses after a detach."""
        self.meet(None, opens=False)
        place = self._nesting.depth, self._nesting.in_model, self._nesting.layer

        def merge(*args: Any, **kwargs: Any) -> Any:
            with self._nesting.at(*place):  # Another thread runs it, and may write a layer's moving averages.
                return merge_fn(*args, **kwargs)

        return self._merge_call(merge, *args, **kwargs)


class _Here(threading.local):
    seat: _Seat | None = None


class Replicas:
    """The host of the meetings. A strategy that runs its replicas in any other way has no update skipped."""

    def __init__(self, agent: Agent, patches: Patches, nesting: Nesting) -> None:
        self._agent, self._nesting = agent, nesting
        self._here = _Here()
        patches.wrap(private.replica_threads, private.RUN_REPLICAS, self._run)

    def _run(self, original: Callable[..., Any], strategy: Any, function: Callable[..., Any], *rest: Any) -> Any:
        waiting: list[_Meeting] = []

        def replica(*args: Any, **kwargs: Any) -> Any:
            context = tf.distribute.get_replica_context()  # It lasts only as long as this call.
            seat = self._here.seat = _Seat(waiting, self._nesting, context.merge_call)
            context.merge_call = seat.merge_call
            try:
                result = function(*args, **kwargs)
                seat.meet(None, opens=False)
                return result
            finally:
                del context.merge_call

        return original(strategy, replica if tf.executing_eagerly() else function, *rest)

    def agree(self, own: list[Suspect], judge: Judge) -> bool:
        """Return whether to skip an update, which is the same on every replica.

        It raises if another replica has failed meanwhile, and so must be called outside the error boundary.
        """
        strategy = tf.distribute.get_strategy()
        why_no_skip = _SEVERAL_WORKERS if self._agent.job or private.task_of(strategy) else ""
        if strategy.num_replicas_in_sync == 1 or tf.distribute.in_cross_replica_context():
            return judge(own, why_no_skip)
        opens = self._agent.demand.until_nan and private.is_first_replica()
        if (meeting := self._here.seat.meet(own, opens) if self._here.seat else None) is None:
            return judge(own, _NO_MEETING)
        with meeting.lock:
            if meeting.skips is None:
                shares = [each for each in meeting.shares if each is not None]
                why_no_skip = why_no_skip or (_NO_MEETING if len(shares) < strategy.num_replicas_in_sync else "")
                meeting.skips = judge([each for share in shares for each in share], why_no_skip)
            return meeting.skips
