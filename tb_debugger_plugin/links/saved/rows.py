"""The list's rows, made from the headers of saved stops and of run recordings."""

import hashlib
import itertools
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from ...engine.archive import SAVED_PREFIX
from ...engine.bodies import RunRow, SavedRow
from ...saved.folder import Unreadable, places_in
from ...saved.format import CONTENTS_FILE, Header, tensor_file
from ...saved.reading import StoredStop, are_parts, has_origin
from ...saved.runs import StoredRun
from ...schema.catalog import Line, user_line
from ...schema.control import Stop
from ...schema.messages import Launch
from ...schema.text import printable

_TEXT = 300
_FILES = 10_000


@dataclass
class ListedStop:
    """What is remembered of one stop between searches."""

    path: Path
    signature: int
    row: SavedRow
    header: Header | None = None  # Only what tells the parts of one stop.

    def is_sibling_of(self, other: "ListedStop") -> bool:
        return self.header is not None and other.header is not None and are_parts(self.header, other.header)


def id_of(path: Path) -> str:
    return SAVED_PREFIX + hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def signature_of(path: Path) -> int:
    """Return a number that changes with any of the stop's files, as while it is copied here. It may raise OSError."""
    with os.scandir(path) as listing:
        files = [(each.name, each.stat()) for each in itertools.islice(listing, _FILES) if each.is_file()]
    return hash(frozenset((name, status.st_size, status.st_mtime_ns) for name, status in files))


def run_row(path: Path, place: str) -> RunRow:
    row = RunRow(id_of(path), printable(place))
    try:
        header = StoredRun(path).header
    except Unreadable as error:
        return structs.replace(row, problem=printable(error))
    command = shlex.join(header.command)[:_TEXT]
    return structs.replace(row, time=header.time, command=command, first_step=header.first_step, steps=header.steps)


def read_listed_stop(path: Path, place: str, signature: int) -> ListedStop:
    row = SavedRow(id_of(path), printable(path), printable(place), path.stat().st_mtime)
    try:
        stored = StoredStop(path)
    except Unreadable as error:
        return ListedStop(path, signature, structs.replace(row, problem=printable(error)))
    header, stop = stored.header, stored.header.stop
    is_exception = stop.origin is not None and stop.origin.kind == "exception"
    message = stop.origin.cause.partition("\n")[0] if stop.origin and is_exception else ""
    row = structs.replace(
        row,
        time=header.time,
        problem=_evident_problem(stored),
        can_open=True,
        name=header.launch.name[:_TEXT],
        step=stop.step,
        text=": ".join(filter(None, [stop.text, message]))[:_TEXT],
        line=_line_of(stop),
        is_fault=stop.origin is not None,
        rank=header.rank,
        ranks=header.ranks,
        has_origin=has_origin(header),
    )
    launch, job = Launch("", started=header.launch.started), header.job and header.job[:_TEXT]
    brief = Header(header.format, Stop(0, stop.reason, stop.step, ""), launch, header.time, job=job, rank=header.rank)
    return ListedStop(path, signature, row, brief)


def _line_of(stop: Stop) -> Line | None:
    first = stop.origin.chain[0] if stop.origin and stop.origin.chain else None
    line = Line(first.file, first.line) if first and first.file and first.line else user_line(stop.stack)
    return line and Line(line.file[-_TEXT:], line.line)


def _evident_problem(stored: StoredStop) -> str:
    """Return the damage that safetensors files' own headers show. Only if there is any are the stop's contents read."""
    files = list(itertools.takewhile(Path.is_file, (stored.path / tensor_file(each) for each in range(_FILES))))
    with suppress(OSError, ValueError):
        for path in files:
            with path.open("rb") as file:
                places_in(file)
        if files and (stored.path / CONTENTS_FILE).is_file():
            return ""
    try:
        stored.check_files()
    except Unreadable as error:
        return printable(error)
    return ""


def grouped_rows(stops: Sequence[ListedStop]) -> tuple[SavedRow, ...]:
    """Return the rows newest first. A group has one part for each rank, even where a stop was saved twice."""
    groups: list[list[ListedStop]] = []
    rows = []
    for listed in sorted(stops, key=lambda each: (-each.row.time, each.path)):
        group = next((each for each in groups if all(listed.is_sibling_of(part) for part in each)), None)
        if group is None:
            groups.append(group := [])
        group.append(listed)
        rows.append(structs.replace(listed.row, group=group[0].row.id))
    return tuple(rows)
