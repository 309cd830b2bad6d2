"""Which rank of a job writes the one report, gathering their findings, and keeping each alive until all have saved.

A collective op would hang if some rank never met the fault, so the ranks meet in a folder beside the
report instead, and wait for each other only briefly.
"""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..contract import Job

_MEETING_SECONDS = 10
_WRITING_SECONDS = 60
_SAVING_SECONDS = 1800


@contextmanager
def electing(report: Path, job: Job, number: int, step: int, received: bool, is_partial: bool) -> Iterator[bool]:
    """Return whether this rank is to report: the lowest one that the earliest NaN was born on.

    The others wait until it has, because a launcher kills every rank once one exits. `number` counts faults.
    If the job `is_partial`, some ranks run without the debugger, and the NaN may have been born on one of those.
    """
    folder = report.with_name(f".{report.name}.{_meeting(job, number)}")
    own = f"claim-{int(received)}-{step:020}-{job.rank:010}"
    since = time.time() - _MEETING_SECONDS - _WRITING_SECONDS
    claims = partial(_marks, folder, "claim", since)
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        (folder / own).touch()
    _wait(lambda: len(claims()) >= job.size or not folder.exists(), _MEETING_SECONDS)
    made = claims() or [own]
    # If every rank only received it, one must still say so.
    may_report = not received or len(made) >= job.size or is_partial
    is_reported = not folder.exists() and report.exists() and report.stat().st_mtime > since
    elected = may_report and made[0] == own and not is_reported
    try:
        yield elected
    finally:
        if not elected:
            has_reporter = len(made) >= job.size or made[0].startswith("claim-0")
            _wait(lambda: not (has_reporter and folder.exists()), _WRITING_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def holding_exit(saved_in: Path, job: Job, number: int) -> Iterator[None]:
    """Surround the saving of this rank's part, and then wait for the ranks that are still saving theirs."""
    folder, since = saved_in / f".ranks.{_meeting(job, number)}", time.time() - _SAVING_SECONDS
    came, done = (partial(_marks, folder, state, since) for state in ("came", "done"))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"came-{job.rank}").touch()
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / f"done-{job.rank}").touch()
    _wait(lambda: len(came()) >= job.size or not folder.exists(), _MEETING_SECONDS)
    _wait(lambda: len(done()) >= len(came()), _SAVING_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


def gather(report: Path, job: Job, own: bytes) -> list[bytes]:
    """Give rank 0 the notes of the ranks that come in time, in order. The others get none, once it has them."""
    folder, name = report.with_name(f".{report.name}.{_meeting(job, 0)}"), f"note-{job.rank:010}"
    came = partial(_marks, folder, "note", time.time() - _WRITING_SECONDS)
    notes = [] if job.rank else [own]
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        (folder / f".{name}").write_bytes(own)
        (folder / f".{name}").replace(folder / name)
        _wait(lambda: not folder.exists() or (not job.rank and len(came()) >= job.size), _WRITING_SECONDS)
        notes += [] if job.rank else [(folder / each).read_bytes() for each in came()[1:]]
    shutil.rmtree(folder, ignore_errors=True)
    return notes


def _meeting(job: Job, number: int) -> str:
    return f"{hashlib.sha256(job.id.encode()).hexdigest()[:12]}-{number}"


def _marks(folder: Path, state: str, since: float) -> list[str]:
    """Return the names of the files by which ranks have marked this state. Older ones are of a job that was killed."""
    with suppress(OSError):
        return sorted(path.name for path in folder.glob(f"{state}-*") if path.stat().st_mtime > since)
    return []


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
