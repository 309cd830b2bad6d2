"""The file of `--report`, and the arrays beside it."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...saved.redaction import redactor
from ...tensors.dtypes import Array, computable, is_text
from ..files import is_written_once, write_json, write_whole
from ..values import Value
from .retention import Retention


class ReportFile:
    """The report of the latest streak's first fault, with the other faults that are kept under `others`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._main: dict[str, Any] | None = None  # It is None while another rank's report is in the file.
        self._retention: Retention[dict[str, Any]] = Retention()

    def add(
        self, report: dict[str, Any], values: Mapping[str, Value], origin: Hashable, continues_streak: bool
    ) -> list[str]:
        """Write the files, and return a line on each new one. The small one goes first, in case the disk is full."""
        self._retention.add(report, origin, continues_streak)
        if continues_streak:
            self.refresh()
            return []
        if is_written_once(self.path):  # It is never refreshed, and no file of arrays could be told to be its own.
            return [self._write(report, arrays=None)]
        self._main = report
        arrays = {name.removeprefix("origin."): _ReadLater(value) for name, value in values.items()}
        return [
            self._write(report, self._arrays_path.name),
            write_whole(self._arrays_path, lambda file: np.savez(file, **arrays)),  # type: ignore[arg-type]
        ]

    def remove(self) -> None:
        """Delete what this process has written."""
        for path in (self.path, self._arrays_path) if self._main else ():
            with suppress(OSError):
                path.unlink()

    def cede(self) -> None:
        """Leave the file alone for the rest of the streak, since another rank has written it."""
        self._main = None

    def refresh(self) -> None:
        """Write the reports as they are now. A failure leaves the file as it was."""
        if self._main:
            self._write(self._main, self._arrays_path.name)

    @property
    def _arrays_path(self) -> Path:
        return self.path.with_suffix(".inputs.npz" if self.path.suffix == ".npz" else ".npz")

    def _write(self, main: dict[str, Any], arrays: str | None) -> str:
        others = [each for each in self._retention.items if each is not main]
        return write_json(self.path, main | {"arrays": arrays, "others": others})


class _ReadLater:
    """What NumPy takes for an array as it comes to write it, so that only one is in memory at a time."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __array__(self, *_: object, **__: object) -> Array:
        return _storable(self._value.numpy())


def _storable(array: Array) -> Array:
    """Return the array in a dtype that loads without pickle and without ml_dtypes."""
    if is_text(array):
        return redactor().array(array).astype(bytes)
    return array if array.dtype.isbuiltin == 1 else computable(array)
