"""Removing the stops of earlier faults: only those that this process has written and nobody has touched."""

import os
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from ...saved import writing
from ...saved.format import CONTENTS_FILE, HEADER_FILE, tensor_file
from ..faults.retention import Retention


class OwnStops:
    """The stops that this process's faults have left in one folder."""

    def __init__(self) -> None:
        self._retention: Retention[tuple[Path, object]] = Retention()

    def has_saved(self, origin: Hashable) -> bool:
        return origin in self._retention.origins

    def add(self, stop: Path, origin: Hashable, continues_streak: bool) -> list[Path]:
        """Note a new stop, and return those that were removed to make room for it."""
        # The stop has been announced, so somebody may have added a file already.
        found = _signature(stop)
        own_names = {".", HEADER_FILE, CONTENTS_FILE, *map(tensor_file, range(len(found)))}
        written = {name: each for name, each in found.items() if name in own_names}
        removed = []
        for path, signature in self._retention.add((stop, written), origin, continues_streak):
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
        return {name: (each.st_size, each.st_mtime_ns, each.st_mode) for name, each in statuses.items()}
    return {}
