"""The storage that saved stops and run recordings share: two JSON files, and safetensors files."""

import os
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from safetensors import SafetensorError, safe_open

from ..tensors.dtypes import Array, dtype_named
from ..tensors.limits import MIB
from .format import CONTENTS_FILE, Contents, StoredTensor, checksum, decode, key_of, tensor_file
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


class Folder:
    """A stop or a recording on disk. A file that is not as it was written raises `Unreadable` as it is read."""

    noun: str  # Messages call the folder this.

    def __init__(self, path: Path) -> None:
        self.path = path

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

    def _open(self, path: Path) -> AbstractContextManager[Any]:
        return safe_open(path, "numpy")

    def _read(self, tensor: StoredTensor) -> Array:
        path = self._checked_file(tensor.file)
        try:
            dtype_named(tensor.dtype)  # NumPy learns of bfloat16 through this.
            with self._open(path) as file:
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
        return Unreadable(f"the {self.noun} {self.path} is damaged: {reason}")
