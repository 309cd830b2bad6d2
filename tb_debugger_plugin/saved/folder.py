"""The storage that saved stops and run recordings share: two JSON files, and safetensors files.

No file is ever mapped into memory, as the safetensors library would: one that is cut short meanwhile ends the process.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
import numpy as np

from ..tensors.dtypes import Array
from ..tensors.limits import MIB
from .format import CONTENTS_FILE, Contents, StoredTensor, decode, key_of, tensor_file
from .run_format import RunContents

_JSON_BYTES = 512 * MIB

_Struct = TypeVar("_Struct")


class Unreadable(ValueError):
    """The error for a folder that is missing, cut, damaged or too new. The message says which."""


def refuse_if_closed(folder: Path) -> None:
    """Raise `Unreadable` for a folder that this user may not look into, which would otherwise seem empty."""
    try:
        os.scandir(folder).close()
    except PermissionError:
        raise Unreadable(f"cannot read {folder}: only its owner can, who may share it with `chmod -R`") from None


class _Version(msgspec.Struct):
    format: int


class _Entry(msgspec.Struct):
    data_offsets: tuple[int, int] = 0, 0


def places_in(file: BinaryIO) -> dict[str, range]:
    """Return where each tensor's bytes lie in a safetensors file. Raise ValueError unless the file ends with them."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > min(size, _JSON_BYTES):
        raise ValueError("the header is longer than the file")
    try:
        entries = msgspec.json.decode(file.read(length), type=dict[str, _Entry])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"the header cannot be read ({error})") from None
    places = {key: range(*(8 + length + end for end in each.data_offsets)) for key, each in entries.items()}
    is_ordered = all(0 <= each.start <= each.stop for each in places.values())
    if not is_ordered or max((each.stop for each in places.values()), default=8 + length) != size:
        raise ValueError("the header does not match the file's size")
    return places


class Folder:
    """A stop or a recording on disk. A file that is not as it was written raises `Unreadable` as it is read."""

    noun: str  # Messages call the folder this.

    def __init__(self, path: Path) -> None:
        self.path = path
        self._places: dict[int, dict[str, range]] = {}  # A file may have thousands, so its header is read once.

    @property
    def contents(self) -> Contents | RunContents:
        raise NotImplementedError

    def check_files(self) -> None:
        """Find a file of tensors that is missing or cut, without reading any."""
        for number in range(len(self.contents.file_sizes)):
            self._checked_file(number)

    def _header(self, name: str, kind: type[_Struct], newest_format: int) -> _Struct:
        data = self._bytes_in(name)
        if (version := self._parse(name, data, _Version).format) > newest_format:
            raise Unreadable(
                f"{self.path} is a {self.noun} of format {version}, and this release reads up to format "
                f"{newest_format}: upgrade tb_debugger_plugin"
            )
        return self._parse(name, data, kind)

    def _contents(self, kind: type[_Struct], crc32: int) -> _Struct:
        data = self._bytes_in(CONTENTS_FILE)
        if zlib.crc32(data) != crc32:
            raise self._damaged(f"{CONTENTS_FILE} is cut short, or does not match its checksum")
        return self._parse(CONTENTS_FILE, data, kind)

    def _read(self, tensor: StoredTensor) -> Array:
        with self._reading(tensor) as (size, pieces):
            stored = np.empty(size, np.uint8)
            for start, piece in zip(range(0, size, MIB), pieces, strict=True):
                stored.data[start : start + MIB] = piece
            return decode(stored, tensor.dtype, tensor.shape)

    @contextmanager
    def _reading(self, tensor: StoredTensor) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Yield the size of a tensor's stored bytes, and those in pieces. They are checked after the last."""
        path = self._checked_file(tensor.file)
        try:
            with path.open("rb") as file:
                if tensor.file not in self._places:
                    self._places[tensor.file] = places_in(file)
                if (place := self._places[tensor.file].get(key_of(tensor.name))) is None:
                    raise ValueError(f"{tensor.name} is missing")
                yield len(place), _pieces(file, place, tensor)
        except Unreadable:
            raise
        except (OSError, ValueError, TypeError) as error:
            self._places.pop(tensor.file, None)  # The file may yet be mended.
            raise self._damaged(f"in {path.name}, {error}") from None

    def _checked_file(self, number: int) -> Path:
        path = self.path / tensor_file(number)
        size, expected = self._size_of(path.name), sum(self.contents.file_sizes[number : number + 1])
        if size != expected:
            how = "is cut short" if size < expected else "is too long"
            raise self._damaged(f"{path.name} {how}: it has {size:,} bytes, not {expected:,}")
        return path

    def _size_of(self, name: str) -> int:
        if not os.path.isfile(self.path / name):
            raise self._damaged(f"{name} is missing") if self.path.is_dir() else Unreadable(f"{self.path} is gone")
        return (self.path / name).stat().st_size

    def _bytes_in(self, name: str) -> bytes:
        try:
            if self._size_of(name) > _JSON_BYTES:
                raise self._damaged(f"{name} is larger than {_JSON_BYTES // MIB} MiB")
            return (self.path / name).read_bytes()
        except OSError as error:
            raise Unreadable(f"cannot read {self.path / name}: {error.strerror}") from None

    def _parse(self, name: str, data: bytes, kind: type[_Struct]) -> _Struct:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._damaged(f"{name} cannot be read ({error})") from None

    def _damaged(self, reason: str) -> Unreadable:
        return Unreadable(f"the {self.noun} {self.path} is damaged: {reason}")


def _pieces(file: BinaryIO, place: range, tensor: StoredTensor) -> Iterator[bytes]:
    crc32 = 0
    file.seek(place.start)
    for start in place[::MIB]:
        piece = file.read(size := min(MIB, place.stop - start))
        if len(piece) < size:
            raise ValueError(f"{tensor.name} is cut short")
        crc32 = zlib.crc32(piece, crc32)
        yield piece
    if crc32 != tensor.crc32:
        raise ValueError(f"{tensor.name} does not match its checksum")
