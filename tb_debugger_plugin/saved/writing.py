"""This writes a saved stop, a few tensors at a time, so that a reader finds either all of it or nothing."""

import itertools
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import structs
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ..schema.moment import Moment
from ..tensors.dtypes import Array, name_of
from ..tensors.limits import MIB
from ..tensors.summary import Summary
from .folder import Unreadable
from .format import (
    CONTENTS_FILE,
    FOLDER_PREFIX,
    HEADER_FILE,
    Contents,
    Header,
    StoredTensor,
    checksum,
    encode,
    key_of,
    tensor_file,
)
from .reading import StoredStop
from .run_format import RunContents, RunHeader

KEPT = 3  # Faults leave this many stops in a folder, for each rank.
_FILE_BYTES = 128 * MIB  # No more than this, or than one tensor, is brought from a device at a time.
_ABANDONED_SECONDS = 3600  # A draft that has not grown for this long is of a program that was killed.


class Draft:
    """It is a stop or a run recording that is being written, in a hidden folder."""

    def __init__(self, path: Path, on_written: Callable[[int], None]) -> None:
        """`on_written` is told how many bytes of tensors are on disk so far."""
        self._path, self._on_written = path, on_written
        self._waiting: dict[str, Array] = {}
        self._waiting_bytes = 0
        self._sizes: list[int] = []

    def add(self, name: str, moment: Moment, array: Array, summary: Summary | None = None) -> StoredTensor:
        """The array is not copied, so it must stay as it is until the draft is finished."""
        key, stored = key_of(name), encode(array)
        if self._waiting_bytes + stored.nbytes > _FILE_BYTES or key in self._waiting:
            self._flush()
        self._waiting[key] = stored
        self._waiting_bytes += stored.nbytes
        return StoredTensor(name, moment, name_of(array), array.shape, len(self._sizes), checksum(stored), summary)

    def _flush(self) -> None:
        if not self._waiting:
            return
        path = self._path / tensor_file(len(self._sizes))
        try:
            save_file(self._waiting, path)
        except SafetensorError as error:
            number = re.search(r"(?:os error|code:) (\d+)", str(error))  # Its releases word the error differently.
            raise OSError(os.strerror(int(number[1])) if number else str(error)) from None
        path.chmod(self._path.stat().st_mode & 0o666)  # safetensors would let no other user read it.
        _sync(path)
        self._waiting, self._waiting_bytes = {}, 0
        self._sizes.append(path.stat().st_size)
        self._on_written(sum(self._sizes))

    def seal(self, header_file: str, header: Header | RunHeader, contents: Contents | RunContents) -> None:
        """Writes the last tensors and the two JSON files."""
        self._flush()
        data = msgspec.json.encode(structs.replace(contents, file_sizes=self._sizes))
        header = structs.replace(header, contents_crc32=zlib.crc32(data))
        for name, text in ((CONTENTS_FILE, data), (header_file, msgspec.json.format(msgspec.json.encode(header)))):
            (self._path / name).write_bytes(text)
            _sync(self._path / name)

    def finish(self, header: Header, contents: Contents) -> Path:
        """Gives the stop its name, and so shows it to readers."""
        self.seal(HEADER_FILE, header, contents)
        when = time.strftime("%Y%m%d-%H%M%S", time.localtime(header.time))
        name = f"{FOLDER_PREFIX}{when}-step{header.stop.step}" + ("" if header.rank is None else f"-rank{header.rank}")
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return self._path.rename(next(path for each in names if not (path := self._path.with_name(each)).exists()))


@contextmanager
def drafting(folder: Path, on_written: Callable[[int], None] = lambda _: None) -> Iterator[Draft]:
    """Raises OSError if the stop cannot be written. Nothing is left of a draft that is not finished."""
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob(f".{FOLDER_PREFIX}*"):
        with suppress(OSError):
            if time.time() - earlier.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(earlier)
    path = _hidden_in(folder)
    path.mkdir()
    try:
        yield Draft(path, on_written)
    finally:
        shutil.rmtree(path, ignore_errors=True)


def remove_old(folder: Path, rank: int | None) -> list[Path]:
    """Removes all but the newest stops that this rank's faults have left. One that was renamed is somebody's."""
    stops = [each for each in _readable(folder.glob(f"{FOLDER_PREFIX}[0-9]*-step[0-9]*")) if each.header.is_automatic]
    own = sorted((each for each in stops if each.header.rank == rank), key=lambda each: each.header.time)
    removed = []
    for stop in own[:-KEPT]:
        with suppress(OSError):
            shutil.rmtree(stop.path.rename(_hidden_in(folder)))
            removed.append(stop.path)
    return removed


def _readable(paths: Iterable[Path]) -> Iterator[StoredStop]:
    for path in paths:
        with suppress(Unreadable):
            yield StoredStop(path)


def _hidden_in(folder: Path) -> Path:
    return folder / f".{FOLDER_PREFIX}{uuid.uuid4().hex}"


def _sync(path: Path) -> None:
    """A network file system reports a full disk only now, and a machine that dies must not leave a hollow stop."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
