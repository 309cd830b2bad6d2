"""The rules on what a run begins with: its checkpoint, its first loss and its first batches."""

from collections.abc import Callable, Iterable, Mapping

from ...schema.health import Examined, HealthSample
from ..contract import Load
from ..program import Program
from ..values import Value
from .batches import RepeatedBatches
from .checkpoints import MOST_LOADS, Checkpoints
from .first_loss import FirstLoss


class DataRules:
    """The agent's `contract.DataEvents`, which also takes what the sampler measures."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._checkpoints, self._first_loss = Checkpoints(program.findings), FirstLoss(program)
        self._batches = RepeatedBatches(program)
        self.scores = self._first_loss.scores
        self.batch_loaded = self._batches.batch_loaded

    @property
    def wants_scores(self) -> bool:
        return self._first_loss.wants_scores

    def examined(self) -> Iterable[Examined]:
        """Say what each rule has had to look at."""
        return [self._checkpoints.examined, self._first_loss.examined, self._batches.examined]

    def checkpoint_loaded(self, is_lenient: bool, describe: Callable[[], Load]) -> None:
        loads = self._checkpoints.loads
        if (is_lenient or loads) and len(loads) < MOST_LOADS:
            loads.append(describe())
        if not is_lenient or loads[-1].matched:
            self._first_loss.weights_loaded()

    def input(self, name: str, value: Value) -> None:
        self._first_loss.input(name, value)
        self._batches.input(name, value)

    def sample_ended(self, sample: HealthSample, copies: Mapping[str, tuple[tuple[int, ...], Value]]) -> None:
        self._checkpoints.judge(sample.step)
        self._first_loss.sample_ended(sample, copies)
        self._batches.sample_ended(sample.step)

    def program_ended(self) -> None:
        self._checkpoints.judge(self._program.steps.moment.step)
        self._batches.compare_ranks()
        self._program.findings.flush()
