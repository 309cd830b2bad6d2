"""The search for saved stops and run recordings beneath some folders, nearest first and within bounds."""

import itertools
import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...saved.reading import is_stop
from ...saved.runs import is_recording

DEPTH = 8
_FOLDERS = 20_000
_ENTRIES = 500_000
_ENTRIES_IN_A_FOLDER = 20_000  # A data set in the log directory must not use up the whole search.


def find_stops(roots: Iterable[tuple[Path, int]]) -> tuple[list[Path], list[Path], bool]:
    """Return the folders of stops and of recordings, and whether a bound has kept the search from others.

    Each root is searched to the depth that it comes with. Links are followed, and hidden folders left out.
    """
    waiting, paths, runs = deque(roots), [], []
    seen: set[tuple[int, int | str]] = set()
    is_partial, entries_left = False, _ENTRIES
    while waiting and len(seen) < _FOLDERS and entries_left > 0:
        folder, depth = waiting.popleft()
        with suppress(OSError):
            status = folder.stat()
            if (identity := (status.st_dev, status.st_ino or str(folder))) in seen:
                continue
            seen.add(identity)
            runs += [folder] if is_recording(folder) else []  # Other ranks' recordings may lie inside it.
            if is_stop(folder):
                paths.append(folder)
            elif depth:
                with os.scandir(folder) as listing:
                    entries = list(itertools.islice(listing, _ENTRIES_IN_A_FOLDER))
                is_partial |= len(entries) == _ENTRIES_IN_A_FOLDER
                entries_left -= len(entries)
                waiting += [(Path(each.path), depth - 1) for each in entries if _is_visible_folder(each)]
    return paths, runs, is_partial or bool(waiting)


def _is_visible_folder(entry: "os.DirEntry[str]") -> bool:
    with suppress(OSError):  # It may be a link that leads in a circle.
        return not entry.name.startswith(".") and entry.is_dir()
    return False
