"""What a file system allows besides writing a new file from start to end. A mounted bucket may allow nothing else."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import private_files


class Abilities(NamedTuple):
    """What a trial has shown to work."""

    renames: bool
    removes: bool


_BY_DEVICE: dict[int, Abilities] = {}


def abilities_of(folder: Path) -> Abilities:
    """Raise OSError if no file can be written. Each file system is tried once, since it may keep the trial's file."""
    if (device := folder.stat().st_dev) not in _BY_DEVICE:
        _BY_DEVICE[device] = _tried(folder)
    return _BY_DEVICE[device]


def _tried(folder: Path) -> Abilities:
    trial, renamed = (folder / f".tb-debugger-trial-{uuid.uuid4().hex}" for _ in range(2))
    private_files.make_folder(trial)
    try:
        with open(trial / "trial", "xb", buffering=0) as file:
            file.write(b"\n")
            os.fsync(file.fileno())
        with suppress(OSError):  # Some mounts rename a folder only while it is empty.
            trial = trial.rename(renamed)
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    return Abilities(renames=trial == renamed, removes=not (trial / "trial").exists())
