"""This rank's dealings with the job's key-value store. A store that has gone costs only their answers."""

import os
import time
import uuid
import weakref
from contextlib import suppress
from typing import Any

import torch

from .. import private

PATIENCE_SECONDS = 10
_PREFIX = "tb-debugger"
_LATEST = f"{_PREFIX}/generation"
_DEBUGGED = "debugged"
_MOST_COMPARED = 16


class JobStore:
    """The keys of the job's present generation, and the counts of its ranks.

    A store can outlive the ranks, as torchrun's does at a restart. So a rank that finds itself already listed in the
    latest generation begins another, and the others follow it there.
    """

    def __init__(self) -> None:
        self.size = 1
        self.is_whole = False  # Every rank is known to run under the debugger.
        self._group: weakref.ref[Any] | None = None
        self._generation = ""
        self._counts = {_DEBUGGED}  # This rank is one of each.
        self._has_counted = False
        self._process = os.getpid()  # A forked child shares the connection to the store, and must not use it.

    def open(self) -> Any:
        """Return the generation's part of the store. It raises RuntimeError if there is none."""
        if self._group is None or private.process_group() is None or os.getpid() != self._process:
            raise RuntimeError("this process is no rank")
        return torch.distributed.PrefixStore(f"{_PREFIX}/{self._generation}", private.job_store())

    def join(self) -> None:
        """Join the job of the default process group, unless that is the one that was joined last."""
        group = private.process_group()
        if self._group is None or self._group() is not group:
            self._group, self.size = weakref.ref(group), torch.distributed.get_world_size()
            self.is_whole = self._has_counted = False
            with suppress(RuntimeError):
                latest = self._latest()
                while not self._enter(latest):
                    latest = private.job_store().compare_set(_LATEST, latest, str(int(latest) + 1)).decode()

    @staticmethod
    def _latest() -> str:
        return str(private.job_store().compare_set(_LATEST, "", "0").decode())

    def _enter(self, generation: str) -> bool:
        self._generation = generation
        store = self.open()
        if is_new := store.add(f"rank/{torch.distributed.get_rank()}", 1) == 1:
            for name in self._counts:
                store.add(name, 1)
        return bool(is_new)

    def count_in(self, name: str, is_one: bool) -> None:
        """Add this rank to a count, or take it out."""
        if is_one != (name in self._counts):
            self._counts ^= {name}
            with suppress(RuntimeError):
                self.open().add(name, 1 if is_one else -1)

    def may_be_whole(self) -> bool:
        """Return `is_whole` after another look, unless the census has settled it."""
        return not self._has_counted and self._count_debugged() >= self.size

    def _count_debugged(self) -> int:
        with suppress(RuntimeError):
            if (latest := self._latest()) != self._generation:
                self._enter(latest)
            count = int(self.open().add(_DEBUGGED, 0))
            self.is_whole = count >= self.size
            return count
        return 1

    def take_census(self) -> int | None:
        """Wait once for all ranks to join, and return how many have if some have not."""
        if self._has_counted or private.process_group() is None:
            return None
        self._has_counted = True
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (count := self._count_debugged()) < self.size and time.monotonic() < deadline:
            time.sleep(0.02)
        return None if self.is_whole else count

    def shared_id(self) -> str:
        """Name a job whose launcher, such as `srun`, gave it no name. The first rank to ask chooses it for all."""
        with suppress(RuntimeError):
            return str(private.job_store().compare_set(f"{_PREFIX}/job", "", uuid.uuid4().hex).decode())
        return f"parent {os.getppid()}"

    def post(self, topic: str, note: bytes) -> None:
        with suppress(RuntimeError):
            self.open().set(f"note/{topic}", note)

    def posted(self, topic: str) -> bytes:
        with suppress(RuntimeError):
            if (store := self.open()).check([f"note/{topic}"]):
                return bytes(store.get(f"note/{topic}"))
        return b""

    def exchange(self, own: bytes) -> dict[int, bytes]:
        """Publish this. Rank 0 gets what some of the others have published, and they get what it has."""
        if private.process_group() is None:
            return {}
        rank = torch.distributed.get_rank()
        self.post(str(rank), own)
        others = [0] if rank else range(1, self.size)[:_MOST_COMPARED]
        return {each: note for each in others if (note := self.posted(str(each)))}
