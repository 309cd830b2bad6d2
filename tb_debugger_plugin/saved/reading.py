"""The reader of a saved stop. A tensor is read only when it is asked for, and is checked as it is read."""

import functools
import os
import tempfile
from pathlib import Path

import numpy as np

from ..schema.paths import on_this_machine
from ..tensors.dtypes import Array
from .folder import Folder, Unreadable, refuse_if_closed
from .format import (
    CONTENTS_FILE,
    FOLDER_PREFIX,
    FORMAT,
    HEADER_FILE,
    Contents,
    Header,
    StoredTensor,
    decode,
    tensor_file,
)
from .run_format import RUN_HEADER_FILE


class StoredStop(Folder):
    """One stop's folder. Making it reads only the header, and every method may raise `Unreadable`."""

    noun = "saved stop"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.header = self._header(HEADER_FILE, Header, FORMAT)

    @functools.cached_property
    def contents(self) -> Contents:
        return self._contents(Contents, self.header.contents_crc32)

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {each.name: each for each in self.contents.tensors}

    @functools.cached_property
    def _readable(self) -> dict[str, StoredTensor]:
        return {each.name: each for each in self.contents.extra_tensors} | self.tensors

    def read(self, name: str) -> Array:
        """Return a tensor's value. Raise KeyError if the stop has no such tensor."""
        return self._read(self._readable[name])

    def mapped(self, name: str) -> Array:
        """Return a tensor of numbers as a view of a file, which takes no memory of its own however large it is.

        That file is a copy without a name, so nobody can cut it short or change it. It goes with the array.
        """
        tensor = self._readable[name]
        with self._reading(tensor) as (size, pieces):
            try:
                with tempfile.TemporaryFile() as copy:
                    copy.writelines(pieces)
                    copy.flush()
                    stored = np.asarray(np.memmap(copy, np.uint8, "r", shape=size))
            except OSError as error:
                raise Unreadable(f"cannot copy {name} to {tempfile.gettempdir()} (TMPDIR): {error.strerror}") from None
            return decode(stored, tensor.dtype, tensor.shape)

    def generators(self) -> dict[str, Array]:
        return {each.name: self._read(each) for each in self.contents.generators}


def is_stop(folder: Path) -> bool:
    """Return whether a folder is a stop, even if renamed. One without its header counts, to be reported as damaged."""
    if folder.name.startswith(f".{FOLDER_PREFIX}"):  # It is being written.
        return False
    # Tensors alone are a stop that is being written in place.
    has_the_rest = all(os.path.isfile(folder / name) for name in (tensor_file(0), CONTENTS_FILE))
    return os.path.isfile(folder / HEADER_FILE) or (has_the_rest and not os.path.exists(folder / RUN_HEADER_FILE))


def open_stop(path: str | os.PathLike[str]) -> StoredStop:
    """Open the stop at a path: its folder, a file in it, or a folder of stops, of which the newest is taken.

    Of a job's parts, that is the one of the rank where the fault began.
    """
    folder = Path(on_this_machine(path)).absolute()
    if not folder.exists():
        raise FileNotFoundError(f"there is no saved stop at {folder}: it does not exist")
    if folder.is_file() and not is_stop(folder.parent):
        raise Unreadable(f"{folder} is not a saved stop, which is a folder with a {HEADER_FILE} in it")
    folder = folder.parent if folder.is_file() else folder
    refuse_if_closed(folder)
    stops = [StoredStop(folder)] if is_stop(folder) else _stops_in(folder)
    if not stops:
        for each in filter(Path.is_dir, folder.glob(f"{FOLDER_PREFIX}*")):
            refuse_if_closed(each)
        raise Unreadable(f"{folder} is not a saved stop, and holds none")
    newest = max(stops, key=lambda each: each.header.time)
    parts = [each for each in stops if each is newest or are_parts(each.header, newest.header)]
    stop = min(parts, key=lambda each: (not has_origin(each.header), each.header.rank or 0))
    stop.check_files()
    return stop


def _stops_in(folder: Path) -> list[StoredStop]:
    """Return a folder's stops, newest first by name. A damaged one is passed over only if a newer one is whole."""
    stops: list[StoredStop] = []
    for path in sorted(filter(is_stop, folder.iterdir()), reverse=True):
        try:
            stops.append(StoredStop(path))
        except Unreadable:
            if not stops:
                raise
    return stops


def are_parts(one: Header, other: Header) -> bool:
    """Return whether two ranks have saved these at one stop. A job that is run again may have the same id."""
    is_same = one.job is not None and (one.job, one.stop.step) == (other.job, other.stop.step)
    return is_same and one.rank != other.rank and one.launch.started < other.time and other.launch.started < one.time


def has_origin(header: Header) -> bool:
    return header.stop.origin is not None and not header.stop.origin.received
