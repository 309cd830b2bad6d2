"""Writing a fault's tensors out to disk as they come, so that explaining it takes little more memory than the step.

The files have no name, so no other account can open them, and the system removes them however the process ends.
"""

import errno
import math
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..tensors.dtypes import Array, dtype_named, real
from ..tensors.limits import MIB
from ..tensors.summary import BLOCK
from .trimming import Trimmer
from .values import Value

IN_MEMORY_BYTES = 4 * MIB  # So much is simply copied, and a small job never needs a disk.
_TINY_BYTES = 256  # The note of where a tensor lies on disk takes as much.
_FILE_BYTES = 64 * MIB  # A file goes with the last of its tensors, so one that lives on holds little else.
_SHARE_OF_DISK = 4  # At most a quarter of the free space is taken. The saved stop needs as much again, and the weights.
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOENT)
_IN_RAM = ("tmpfs", "ramfs")


class _NoRoom(Exception):
    """No disk has taken a tensor."""


class _File:
    """A file without a name, which is written from start to end."""

    def __init__(self, descriptor: int) -> None:
        self.size = 0
        self.writer: int | None = os.getpid()  # A forked child shares the descriptor, and must not write to it.
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def free_bytes(self) -> float:
        disk = os.fstatvfs(self._descriptor)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf  # Some mounts give no figures.

    def append(self, array: Array) -> int:
        """Return where the array starts. After an error the file takes nothing more."""
        start, writer, self.writer = self.size, self.writer, None
        for run in _runs(array):
            data = _bytes_of(np.ascontiguousarray(run))
            while data:
                data = data[os.write(self._descriptor, data) :]
        self.size, self.writer = start + array.nbytes, writer
        return start

    def read(self, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        data = _bytes_of(array := np.empty(shape, dtype))
        while data:
            if not (count := os.preadv(self._descriptor, [data], start)):
                raise OSError("a tensor that was written out is cut short")
            data, start = data[count:], start + count
        return array


class Spilled(Value):
    """A value on disk. It never changes, and it is read anew each time, so it never stays in memory."""

    def __init__(self, value: Value, file: _File, start: int, stored: Array) -> None:
        self._shape, self._dtype, self._strides = value.shape, stored.dtype.name, value.strides
        self._file, self._start, self._stored_shape = file, start, stored.shape
        self._is_from_device = value.is_from_device

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self._strides

    @property
    def is_from_device(self) -> bool:
        return self._is_from_device

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * dtype_named(self._dtype).itemsize

    def numpy(self) -> Array:
        stored = self._file.read(self._start, self._stored_shape, dtype_named(self._dtype))
        return stored if stored.shape == self._shape else np.broadcast_to(stored, self._shape)

    def pieces(self) -> Iterator[Any]:
        if self._stored_shape != self._shape:
            yield from super().pieces()
            return
        size, dtype = math.prod(self._shape), dtype_named(self._dtype)
        for done in range(0, size, BLOCK):
            yield real(self._file.read(self._start + done * dtype.itemsize, (min(BLOCK, size - done),), dtype))

    def element(self, index: int) -> Value:
        dtype, rows, shape = dtype_named(self._dtype), self._stored_shape[0], self._stored_shape[1:]
        start = self._start + range(self._shape[0])[index] % rows * math.prod(shape) * dtype.itemsize
        return Value(np.broadcast_to(self._file.read(start, shape, dtype), self._shape[1:]))

    def snapshot(self) -> Value:
        return self

    def on_host(self) -> Value:
        return self

    def set_aside(self, keep: Callable[[Value], Value]) -> Value:
        return self


class Spill:
    """The place for the tensors that are kept for a fault. What it gives back no later in-place op changes."""

    def __init__(self, save_folder: Callable[[], Path | None]) -> None:
        self.trim = Trimmer().trim
        self._save_folder = save_folder
        self._in_memory: weakref.WeakSet[Value] = weakref.WeakSet()
        self._copied = 0  # Their size.
        self._freed: deque[int] = deque()  # A finalizer can run at any point, so it takes no lock.
        self._files: weakref.WeakSet[_File] = weakref.WeakSet()
        self._latest: Callable[[], _File | None] = lambda: None
        self._refusing: set[str | Path] = set()
        self._lock = threading.RLock()  # Replicas and backward passes run on threads of their own.

    def keep(self, value: Value) -> Value:
        """Keep a tensor that the report needs. If no disk has room for it, it is copied."""
        return self.try_keep(value) or value.snapshot()

    def try_keep(self, value: Value) -> Value | None:
        """Keep a tensor that can be done without. Return None if no disk has room for it."""
        with self._lock, suppress(_NoRoom):
            return value.set_aside(self._keep_dense)
        return None

    def _keep_dense(self, value: Value) -> Value:
        if value in self._in_memory:
            return value
        if value.nbytes <= _TINY_BYTES or value.dtype == "string":
            return value.snapshot()
        while self._freed:
            self._copied -= self._freed.popleft()
        if self._copied + value.nbytes <= IN_MEMORY_BYTES:
            self._in_memory.add(copy := value.snapshot())
            self._copied += value.nbytes
            weakref.finalize(copy, self._freed.append, value.nbytes)
            return copy
        self.trim()
        array = value.numpy()
        # An expanded mask may take far less than its shape says.
        stored = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        taken = sum(each.size for each in self._files)
        for file in self._candidates():
            with suppress(OSError):
                if (taken + stored.nbytes) * _SHARE_OF_DISK <= file.free_bytes() + taken:
                    start = file.append(stored)
                    self._files.add(file)
                    self._latest = weakref.ref(file)
                    return Spilled(value, file, start, stored)
        raise _NoRoom

    def _candidates(self) -> Iterator[_File]:
        """Yield the files to try, the best first. A new one is made only once the earlier ones have failed."""
        if (latest := self._latest()) and latest.writer == os.getpid() and latest.size < _FILE_BYTES:
            yield latest
        folder = self._save_folder()
        if folder and hasattr(os, "O_TMPFILE"):
            with suppress(OSError):
                yield _File(os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600))
        # Here a file may have a name for a moment. A bucket's mount cannot take that away, so the folder comes last.
        for each in [*_temporary_folders(may_be_in_ram=not folder), folder]:
            if each and each not in self._refusing:
                try:
                    with tempfile.TemporaryFile(dir=each, prefix=".tb-debugger-") as file:
                        descriptor = os.dup(file.fileno())
                except OSError as error:
                    self._refusing |= set() if error.errno in _PASSING else {each}
                else:
                    yield _File(descriptor)


def _temporary_folders(may_be_in_ram: bool) -> list[str]:
    """Return those that are on a disk first."""
    import psutil

    mounts = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}

    def is_in_ram(folder: str) -> bool:
        path = Path(folder).resolve()
        return next((mounts[str(each)] for each in (path, *path.parents) if str(each) in mounts), "") in _IN_RAM

    folders = sorted(filter(None, [os.environ.get("TMPDIR"), "/tmp", "/var/tmp"]), key=is_in_ram)
    return [each for each in folders if may_be_in_ram or not is_in_ram(each)]


def _runs(array: Array) -> Iterator[Array]:
    """Yield views in row-major order, each contiguous or else small enough to copy."""
    if array.flags.c_contiguous or array.size <= BLOCK:
        yield array
    elif rows := BLOCK // array[0].size:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _runs(row)


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
