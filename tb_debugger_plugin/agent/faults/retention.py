"""Which of a run's faults keep their saved stops and their reports."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

NEWEST = 3
FIRSTS = 7  # So many earlier faults are kept beside the newest.
POLICY = f"the newest {NEWEST} are kept, and up to {FIRSTS} that were the first of an origin or of a streak"

_Item = TypeVar("_Item")


@dataclass(eq=False)
class _Kept(Generic[_Item]):
    item: _Item
    is_first_of_origin: bool
    is_first_of_streak: bool = False


class Retention(Generic[_Item]):
    """The faults that are kept: the newest, and the first of each origin and of each streak.

    In a streak, or faults with no healthy update between them, the later ones are often only the effects of the first.
    Of too many firsts it prefers that of the latest streak, then the earliest origins', then the latest streaks'.
    """

    def __init__(self) -> None:
        self.origins: set[Hashable] = set()
        self._kept: list[_Kept[_Item]] = []
        self._head: _Kept[_Item] | None = None  # The latest fault that followed no other.

    @property
    def items(self) -> list[_Item]:
        """Those that are kept, oldest first."""
        return [each.item for each in self._kept]

    def add(self, item: _Item, origin: Hashable, continues_streak: bool) -> list[_Item]:
        """Return the items that are no longer kept."""
        self._kept.append(_Kept(item, origin not in self.origins))
        self.origins.add(origin)
        if continues_streak and self._head:
            self._head.is_first_of_streak = True
        else:
            self._head = self._kept[-1]
        older = self._kept[:-NEWEST]
        streaks = [each for each in reversed(self._kept) if each.is_first_of_streak]
        firsts = dict.fromkeys([*streaks[:1], *(each for each in older if each.is_first_of_origin), *streaks])
        spared = [each for each in firsts if each in older][:FIRSTS]
        self._kept[:-NEWEST] = [each for each in older if each in spared]
        return [each.item for each in older if each not in spared]
