"""How ranks agree to skip an update together, and to replay a step that has collective ops.

They meet in the job's key-value store and not in a collective op, so a rank that is not armed, or has gone, costs the
others a short wait and never a hang.
"""

from contextlib import suppress
from datetime import timedelta

from ....agent.contract import RankVote
from .store import PATIENCE_SECONDS, JobStore

_PATIENCE_IN_REPLAY = 120  # Seconds. A rank whose replay fails says so at once, so this is for one that has died.
_MOST_MISSES = 3
_MISSED = "missed"
_BITS = 20  # One counter holds three: the ranks that have come, those with a bad gradient, and those with a bad loss.

_VOTES: tuple[RankVote, ...] = ("clean", "gradient", "loss")


class Ranks:
    """Votes of all ranks on one topic. The outcome of each is the worst that any rank has found."""

    def __init__(self, store: JobStore, topic: str) -> None:
        self._store = store
        self._topic = topic
        self._misses = 0
        self._stale: list[str] = []

    def set_armed(self, is_armed: bool) -> None:
        self._store.count_in(self._topic, is_armed)

    def agree(self, update: int | str, own: RankVote, patience: float = PATIENCE_SECONDS) -> RankVote | None:
        """Vote, and return the outcome, or None unless every rank comes with the same number of `update`."""
        if self._misses >= _MOST_MISSES:
            return None
        size, key = self._store.size, f"{self._topic}/{update}"
        with suppress(RuntimeError):
            store = self._store.open()
            if store.add(self._topic, 0) < size:
                return None
            place = _VOTES.index(own)
            total = store.add(f"{key}/count", 1 + (1 << _BITS * place if place else 0))
            proposal = _MISSED
            if total % (1 << _BITS) == size:
                proposal = _VOTES[(total.bit_length() - 1) // _BITS]
                # Every rank has come to this vote, so all have read the outcome of an earlier one.
                stale, self._stale = self._stale, [key, f"{key}/count"]
                for each in stale:
                    store.delete_key(each)
            else:
                with suppress(RuntimeError):
                    store.wait([key], timedelta(seconds=patience))
            # The first to write decides, so a rank that comes late does not act alone.
            outcome = store.compare_set(key, "", proposal).decode()
            self._misses = (self._misses + 1) * (outcome == _MISSED)
            return next((each for each in _VOTES if each == outcome), None)
        return None

    def agree_on_fault(self) -> str | None:
        """Vote in the ballot that is open, and return its name if every rank comes to it with a fault.

        No count of updates is needed, so it holds too if one rank has made updates of its own, as of a linear probe.
        """
        with suppress(RuntimeError):
            store, key = self._store.open(), f"{self._topic}/ballot"
            number = store.compare_set(key, "", "0").decode()
            outcome = self.agree(name := f"fault {number}", "gradient")
            store.compare_set(key, number, str(int(number) + 1))
            return name if outcome else None
        return None

    def stay_away(self, update: str) -> None:
        """Spare the others their wait for this rank's vote."""
        with suppress(RuntimeError):
            self._store.open().compare_set(f"{self._topic}/{update}", "", "left")


class SharedFault:
    """One fault as the job's ranks meet it: whether all of them have, and their replay in lockstep."""

    def __init__(self, ranks: Ranks, has_voted: bool = False, ballot: str | None = None) -> None:
        """Unless this rank `has_voted`, it does when that first matters. The `ballot` is one that all ranks came to."""
        self._ranks = ranks
        self._has_voted = has_voted
        self._ballot = ballot
        self._collectives = 0
        self._has_left = False

    def is_on_all_ranks(self) -> bool:
        if not self._has_voted:
            self._has_voted = True
            self._ballot = self._ranks.agree_on_fault()
        return self._ballot is not None

    def all_enter_collective(self) -> bool:
        """Return whether every rank's replay has come to its next collective op, so that none is stranded in it."""
        if self._has_left or not self.is_on_all_ranks():
            return False
        self._has_left = self._ranks.agree(self._next_vote, "clean", _PATIENCE_IN_REPLAY) is None
        self._collectives += 1
        return not self._has_left

    def leave(self) -> None:
        """Enter no more collective ops, and tell the ranks that may count on this one."""
        if not self._has_left and self._ballot:
            self._ranks.stay_away(self._next_vote)
        self._has_left = True

    @property
    def _next_vote(self) -> str:
        return f"{self._ballot}/{self._collectives}"
