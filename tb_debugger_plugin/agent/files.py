"""Writing the files that a command's flags name: reports and findings."""

import json
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ..saved import private_files
from ..saved.redaction import redactor


def is_stream(path: Path) -> bool:
    """Return whether it is such as /dev/stdout, where a second writing would not replace the first."""
    return os.path.exists(path) and (not os.path.isfile(path) or str(path.parent) in ("/dev", "/dev/fd"))


def write_json(path: Path, content: object, is_private: bool = True) -> str:
    """Write it without its secrets, as `write_whole` does."""
    data = json.dumps(redactor().data(content), indent=2).encode() + b"\n"
    return write_whole(path, lambda file: file.write(data), is_private)


def write_whole(path: Path, fill: Callable[[BinaryIO], object], is_private: bool = True) -> str:
    """Return a line that says whether the file was written.

    A reader never finds half a file, and a failure leaves an earlier one as it was, unless the mount cannot rename.
    """

    def write(target: Path, mode: str = "wb") -> None:
        with open(target, mode, opener=private_files.opener if is_private else None) as file:
            fill(file)  # type: ignore[arg-type]

    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}")
    try:
        if is_stream(path):
            write(path, "ab")
        else:
            write(draft)
            try:
                draft.replace(path)
            except OSError:
                write(path)
    except OSError as error:
        return f"cannot write {path}: {error.strerror or error}"
    finally:
        with suppress(OSError):
            draft.unlink()
    return f"wrote {path}"
