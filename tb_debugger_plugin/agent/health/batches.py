"""A loader's workers, or a job's ranks, that deliver the same batches. One batch used again and again is no fault."""

import zlib
from collections.abc import Iterable

import msgspec
import numpy as np

from ...schema.catalog import STEP_START, Line, user_line
from ...schema.control import Breakpoint
from ...schema.health import Examined, Finding
from ...tensors.limits import MIB
from ..contract import TalksToRanks
from ..program import Program
from ..stacks import user_stack
from ..values import Value
from .schedule import FIRST_IN_A_ROW

_MOST_LOADERS = 8
_MOST_WEIGHTS = 64
_MOST_RANKS = 16
_MOST_LOOKS = 16
_LARGEST = 256 * MIB
_ONE_BATCH = "one batch is used again and again"
_PARTS = "the ranks share batches, but not weights"
_REMEDIES = {
    "workers": "Shard the data set by get_worker_info().id, or seed its generator with get_worker_info().seed.",
    "ranks": "Give the loader a DistributedSampler, or add the rank to the seed of the data.",
}


class RepeatedBatches:
    """Compares checksums of the first batches."""

    def __init__(self, program: Program) -> None:
        self.examined = Examined("repeated_batches", "not_applicable", "no two workers or ranks delivered batches")
        self._program = program
        self._loaders: dict[int, dict[int, int]] = {}
        self._batch, self._line = 0, user_line(())
        self._steps: dict[int, tuple[int, int]] = {}  # Each has the checksum of its inputs, and that of the weights.
        self._looks = 0

    def batch_loaded(self, loader: int, number: int, workers: int, tensors: Iterable[Value]) -> None:
        """Compare the first two workers, in two rounds."""
        if number == 0 and len(self._loaders) < _MOST_LOADERS:
            self._loaders[loader] = {}
        sums = self._loaders.get(loader)
        if sums is not None and number not in sums and number in (0, 1, workers, workers + 1):
            sums[number] = _checksum(tensors)
            if len(sums) == 4:
                text = (
                    f"Workers 0 and 1, of the loader's {workers}, deliver the same data: batch 1 equals batch 0, "
                    f"and batch {workers + 1} equals batch {workers}."
                )
                are_equal = sums[0] == sums[1] and sums[workers] == sums[workers + 1]
                excuse = _ONE_BATCH if sums[0] == sums[workers] else ""
                self._conclude("workers", are_equal, excuse, text, user_line(user_stack()))

    def input(self, name: str, value: Value) -> None:
        if self._program.job and len(self._steps) < FIRST_IN_A_ROW:
            self._batch = _checksum([value], self._batch)
            info = self._program.publisher.known(name)
            self._line = self._line or (user_line(info.stack) if info else None)

    def sample_ended(self, step: int) -> None:
        if self._batch:
            # Ranks that share a batch by design hold different parts of the model, which may be frozen ones.
            weights = [each for each in self._program.state() if each.kind == "weight"]
            norms = (f"{each.read().norm():.5g}" for each in weights[:: len(weights) // _MOST_WEIGHTS + 1])
            self._steps[step], self._batch = (self._batch, zlib.crc32(" ".join(norms).encode())), 0
            for adapter in TalksToRanks.among(self._program.adapters):
                adapter.post(f"batches/{self._program.rank}", msgspec.msgpack.encode(self._steps))
        self.compare_ranks()

    def compare_ranks(self) -> None:
        """Compare rank 0 with some of the others, and each of those with rank 0."""
        job, own = self._program.job, self._steps
        if job is None or len(own) < FIRST_IN_A_ROW - 1 or self._looks >= _MOST_LOOKS:
            return
        self._looks += 1
        for adapter in TalksToRanks.among(self._program.adapters):
            for other in [0] if job.rank else range(1, min(job.size, _MOST_RANKS)):
                note = adapter.posted(f"batches/{other}")
                theirs = msgspec.msgpack.decode(note, type=dict[int, tuple[int, int]]) if note else {}
                if len(steps := own.keys() & theirs.keys()) >= FIRST_IN_A_ROW - 1:
                    are_equal, are_replicas = (
                        all(own[at][part] == theirs[at][part] for at in steps) for part in (0, 1)
                    )
                    text = (
                        f"Ranks {min(job.rank, other)} and {max(job.rank, other)} have the same weights, and train on "
                        f"the same batch in each of the {len(steps)} steps compared. So one of them adds nothing."
                    )
                    excuse = _ONE_BATCH if len({own[at][0] for at in steps}) == 1 else "" if are_replicas else _PARTS
                    self._conclude("ranks", are_equal, excuse, text, self._line)

    def _conclude(self, who: str, are_equal: bool, excuse: str, text: str, line: Line | None) -> None:
        if self.examined.outcome == "found":
            return
        if not are_equal:
            self.examined = Examined("repeated_batches", "passed", f"the {who}' first batches differ")
        elif excuse:
            self.examined = Examined("repeated_batches", "not_applicable", excuse)
        else:
            self.examined = Examined("repeated_batches", "found")
            findings, step, point = self._program.findings, self._program.steps.moment.step, Breakpoint(STEP_START)
            findings.add(Finding("repeated_batches", STEP_START, text, step, line, point, remedy=_REMEDIES[who]))
            findings.flush()


def _checksum(values: Iterable[Value], checksum: int = 0) -> int:
    for value in values:
        if 0 < value.nbytes <= _LARGEST and (array := value.numpy()).dtype.kind != "O":
            checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return checksum
