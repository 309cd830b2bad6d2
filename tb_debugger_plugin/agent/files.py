"""Writing the files that a command's flags name: reports and findings."""

import io
import itertools
import json
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ..saved import private_files
from ..saved.mounts import abilities_of
from ..saved.redaction import redactor


class _Forward(io.BufferedWriter):
    """A file that is written from start to end, as a mounted bucket demands. Given the chance, `zipfile` goes back."""

    def seek(self, *_: object) -> int:
        raise io.UnsupportedOperation("seek")


def is_written_once(path: Path) -> bool:
    """Return whether a second writing would not replace the first, as in a stream or where nothing can be removed."""
    with suppress(OSError):
        return _is_stream(path) or not abilities_of(path.parent).removes
    return False


def _is_stream(path: Path) -> bool:
    """Return whether it is such as /dev/stdout."""
    return os.path.exists(path) and (not os.path.isfile(path) or str(path.parent) in ("/dev", "/dev/fd"))


def write_json(path: Path, content: object, is_private: bool = True) -> str:
    """Write it without its secrets, as `write_whole` does."""
    data = json.dumps(redactor().data(content), indent=2).encode() + b"\n"
    return write_whole(path, lambda file: file.write(data), is_private)


def write_whole(path: Path, fill: Callable[[BinaryIO], object], is_private: bool = True) -> str:
    """Return a line that says whether the file was written, and where.

    A reader never finds half a file, and a failure leaves an earlier one as it was, unless the mount cannot rename.
    """

    def write(target: Path, mode: str = "w") -> None:
        with _Forward(io.FileIO(str(target), mode, opener=private_files.opener if is_private else None)) as file:
            fill(file)

    try:
        if _is_stream(path):
            write(path, "a")
        elif abilities_of(path.parent).renames:
            _write_by_renaming(path, write)
        elif (written := _write_in_place(path, write)) != path:
            return f"wrote {written}, since this file system cannot replace {path.name}"
    except OSError as error:
        return f"cannot write {path}: {error.strerror or error}"
    return f"wrote {path}"


def _write_by_renaming(path: Path, write: Callable[[Path], None]) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}")
    try:
        write(draft)
        try:
            draft.replace(path)
        except OSError:  # The file may be a mount point itself, as in a container.
            write(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def _write_in_place(path: Path, write: Callable[[Path], None]) -> Path:
    """Return the file that was written: a numbered one, if the mount neither overwrites nor removes the old one."""
    if path.exists():
        with suppress(OSError):
            write(path)
            return path
        with suppress(OSError):
            path.unlink()
    numbered = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(2))
    write(free := next(each for each in itertools.chain([path], numbered) if not each.exists()))
    return free
