"""The list of the saved stops and run recordings beneath the log directory, and the few open stops."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from ...engine.bodies import About, RunChoice, RunRow, SavedStops
from ...engine.debugger import Debugger
from ...engine.program import Program
from ...saved.folder import Unreadable
from ...saved.reading import StoredStop, is_stop
from ...schema.paths import is_url
from ...schema.text import printable
from . import search
from .link import SavedLink
from .rows import ListedStop, grouped_rows, id_of, read_listed_stop, run_row, signature_of

_LISTED = 1_000
_OPEN = 8
_WAIT_SECONDS = 2  # TensorBoard's whole page waits for the first listing, so a slow search ends in the background.
_REST_SECONDS = 1
_REST_FACTOR = 20  # On a slow file system, searching takes no more than one part in this many of the time.
_REMOTE = "The log directory is a URL, so it is not searched. Give the stops' folder as --debugger_stops."
_PARTIAL = "There are too many files here to search them all. Give the stops' folder as --debugger_stops."


class FolderArchive:
    """The engine's `Archive`. It searches only while somebody looks, and never under the engine's lock."""

    def __init__(self, debugger: Debugger, folders: Sequence[str], extra: str | None, logdir: str) -> None:
        # `extra` is one more folder, or a stop to feature, whose neighbours may be other ranks' parts of it.
        self.version = 0
        is_local = logdir and not is_url(logdir)
        self._notices = [_REMOTE] * (is_url(logdir) and not extra)
        self.folder_for_saving = str(_absolute(logdir) / "plugins" / "debugger" / "stops") if is_local else ""
        self._debugger = debugger
        self._featured = _absolute(extra) if extra and is_stop(_absolute(extra)) else None
        self._roots = [(_absolute(each), search.DEPTH) for each in folders]
        if extra:
            self._roots.insert(0, (self._featured.parent, 1) if self._featured else (_absolute(extra), search.DEPTH))
        self._stops: dict[str, ListedStop] = {}
        self._featured_runs: list[Path] = []
        self._compared: RunChoice | None = None
        self._runs: dict[Path, RunRow] = {}
        self._listing = SavedStops()
        self._links: OrderedDict[str, SavedLink] = OrderedDict()  # The one that was used last comes last.
        self._due = 0.0
        self._searcher: threading.Thread | None = None
        self._starting, self._searching = threading.Lock(), threading.Lock()
        self._lock = threading.Lock()  # Guards the stops and the links. A search holds it only at its end.

    def feature_runs(self, a: str, b: str, tolerance: float | None) -> None:
        """List these two recordings wherever they are, and have the tab open at their comparison."""
        self._featured_runs = [Path(os.path.realpath(_absolute(each))) for each in (a, b)]
        self._compared = RunChoice(id_of(self._featured_runs[0]), id_of(self._featured_runs[1]), tolerance)

    def listing(self) -> SavedStops:
        self.refresh_soon().join(_WAIT_SECONDS)
        return self._listing

    def refresh_soon(self) -> threading.Thread:
        """Start a search if one is due, and return the thread of the latest."""
        with self._starting:
            if self._searcher is None or (time.monotonic() >= self._due and not self._searcher.is_alive()):
                self._searcher = threading.Thread(target=self.refresh, name="tb-debugger-search", daemon=True)
                self._searcher.start()
            return self._searcher

    def refresh(self) -> None:
        with self._searching:
            began = time.monotonic()
            stops, notices = self._search()
            with self._lock:
                for stop_id in [each for each in self._links if stops.get(each) is not self._stops[each]]:
                    self._close(stop_id)
                self._stops = stops
                self._publish(notices)
            self._due = time.monotonic() + max(_REST_SECONDS, _REST_FACTOR * (time.monotonic() - began))

    def _search(self) -> tuple[dict[str, ListedStop], tuple[str, ...]]:
        # These come first, so that no bound keeps the search from them.
        first = [(self._featured, 0)] if self._featured else []
        first += [(Path(self.folder_for_saving), 1)] if self.folder_for_saving else []
        first += [(each, 0) for each in self._featured_runs]
        paths, runs, is_partial = search.find_stops(first + self._roots)
        notices = self._notices + [_PARTIAL] * is_partial
        if len(runs) > _LISTED:
            notices.append(f"Only the newest {_LISTED:,} of {len(runs):,} recorded runs are listed.")
        runs = [*self._featured_runs, *sorted(runs, key=_modified, reverse=True)[:_LISTED]]
        self._runs = {each: run_row(each, self._place(each)) for each in runs}
        if len(paths) > _LISTED:
            notices.append(f"Only the newest {_LISTED:,} of {len(paths):,} saved stops are listed.")
            paths = sorted(paths, key=lambda path: (path != self._featured, -_modified(path)))[:_LISTED]
        stops = {}
        for path in paths:
            with suppress(OSError):  # It has been removed meanwhile.
                listed, signature = self._stops.get(id_of(path)), signature_of(path)
                if listed is None or listed.signature != signature:
                    listed = read_listed_stop(path, self._place(path), signature)
                stops[listed.row.id] = listed
        return stops, tuple(notices)

    def _place(self, path: Path) -> str:
        if path in self._featured_runs:  # These two may share a name, so they go by where their paths differ.
            return str(path.relative_to(os.path.commonpath([each.parent for each in self._featured_runs])))
        return next((str(path.relative_to(root)) for root, _ in self._roots if root in path.parents), path.name)

    def _publish(self, notices: tuple[str, ...]) -> None:
        folders = tuple(dict.fromkeys(printable(root) for root, _ in self._roots if root != self._featured))
        runs = tuple(sorted(self._runs.values(), key=lambda row: -row.time))
        listing = SavedStops(grouped_rows(list(self._stops.values())), folders, notices, runs, self._compared)
        if listing != self._listing:
            with self._debugger.changing():
                self._listing = listing
                self.version += 1

    def open(self, stop_id: str) -> Program:
        return self._link(stop_id).program

    def about(self, stop_id: str) -> About:
        return self._link(stop_id).about()

    def path_of_run(self, run_id: str) -> Path:
        self.listing()
        if (path := next((path for path, row in self._runs.items() if row.id == run_id), None)) is None:
            raise ValueError("that recording is no longer there: choose another")
        return path

    def featured(self) -> Program | None:
        with suppress(ValueError):
            return self.open(id_of(self._featured)) if self._featured else None
        return None

    def _link(self, stop_id: str) -> SavedLink:
        if stop_id not in self._stops:
            self.listing()
        with self._lock:
            if stop_id not in self._links:
                self._links[stop_id] = self._opened(stop_id)
            self._links.move_to_end(stop_id)
            while len(self._links) > _OPEN:
                self._close(next(iter(self._links)))
            return self._links[stop_id]

    def _opened(self, stop_id: str) -> SavedLink:
        if (listed := self._stops.get(stop_id)) is None:
            raise ValueError(f"no saved stop has the id {stop_id!r:.100}: it may have been removed")
        try:
            link = SavedLink(self._debugger, stop_id, StoredStop(listed.path))
        except Unreadable as error:
            raise ValueError(printable(error)) from None
        with self._debugger.lock:
            self._debugger.saved[stop_id] = link.program
        listed.row = structs.replace(listed.row, problem=link.problem)
        self._publish(self._listing.notices)
        return link

    def _close(self, stop_id: str) -> None:
        del self._links[stop_id]
        with self._debugger.changing():
            del self._debugger.saved[stop_id]
            self._debugger.saved_store.forget(stop_id)


def _absolute(folder: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(folder)))


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0
