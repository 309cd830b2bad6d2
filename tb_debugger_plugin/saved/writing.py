"""The writer of a saved stop. It takes a few tensors at a time, and a reader finds either all of it or nothing."""

import itertools
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import structs

from ..schema.moment import Moment
from ..schema.text import all_printable
from ..tensors.dtypes import Array, is_text, name_of
from ..tensors.limits import MIB
from ..tensors.summary import Summary
from . import format as stop_format
from . import private_files
from .format import CONTENTS_FILE, FOLDER_PREFIX, HEADER_FILE, Contents, Header, StoredTensor, checksum, tensor_file
from .mounts import abilities_of
from .redaction import redactor
from .run_format import RunContents, RunHeader

_FILE_BYTES = 128 * MIB  # No more than this, or than one tensor, is brought from a device at a time.
_COPIED_BYTES = 4 * MIB


class Draft:
    """The files of a stop or a run recording that is being written. No secret is written."""

    def __init__(self, path: Path, on_written: Callable[[int], None]) -> None:
        # `on_written` is told how many bytes of tensors are on disk so far.
        self._path, self._on_written = path, on_written
        self._waiting: dict[str, Array] = {}
        self._waiting_bytes = self._copied_bytes = 0
        self._sizes: list[int] = []
        self.files: list[Path] = []  # In the order of their writing, so the header comes last.

    def add(
        self, name: str, moment: Moment, array: Array, summary: Summary | None = None, is_copy: bool = False
    ) -> StoredTensor:
        """Add a tensor. The array is not copied, so it must stay as it is until the draft is finished.

        One that `is_copy` takes memory for as long as it waits here, and so is written soon.
        """
        key, stored = stop_format.key_of(name), stop_format.encode(redactor().array(array) if is_text(array) else array)
        if self._waiting_bytes + stored.nbytes > _FILE_BYTES or key in self._waiting:
            self._flush()
        self._waiting[key] = stored
        self._waiting_bytes += stored.nbytes
        tensor = StoredTensor(name, moment, name_of(array), array.shape, len(self._sizes), checksum(stored), summary)
        self._copied_bytes += stored.nbytes if is_copy else 0
        if self._copied_bytes > _COPIED_BYTES:
            self._flush()
        return tensor

    def _flush(self) -> None:
        if not self._waiting:
            return
        self._sizes.append(self._write(tensor_file(len(self._sizes)), stop_format.file_of(self._waiting)))
        self._waiting, self._waiting_bytes, self._copied_bytes = {}, 0, 0
        self._on_written(sum(self._sizes))

    def seal(self, header_file: str, header: Header | RunHeader, contents: Contents | RunContents) -> None:
        """Write the last tensors and the two JSON files."""
        self._flush()
        data = _json(structs.replace(contents, file_sizes=self._sizes))
        header = structs.replace(header, contents_crc32=zlib.crc32(data))
        self._write(CONTENTS_FILE, [data])
        self._write(header_file, [msgspec.json.format(_json(header))])

    def _write(self, name: str, parts: Iterable[bytes | memoryview]) -> int:
        """Write a new file from start to end, which is all that a mounted bucket allows, and return its size."""
        with open(self._path / name, "xb", opener=private_files.opener) as file:
            self.files.append(self._path / name)
            size = sum(map(file.write, parts))
            file.flush()
            # A network file system reports a full disk only now, and a machine that dies must not leave a hollow stop.
            os.fsync(file.fileno())
        return size


class StopDraft(Draft):
    """A stop that is being written: in a hidden folder or, where that cannot be renamed, in its own."""

    def __init__(self, folder: Path, header: Header, on_written: Callable[[int], None]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        when = time.strftime("%Y%m%d-%H%M%S", time.localtime(header.time))
        rank = "" if header.rank is None else f"-rank{header.rank}"
        self._header, self._name = header, f"{FOLDER_PREFIX}{when}-step{header.stop.step}{rank}"
        self._is_hidden, self._is_finished = abilities_of(folder).renames, False
        # Other machines do not see a bucket's new folder until it has a file, so no name is known to be free.
        path = _hidden_in(folder) if self._is_hidden else folder / f"{self._name}-{uuid.uuid4().hex[:6]}"
        private_files.make_folder(path)
        super().__init__(path, on_written)

    def finish(self, contents: Contents) -> Path:
        """Show the stop to readers, and return its folder."""
        self.seal(HEADER_FILE, self._header, contents)
        if self._is_hidden:
            names = itertools.chain([self._name], (f"{self._name}-{number}" for number in itertools.count(2)))
            free = next(path for each in names if not (path := self._path.with_name(each)).exists())
            self._path = self._path.rename(free)
        self._is_finished = True
        return self._path

    def close(self) -> None:
        if not self._is_finished:
            shutil.rmtree(self._path, ignore_errors=True)


def drafting(folder: Path, header: Header, on_written: Callable[[int], None] = lambda _: None) -> "closing[StopDraft]":
    """Begin a stop, of which nothing is left unless it is finished. Raise OSError if it cannot be written."""
    return closing(StopDraft(folder, header, on_written))


def remove(stop: Path) -> None:
    """Remove a stop so that no reader finds half of it."""
    if abilities_of(stop.parent).renames:
        shutil.rmtree(stop.rename(_hidden_in(stop.parent)))
        return
    for name in (HEADER_FILE, CONTENTS_FILE):
        (stop / name).unlink()
    shutil.rmtree(stop, ignore_errors=True)  # A bucket's folder goes with its last file.


def _json(struct: msgspec.Struct) -> bytes:
    return msgspec.json.encode(all_printable(redactor().data(msgspec.to_builtins(struct))))


def _hidden_in(folder: Path) -> Path:
    return folder / f".{FOLDER_PREFIX}{uuid.uuid4().hex}"
