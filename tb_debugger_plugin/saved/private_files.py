"""Files and folders that only their owner can read, as a core dump is."""

import os
from pathlib import Path


def opener(path: str, flags: int) -> int:
    """Open a file for its owner alone, as the `opener` of `open`."""
    return os.open(path, flags, 0o600)


def make_folder(path: Path, exist_ok: bool = False) -> None:
    """Make the folders above it too, with the usual permissions."""
    path.mkdir(0o700, parents=True, exist_ok=exist_ok)
