"""Telling whether every worker of a multi-worker job would take a bad update back, as this one would."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, Job, Suspect
from ....agent.faults import standing_down
from .. import private

_KEY = "tb_debugger/worker/{}"
_PATIENCE_SECONDS = 3


class Workers:
    """A roll call through the cluster's key-value store. A collective op would hang on a worker that is left out."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._job: Job | None = None
        self._absent: int | None = None

    def strategy_ran(self, strategy: Any) -> None:
        if self._agent.job is None and (task := private.task_of(strategy)):
            self._job = Job(*task)
            self._agent.joined_job(self._job, "if the strategy was given timeout_seconds")
            with suppress(tf.errors.OpError):  # It is there from an earlier attachment, or the cluster has no store.
                private.publish(_KEY.format(self._job.rank))

    def call_roll(self) -> None:
        """Ask, once, who is there. It follows an update, whose all-reduce has waited for every worker."""
        if self._job is None or self._absent is not None:
            return
        size, self._absent = self._job.size, 0
        for rank in range(size):  # Only running out of time tells that a key is missing.
            self._absent += not private.is_published(_KEY.format(rank), 0.1 if self._absent else _PATIENCE_SECONDS)
        if self._absent:
            self._agent.report_gap("ranks", standing_down.missing_ranks(size - self._absent, size))

    def why_no_skip(self, weights: Sequence[Suspect]) -> str:
        """Return why a compiled update must stand. Its weights are all that the other workers see of a fault here."""
        is_seen_by_all = not self._absent and any(each.tensor.spoiled() is not None for each in weights)
        return "" if is_seen_by_all else standing_down.NOT_ALL_RANKS
