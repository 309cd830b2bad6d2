"""This opens a saved stop. A tensor is read only when it is asked for, and is checked as it is read."""

import functools
import json
import os
import zlib
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from ..tensors.dtypes import Array, dtype_named
from ..tensors.limits import MIB
from .format import (
    CONTENTS_FILE,
    FOLDER_PREFIX,
    FORMAT,
    HEADER_FILE,
    Contents,
    Header,
    StoredTensor,
    checksum,
    decode,
    key_of,
    tensor_file,
)

_JSON_BYTES = 512 * MIB

_Struct = TypeVar("_Struct")


class Unreadable(ValueError):
    """The stop is missing, cut, damaged or too new. The message says which."""


class _Version(msgspec.Struct):
    format: int


class StoredStop:
    """It is one stop's folder. Making it reads only the header, and every method may raise `Unreadable`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        data = self._bytes_in(HEADER_FILE)
        if (version := self._parse(HEADER_FILE, data, _Version).format) > FORMAT:
            raise Unreadable(
                f"{path} is a saved stop of format {version}, and this release reads up to format {FORMAT}: "
                "upgrade tb_debugger_plugin"
            )
        self.header = self._parse(HEADER_FILE, data, Header)

    @functools.cached_property
    def contents(self) -> Contents:
        data = self._bytes_in(CONTENTS_FILE)
        if zlib.crc32(data) != self.header.contents_crc32:
            raise self._damaged(f"{CONTENTS_FILE} is cut short, or does not match its checksum")
        return self._parse(CONTENTS_FILE, data, Contents)

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {each.name: each for each in self.contents.tensors}

    @functools.cached_property
    def _readable(self) -> dict[str, StoredTensor]:
        return {each.name: each for each in self.contents.extra_tensors} | self.tensors

    def check_files(self) -> None:
        """Finds a file of tensors that is missing or cut, without reading any."""
        for number in range(len(self.contents.file_sizes)):
            self._checked_file(number)

    def read(self, name: str) -> Array:
        """Raises KeyError if the stop has no such tensor."""
        return self._read(self._readable[name])

    def mapped(self, name: str, is_checked: bool = False) -> Array:
        """Gives a tensor of numbers as a view of its file, which takes no memory of its own however large it is.

        Unless it `is_checked` already, it is first read through in pieces, for its checksum.
        """
        tensor = self._readable[name]
        path = self._checked_file(tensor.file)
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:  # Opening it validates the file's own header.
                start, end = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key_of(name)]["data_offsets"]
                offset, crc32 = file.seek(start, os.SEEK_CUR), 0
                for done in () if is_checked else range(start, end, MIB):
                    crc32 = zlib.crc32(file.read(min(MIB, end - done)), crc32)
                if not is_checked and crc32 != tensor.crc32:
                    raise ValueError(f"{name} does not match its checksum")
                stored = np.asarray(np.memmap(file, np.uint8, "r", offset, end - start))
            return decode(stored, tensor.dtype, tensor.shape)
        except (SafetensorError, OSError, ValueError, TypeError, KeyError) as error:
            raise self._damaged(f"in {path.name}, {error}") from None

    def generators(self) -> dict[str, Array]:
        return {each.name: self._read(each) for each in self.contents.generators}

    def _read(self, tensor: StoredTensor) -> Array:
        path = self._checked_file(tensor.file)
        try:
            dtype_named(tensor.dtype)  # NumPy learns of bfloat16 through this.
            with safe_open(path, "numpy") as file:
                stored = file.get_tensor(key_of(tensor.name))
            if checksum(stored) != tensor.crc32:
                raise ValueError(f"{tensor.name} does not match its checksum")
            return decode(stored, tensor.dtype, tensor.shape)
        except (SafetensorError, OSError, ValueError, TypeError) as error:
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
        return Unreadable(f"the saved stop {self.path} is damaged: {reason}")


def is_stop(folder: Path) -> bool:
    """A stop may have been renamed, and one that has lost its header is still to be reported as damaged."""
    if folder.name.startswith(f".{FOLDER_PREFIX}"):  # It is being written.
        return False
    return os.path.isfile(folder / HEADER_FILE) or os.path.isfile(folder / tensor_file(0))


def open_stop(path: str | os.PathLike[str]) -> StoredStop:
    """Takes a stop's folder, a file in it, or a folder of stops. Of several it gives the newest.

    Of a job's parts, that is the one of the rank where the fault began.
    """
    folder = Path(path).absolute()
    if not folder.exists():
        raise FileNotFoundError(f"there is no saved stop at {folder}: it does not exist")
    if folder.is_file() and not is_stop(folder.parent):
        raise Unreadable(f"{folder} is not a saved stop, which is a folder with a {HEADER_FILE} in it")
    folder = folder.parent if folder.is_file() else folder
    stops = [StoredStop(folder)] if is_stop(folder) else _stops_in(folder)
    if not stops:
        raise Unreadable(f"{folder} is not a saved stop, and holds none")
    newest = max(stops, key=lambda each: each.header.time)
    parts = [each for each in stops if each is newest or are_parts(each.header, newest.header)]
    stop = min(parts, key=lambda each: (not has_origin(each.header), each.header.rank or 0))
    stop.check_files()
    return stop


def _stops_in(folder: Path) -> list[StoredStop]:
    """A damaged stop is passed over only if a newer one is whole. Their names sort by time."""
    stops: list[StoredStop] = []
    for path in sorted(filter(is_stop, folder.iterdir()), reverse=True):
        try:
            stops.append(StoredStop(path))
        except Unreadable:
            if not stops:
                raise
    return stops


def are_parts(one: Header, other: Header) -> bool:
    """Says whether two ranks have saved these at one stop. A job that is run again may have the same id."""
    is_same = one.job is not None and (one.job, one.stop.step) == (other.job, other.stop.step)
    return is_same and one.rank != other.rank and one.launch.started < other.time and other.launch.started < one.time


def has_origin(header: Header) -> bool:
    return header.stop.origin is not None and not header.stop.origin.received
