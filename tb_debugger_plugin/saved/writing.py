"""The writer of a saved stop. It takes a few tensors at a time, and a reader finds either all of it or nothing."""

import itertools
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from ..schema.moment import Moment
from ..schema.text import all_printable
from ..tensors.dtypes import Array, is_text, name_of
from ..tensors.limits import MIB
from ..tensors.summary import Summary
from . import format as stop_format
from . import private_files
from .format import CONTENTS_FILE, FOLDER_PREFIX, HEADER_FILE, Contents, Header, StoredTensor, checksum, tensor_file
from .redaction import redactor
from .run_format import RunContents, RunHeader

_FILE_BYTES = 128 * MIB  # No more than this, or than one tensor, is brought from a device at a time.
_COPIED_BYTES = 4 * MIB


class Draft:
    """A stop or a run recording that is being written, in a hidden folder. No secret is written."""

    def __init__(self, path: Path, on_written: Callable[[int], None]) -> None:
        # `on_written` is told how many bytes of tensors are on disk so far.
        self._path, self._on_written = path, on_written
        self._waiting: dict[str, Array] = {}
        self._waiting_bytes = self._copied_bytes = 0
        self._sizes: list[int] = []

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
        self._sizes.append(_write(self._path / tensor_file(len(self._sizes)), stop_format.file_of(self._waiting)))
        self._waiting, self._waiting_bytes, self._copied_bytes = {}, 0, 0
        self._on_written(sum(self._sizes))

    def seal(self, header_file: str, header: Header | RunHeader, contents: Contents | RunContents) -> None:
        """Write the last tensors and the two JSON files."""
        self._flush()
        data = _json(structs.replace(contents, file_sizes=self._sizes))
        header = structs.replace(header, contents_crc32=zlib.crc32(data))
        _write(self._path / CONTENTS_FILE, [data])
        _write(self._path / header_file, [msgspec.json.format(_json(header))])

    def finish(self, header: Header, contents: Contents) -> Path:
        """Give the stop its name, and so show it to readers."""
        self.seal(HEADER_FILE, header, contents)
        when = time.strftime("%Y%m%d-%H%M%S", time.localtime(header.time))
        name = f"{FOLDER_PREFIX}{when}-step{header.stop.step}" + ("" if header.rank is None else f"-rank{header.rank}")
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return self._path.rename(next(path for each in names if not (path := self._path.with_name(each)).exists()))


@contextmanager
def drafting(folder: Path, on_written: Callable[[int], None] = lambda _: None) -> Iterator[Draft]:
    """Yield a new draft, of which nothing is left unless it is finished. Raise OSError if it cannot be written."""
    private_files.make_folder(path := _hidden_in(folder))
    try:
        yield Draft(path, on_written)
    finally:
        shutil.rmtree(path, ignore_errors=True)


def remove(stop: Path) -> None:
    """Remove a stop so that no reader finds half of it."""
    shutil.rmtree(stop.rename(_hidden_in(stop.parent)))


def try_writing(folder: Path) -> None:
    """Do all that writing a stop does to a file system, and leave nothing. Raise OSError if it is refused."""
    with drafting(folder) as draft:
        draft.add("trial", Moment(), np.zeros(1))
        draft._flush()
        remove(draft._path)


def _json(struct: msgspec.Struct) -> bytes:
    return msgspec.json.encode(all_printable(redactor().data(msgspec.to_builtins(struct))))


def _hidden_in(folder: Path) -> Path:
    return folder / f".{FOLDER_PREFIX}{uuid.uuid4().hex}"


def _write(path: Path, parts: Iterable[bytes | memoryview]) -> int:
    """Write a new file from start to end, which is all that a mounted bucket allows, and return its size."""
    with open(path, "xb", opener=private_files.opener) as file:
        size = sum(map(file.write, parts))
        file.flush()
        # A network file system reports a full disk only now, and a machine that dies must not leave a hollow stop.
        os.fsync(file.fileno())
    return size
