"""Removing the stops of earlier faults: only those that this process has written and nobody has touched."""

import os
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from ...saved import writing
from ...saved.format import CONTENTS_FILE, HEADER_FILE, tensor_file
from ...saved.mounts import abilities_of
from ..console import warn
from ..faults.retention import FIRSTS, NEWEST, Retention


class OwnStops:
    """The stops that this process's faults have left in one folder."""

    def __init__(self) -> None:
        self._retention: Retention[tuple[Path, object]] = Retention()
        self._lasting = 0  # So many are on a mount that removes nothing.

    def has_saved(self, origin: Hashable) -> bool:
        return origin in self._retention.origins

    def has_room_for(self, origin: Hashable) -> bool:
        return self._lasting < NEWEST + FIRSTS or not self.has_saved(origin)

    def add(self, stop: Path, origin: Hashable, continues_streak: bool) -> list[Path]:
        """Note a new stop, and return those that were removed to make room for it."""
        # The stop has been announced, so somebody may have added a file already.
        found = _signature(stop)
        own_names = {".", HEADER_FILE, CONTENTS_FILE, *map(tensor_file, range(len(found)))}
        written = {name: each for name, each in found.items() if name in own_names}
        removed: list[Path] = []
        dropped = self._retention.add((stop, written), origin, continues_streak)
        if not abilities_of(stop.parent).removes:
            self._lasting += 1
            if self._lasting == NEWEST + FIRSTS:
                warn(f"nothing can be removed from {stop.parent}, so from now on only new origins are saved.")
            return removed
        for path, signature in dropped:
            with suppress(OSError):
                if signature and _signature(path) == signature:
                    writing.remove(path)
                    removed.append(path)
        return removed


_STOPS: defaultdict[tuple[Path, int], OwnStops] = defaultdict(OwnStops)


def own_stops(folder: Path) -> OwnStops:
    """Return its stops. They outlast a session, so that `tbdbg.check` blocks share one bound. A fork has none."""
    return _STOPS[folder, os.getpid()]


def _signature(stop: Path) -> dict[str, object]:
    """Return what changes if a stop's file is added, removed, edited, or shared through its permissions."""
    with suppress(OSError):
        statuses = {name: (stop / name).lstat() for name in (".", *os.listdir(stop))}
        is_dated = abilities_of(stop.parent).renames  # A bucket dates a file anew once it has been uploaded.
        return {name: (each.st_size, is_dated and each.st_mtime_ns, each.st_mode) for name, each in statuses.items()}
    return {}
