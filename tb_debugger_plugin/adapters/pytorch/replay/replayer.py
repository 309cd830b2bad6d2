"""Setting the adapter aside for the length of a replay, and putting it back afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ....agent.contract import Agent, Nesting
from ....agent.faults.nonfinite.replays import tell_overflow
from .. import private
from ..compiler import Compiler
from ..foreign import ForeignCode
from ..mode import Mode
from ..models import Models
from ..origins.tracer import Tracer
from ..recording.calls import Call
from ..recording.context import rewinding
from .guard import Guard
from .preserving import preserving
from .replay import Replay, Request

_Tracer = TypeVar("_Tracer", bound=Tracer)


@dataclass(eq=False)
class Replayer:
    """The one way to run recorded calls again."""

    _agent: Agent
    _mode: Mode
    _nesting: Nesting
    _models: Models
    _foreign: ForeignCode
    _tracer: Tracer
    _compiler: Compiler
    _report_loss: Callable[[Any, Any], None]
    _occasion: Literal["finding", "fault", "end"] = "finding"
    ran_twice: list[str] = field(default_factory=list)  # Training goes on without what the replay took from these.

    def begin(self, occasion: Literal["finding", "fault", "end"]) -> None:
        """Say what the next replays are for, which decides whether they may use something that cannot be restored.

        For a `finding` none may. The origin of a `fault` is worth one that does. At the program's `end` all may.
        """
        self._occasion, self.ran_twice = occasion, []

    @property
    def may_repeat(self) -> bool:
        """Whether any code may run again, since the program will not go on."""
        return self._occasion == "end"

    @property
    def can_run_alone(self) -> bool:
        """Whether this process can run a step again by itself."""
        is_ruled_out = self._mode.traces_every_op or self._models.is_sharded or self._models.threads.are_several
        return not (is_ruled_out or self._foreign.why_no_replay(self._agent.setup.ends_at_fault))

    def why_no_trials(self) -> str:
        """Return why a pass of this step cannot be run again on other rows, or nothing if it can."""
        if self._mode.why_partial:
            return "this step was recorded only in part"
        if self._models.is_sharded:
            return "its weights are sharded, so one rank cannot run the step again"
        if reason := self._foreign.why_no_replay(self._agent.setup.ends_at_fault):
            return reason
        return "" if self.can_run_alone else "ops are traced as they run, and no step is run again"

    def tracer_of(self, kind: type[_Tracer], guard: Guard) -> _Tracer:
        """Make a tracer of another kind, to be given to `run` with that guard."""
        return self._tracer.for_replay(kind, guard)

    def run(
        self, request: Request, guard: Guard | None = None, is_traced: bool = True, tracer: Tracer | None = None
    ) -> Replay:
        """Run a replay to its end. Without a `guard` of the caller's, the other ranks take no part.

        One that is not traced leaves compiled code compiled.
        """
        models, was_on = self._models, self._tracer.is_on
        guard = guard or Guard()
        tracer = tracer or self._tracer.for_replay(Tracer, guard, is_traced)
        replay = Replay(request, tracer, guard, models.is_sharded, self._report_loss)
        occasion, weights = self._occasion, [weight for weight, _ in models.weight_names.items()]
        self._occasion = "end" if self.may_repeat else "finding"
        copies = [earlier for call in request.calls for _, earlier in call.context.attributes or ()]
        self._mode.replay_began(replay)
        self._tracer.turn(False)
        try:
            eager = self._compiler.off_for_replay() if is_traced else nullcontext()
            with (
                self._nesting.at(0, False, ""),
                eager,
                self._foreign.set_aside(),
                rewinding(call.context for call in request.calls),
                preserving(_roots(request.calls, weights), occasion != "finding", copies) as ran_twice,
                models.buffers.rewound(),
            ):
                replay.run(weights)
            self.ran_twice += ran_twice if occasion == "fault" else ()
        finally:
            self._mode.replay_ended()
            self._tracer.turn(was_on)
        if replay.shows:
            tell_overflow(self._agent, replay.has_overflowed)
        return replay


def _roots(calls: Sequence[Call], weights: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield what a replay is handed, each with a name for the user."""
    for call in calls:
        yield call.name, call.function
        yield from ((f"the arguments of {call.name}", each) for each in (call.args, call.kwargs) if each)
    yield from (("a hook", each) for each in (*private.GLOBAL_MODULE_HOOKS, *weights))
