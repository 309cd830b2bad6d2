"""The check of a model's outputs outside training, and the origin of a NaN or +Inf in one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from ....agent.contract import Agent, BadOutput, FrameworkAdapter, ModelCall, OriginTrace, Suspect
from ....agent.faults import examples
from ....agent.faults.nonfinite import replays
from ....agent.faults.nonfinite.origins import chain_to
from ....agent.stacks import current_stack
from ....agent.values import Value
from ....schema.moment import Moment
from .. import private
from ..analysis.function import TracedFunction
from ..analysis.roles import Hints
from ..audit.variables import paths_of
from ..paths import Signature
from ..running.call import Call
from ..running.summary import Verdict, is_bad
from ..tracing.model_calls import ModelCalls
from ..tracing.tape import Tape
from ..tracing.taps import handling
from .replay import Replay
from .reruns import RecordedCall

EVALUATING = ModelCall("jax", records_gradients=False, in_training_mode=False)

_DONATED = "the call has updated its large arguments in place"


class Output:
    """What a `Suspect` holds for a bad output: a way to get its call, which raises if there is none."""

    def __init__(self, get_call: Callable[[], Call], moment: Moment) -> None:
        self._get_call = get_call
        self._moment = moment
        self._stack = current_stack()

    def origin(self, agent: Agent, suspect: Suspect) -> OriginTrace:
        unknown = replays.unknown_origin(suspect, Value(np.asarray(np.nan, np.float32)), self._stack)
        try:
            call = self._get_call()
        except Exception as error:  # The program's own code has run again.
            return OriginTrace(unknown, replays.could_not_run(type(error).__name__))
        if any(isinstance(each, jax.Array) and each.is_deleted() for each in call.arguments):
            return OriginTrace(unknown, replays.could_not_run(_DONATED, was_tried=False))
        replay = Replay(call, agent.setup.spill, keeps_tensors=agent.setup.shows_faults)
        if (end := replay.source_of_bad_output()) is None:
            return OriginTrace(unknown, replays.NOT_REPRODUCED)
        replays.tell_overflow(agent, replay.has_overflowed)
        recorded = RecordedCall(call, self._moment, 0)
        tensors = [(name, value, self._moment) for name, value, _ in replay.tensors]
        return OriginTrace(end, "", tensors, "", recorded.batch(), examples.find(recorded, chain_to(end)))


class OutputChecks:
    """Hands the agent what has become of each call's outputs."""

    def __init__(self, agent: Agent, adapter: FrameworkAdapter) -> None:
        self.calls = ModelCalls(agent, self._judge_eager)
        self._agent = agent
        self._adapter = adapter

    def judge(self, call: Call, verdict: Verdict) -> None:
        """Report a jitted call. One inside an eager model's call is only a part of that."""
        if call.function.outputs and not self.calls.inside.model:
            self._report(call.function.outputs.model, verdict, lambda: call)

    def _judge_eager(self, model: str, arrays: Sequence[Any], again: Callable[[], Any], is_reported: bool) -> None:
        if not is_reported:
            self._agent.model_called(EVALUATING)
        self._report(model, Verdict.BAD if _has_bad(arrays) else Verdict.FINE, partial(self._taped, again))

    def _report(self, model: str, verdict: Verdict, get_call: Callable[[], Call]) -> None:
        faults = self._agent.faults
        if not faults.wants_output(EVALUATING):
            return
        if verdict < Verdict.BAD:
            faults.outputs_passed(were_cleaned=verdict == Verdict.CLEANED)
        else:
            output = Output(get_call, self._agent.moment)
            faults.nonfinite_output(self._adapter, BadOutput(model, output, current_stack(), verdict == Verdict.USED))

    def _taped(self, again: Callable[[], Any]) -> Call:
        """Make an eager call again, and write its ops down. Doing so the first time would slow every healthy one."""
        tape = Tape((), self._agent.error_boundary)
        with handling, tape.recording():
            again()
        function = TracedFunction("model", tape.jaxpr(()), Signature(paths_of(tape.arguments), ()), None)
        function.classify(Hints(), lambda *_: "")
        return Call(function, tape.arguments, list)


@private.compiled
def _has_bad(arrays: Sequence[Any]) -> Any:
    return is_bad(arrays)
