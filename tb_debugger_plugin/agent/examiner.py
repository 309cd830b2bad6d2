"""Having the experiments run on request, at the next healthy updates."""

from collections.abc import Callable

from ..schema.health import Examined, Rule
from .contract import FrameworkAdapter, Update
from .faults.policy import FaultPolicy
from .program import Program

_MOST_PASSES = 4  # A program may make a new optimizer for each step.
_WEAKEST_FIRST = ("not_applicable", "not_examined", "passed", "found")


class Examiner:
    """Examines one pass of each optimizer when asked, so both of a GAN's, and merges what comes of them."""

    def __init__(self, program: Program, faults: FaultPolicy) -> None:
        self._program, self._faults = program, faults
        self._passes: dict[int, list[Examined]] = {}  # By optimizer, for the latest request.
        self._earlier: dict[Rule, Examined] = {}
        self._backward_passes = -1  # So many had run at the latest examination.
        self._on_begin: Callable[[Rule], None] = lambda _: None
        self._on_result: Callable[[], None] = lambda: None

    @property
    def results(self) -> dict[Rule, Examined]:
        """What each experiment has come to. A later request's result wins, unless the earlier one found something."""
        latest = sorted((each for one in self._passes.values() for each in one), key=_strength)
        found = {rule: each for rule, each in self._earlier.items() if each.outcome == "found"}
        return self._earlier | {each.rule: each for each in latest} | found

    def ask(self, on_begin: Callable[[Rule], None], on_result: Callable[[], None]) -> None:
        """Begin a request, which stands until `cancel`. Both are called while an update is being checked."""
        self._earlier, self._passes = self.results, {}
        self._on_begin, self._on_result = on_begin, on_result
        if self._examine not in self._faults.on_healthy:
            self._faults.on_healthy.append(self._examine)

    def cancel(self) -> None:
        self._faults.on_healthy = [each for each in self._faults.on_healthy if each != self._examine]

    def _examine(self, adapter: FrameworkAdapter, _: Update) -> None:
        from .experiments.examination import examine  # Most runs have no use for what this imports.

        steps = self._program.steps
        # An optimizer that follows another on the same gradients has no pass of its own.
        is_new = steps.optimizer_id not in self._passes and steps.backward_passes != self._backward_passes
        self._backward_passes = steps.backward_passes
        if is_new and len(self._passes) < _MOST_PASSES:
            self._passes[steps.optimizer_id] = examine(self._program, adapter, self._on_begin)
            self._program.findings.flush()
            self._on_result()


def _strength(result: Examined) -> int:
    return _WEAKEST_FIRST.index(result.outcome)
