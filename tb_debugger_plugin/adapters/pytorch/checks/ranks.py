"""How ranks agree to replay a step with collective ops together, or to skip a spike together.

They meet in the job's key-value store and not in a collective op, so a rank that is not armed, or has gone, costs the
others a short wait and never a hang.
"""

import os
import uuid
from contextlib import suppress
from datetime import timedelta

import torch

from ....agent.contract import RankVote
from .. import private

_PATIENCE = timedelta(seconds=10)
_MOST_MISSES = 3
_MOST_COMPARED = 16
_PREFIX = "tb-debugger"
_BITS = 20  # One counter holds three: the ranks that have come, those with a bad gradient, and those with a bad loss.

_VOTES: tuple[RankVote, ...] = ("clean", "gradient", "loss")


def shared_id() -> str:
    """Name a job whose launcher, such as `srun`, gave it no name. The first rank to ask chooses it for all."""
    with suppress(RuntimeError):
        return str(private.job_store().compare_set(f"{_PREFIX}/job", "", uuid.uuid4().hex).decode())
    return f"parent {os.getppid()}"


def exchange(own: bytes) -> dict[int, bytes]:
    """Publish this. Rank 0 gets what some of the others have published, and they get what it has."""
    with suppress(RuntimeError):
        if private.has_process_group():
            store, rank, size = private.job_store(), torch.distributed.get_rank(), torch.distributed.get_world_size()
            store.set(f"{_PREFIX}/published/{rank}", own)
            keys = {each: f"{_PREFIX}/published/{each}" for each in ([0] if rank else range(1, size)[:_MOST_COMPARED])}
            return {each: store.get(key) for each, key in keys.items() if store.check([key])}
    return {}


class Ranks:
    """A vote of all ranks on each update, whose outcome is the worst that any has found."""

    def __init__(self, topic: str) -> None:
        self._prefix = f"{_PREFIX}/{topic}"
        self._is_counted = False
        self._process = os.getpid()  # A forked child shares the connection to the store, and must not use it.
        self._misses = 0
        self._stale: list[str] = []

    def set_armed(self, is_armed: bool) -> None:
        if is_armed != self._is_counted and private.has_process_group() and os.getpid() == self._process:
            self._is_counted = is_armed
            with suppress(RuntimeError):
                private.job_store().add(f"{self._prefix}/armed", 1 if is_armed else -1)

    def agree(self, update: int, own: RankVote) -> RankVote | None:
        """Vote, and return the outcome, or None unless every rank comes with the same number of `update`."""
        if self._misses >= _MOST_MISSES or not private.has_process_group():
            return None
        store, size, key = private.job_store(), torch.distributed.get_world_size(), f"{self._prefix}/{update}"
        with suppress(RuntimeError):
            if store.add(f"{self._prefix}/armed", 0) < size:
                return None
            place = _VOTES.index(own)
            total = store.add(f"{key}/count", 1 + (1 << _BITS * place if place else 0))
            proposal = "missed"
            if total % (1 << _BITS) == size:
                proposal = _VOTES[(total.bit_length() - 1) // _BITS]
                # Every rank has come to this update, so all have read the outcome of an earlier one.
                stale, self._stale = self._stale, [key, f"{key}/count"]
                for each in stale:
                    store.delete_key(each)
            else:
                with suppress(RuntimeError):
                    store.wait([key], _PATIENCE)
            # The first to write decides, so a rank that comes late does not replay alone.
            outcome = store.compare_set(key, "", proposal).decode()
            self._misses = (self._misses + 1) * (outcome == "missed")
            return next((each for each in _VOTES if each == outcome), None)
        return None
