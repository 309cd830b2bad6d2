"""The user's choices of what counts as a fault, and of what follows from one."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Literal, TypeAlias, cast, get_args

from ...saved.mounts import abilities_of
from ...schema.origin import FaultKind
from ...schema.paths import on_this_machine

OnFault: TypeAlias = Literal["pause", "exit", "skip", "pdb"]
ACTIONS: tuple[OnFault, ...] = get_args(OnFault)

OF_UPDATES: tuple[FaultKind, ...] = ("nonfinite", "spike")  # Either of these has every update checked.


@dataclass(frozen=True)
class FaultOptions:
    """What the command line, `attach` and `check` all come down to."""

    break_on: frozenset[FaultKind] = frozenset()
    on_fault: OnFault = "pause"
    save: Path | None = None  # Each fault's stop is saved in this folder.
    report: Path | None = None  # The latest fault's report is written to this file.
    traces_ops: bool = False
    spike_sensitivity: float = 1.0

    @property
    def checks_updates(self) -> bool:
        return not self.break_on.isdisjoint(OF_UPDATES)


def options_from(
    break_on: str | Iterable[str] | None,
    on_fault: str | None,
    save: str | os.PathLike[str] | None,
    traces_ops: bool,
    report: Path | None = None,
    spike_sensitivity: object = 1.0,
) -> FaultOptions:
    """Raise ValueError for a bad choice. Whoever says what to do at a fault wants a NaN to be one, by default."""
    if on_fault not in (None, *ACTIONS):
        raise ValueError(f"on_fault must be one of {', '.join(ACTIONS)}, not {on_fault!r}")
    if break_on is None:
        break_on = () if on_fault is None and save is None else "nonfinite"
    folder = None if save is None else folder_from(save)
    kinds = kinds_from(break_on)
    return FaultOptions(kinds, on_fault or "pause", folder, report, traces_ops, sensitivity_from(spike_sensitivity))


def sensitivity_from(given: object) -> float:
    with suppress(ValueError):
        if isinstance(given, str | Real) and 0 < float(given) < math.inf:
            return float(given)
    raise ValueError(f"spike_sensitivity must be a number above 0, such as 0.5 or 2, not {given!r}")


def kinds_from(given: str | Iterable[str]) -> frozenset[FaultKind]:
    known = get_args(FaultKind)
    words = [each.strip() for each in given.split(",")] if isinstance(given, str) else given
    words = list(words) if isinstance(words, Iterable) else [words]
    if not all(each in known for each in words):
        raise ValueError(f"break_on must be {', '.join(known)}, or several with commas between, not {given!r}")
    return frozenset(cast(list[FaultKind], words))


def folder_from(given: str | os.PathLike[str], contents: str = "stops") -> Path:
    """Return the folder to save in, unmade. One that cannot be used is refused now, not at three in the morning."""
    if not os.fspath(given):
        raise ValueError(f"save must name a folder on this machine, not {given!r}")
    folder = Path(on_this_machine(given)).resolve()  # The program may change its working directory.
    refusal = f"{contents} cannot be saved in {folder}"
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ValueError(f"{refusal}: {nearest} is not a folder that this user can write to")
    try:
        abilities_of(nearest)
    except OSError as error:
        raise ValueError(f"{refusal}, where writing a file failed: {error.strerror or error}") from None
    return folder
