"""The contract between the engine and the place where saved stops and run recordings are found."""

from pathlib import Path
from typing import Protocol

from . import bodies
from .program import Program

SAVED_PREFIX = "saved-"  # Every saved stop's id starts with this.


class Archive(Protocol):
    """The saved stops and recordings. Methods read the disk, so callers hold no lock. A refusal is a ValueError."""

    version: int  # Changes with the listing.
    folder_for_saving: str  # A stop that is saved here will be listed. It is empty if there is no such folder.

    def listing(self) -> bodies.SavedStops: ...
    def refresh(self) -> None: ...
    def open(self, stop_id: str) -> Program: ...
    def about(self, stop_id: str) -> bodies.About: ...
    def path_of_run(self, run_id: str) -> Path: ...
    def featured(self) -> Program | None:
        """Return the stop that TensorBoard was started to show, if there is one."""
