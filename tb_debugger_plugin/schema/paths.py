"""Telling a path on this machine from a URL, which TensorBoard and many scripts take in the same places."""

import os
import re

# `pathlib` makes `gs:/bucket` of `gs://bucket`. A single letter is a drive.
_URL = re.compile(r"^[a-z][a-z0-9+]+:[/\\]|://", re.IGNORECASE)


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.search(os.fspath(path)))


def on_this_machine(path: str | os.PathLike[str]) -> str:
    """Return a path that the user gave, with `~` expanded. Raise ValueError for a URL."""
    if is_url(path):
        raise ValueError(
            f"{os.fspath(path)} is a URL, and the debugger reads and writes only files on this machine: "
            "give a local path, which may be in a mounted bucket"
        )
    return os.path.expanduser(path)
