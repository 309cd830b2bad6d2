"""Offering the agent a step's last pass, and its models in evaluation, to be run op by op."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ....agent.contract import Agent, CannotRun, ForwardPass, ModelCall, OpWatcher, TrainedPass
from ....agent.stacks import user_stack
from ....schema.catalog import Line
from ....tensors.dtypes import Array
from ...common.evaluations import comes_often
from ..accelerators import default_generators
from ..examples.finder import ExampleFinder
from ..examples.passes import Pass
from ..examples.rows import Rows
from ..models import is_keras
from ..recording.calls import Call
from ..recording.recorder import Recorder
from ..replay.guard import Guard
from ..replay.replay import Request
from ..replay.replayer import Replayer
from .ops import OpReporter

_seeds = itertools.count()


@dataclass(eq=False)
class WatchedPass(ForwardPass):
    """Recorded calls that are replayed without their backward pass."""

    _replayer: Replayer
    _recorder: Recorder
    _given: Pass
    _rows: Rows
    _calls: Sequence[Call]
    _around: Callable[[Call], AbstractContextManager[object]] = nullcontext
    left_in_training_at: Line | None = None

    def run_ops(self, watcher: OpWatcher, batch: Sequence[Array] | None = None) -> Sequence[Hashable]:
        losses: list[Hashable] = []
        outputs: list[Hashable] = []
        with self._recorder.paused:
            substitutes = {} if batch is None else self._rows.in_place(batch)
            data = [substitutes.get(each, each.real()) for each in (*self._given.inputs, *self._given.labels)]
            tracer = self._replayer.tracer_of(OpReporter, guard := Guard())
            tracer.report_to(watcher, data)

            def gave(call: Call, tensors: Sequence[Any]) -> None:
                if call.losses or call in self._given.model_calls:
                    (losses if call.losses else outputs).extend(map(tracer.key_of, tensors))

            request = Request(self._calls, False, substitutes=substitutes, around=self._around, on_results=gave)
            failure = self._replayer.run(request, guard, tracer=tracer).failure
        if tracer.error:
            raise tracer.error
        if failure:
            raise CannotRun(f"the pass could not be run again: {failure}")
        return losses or outputs


@dataclass(eq=False)
class Experiments:
    """The source of those passes. It reads the recording, so it must be asked while the update is checked."""

    _agent: Agent
    _recorder: Recorder
    _replayer: Replayer
    _examples: ExampleFinder
    # The latest step at which each line has evaluated a model that was in training mode, and that model's name.
    _left_in_training: dict[Line, tuple[int, str]] = field(default_factory=dict)
    _of_training: set[Line] = field(default_factory=set)  # These do so at every step, as for a teacher or for fakes.

    def evaluated_in_training_mode(self, call: ModelCall) -> None:
        step = self._agent.moment.step
        for line in user_stack():
            if comes_often(step, self._left_in_training.get(line, (step,))[0]):
                self._of_training.add(line)
            self._left_in_training[line] = step, call.model

    def _latest(self) -> tuple[Pass, Rows]:
        self._replayer.begin("finding")
        if why_not := self._replayer.why_no_trials():
            raise CannotRun(why_not)
        with self._recorder.paused:
            found = self._examples.latest_pass()
        if found is None:
            raise CannotRun("the step's passes were not recorded")
        return found.given, found.by_row

    def trained_pass(self) -> TrainedPass:
        given, rows = self._latest()
        forward = WatchedPass(self._replayer, self._recorder, given, rows, given.calls)
        with self._recorder.paused:
            return TrainedPass(forward, [rows.array(each).copy() for each in rows.tensors], rows.is_as_drawn)

    def evaluation_passes(self) -> Sequence[ForwardPass]:
        given, rows = self._latest()
        if not any(each.context.module is not None or each.is_compiled for each in given.model_calls):
            return []
        calls = given.calls[: given.calls.index(given.model_calls[-1]) + 1]
        found = [WatchedPass(self._replayer, self._recorder, given, rows, calls, _evaluating)]
        for line, (step, model) in self._left_in_training.items():
            own = [place for place, each in enumerate(calls) if each.name == model or len(given.model_calls) == 1]
            if own and line not in self._of_training and step < self._agent.moment.step:
                found.append(WatchedPass(self._replayer, self._recorder, given, rows, calls[: own[0] + 1], _anew, line))
        return found[:2]


@contextmanager
def _anew(call: Call) -> Iterator[None]:
    """Give the call other random numbers, and no graph. The replay puts the generators back."""
    for generator in default_generators():
        generator.manual_seed(next(_seeds))
    with torch.no_grad():
        yield


@contextmanager
def _evaluating(call: Call) -> Iterator[None]:
    """Set the modes directly, since a module's own `train` may do more, such as merging an adapter's weights."""
    modules = call.context.module.modules() if call.context.module is not None else ()
    training = [vars(each) for each in modules if vars(each).get("training")]
    function = call.function
    try:
        if call.input_name and is_keras(call.context.module):
            from ...keras.evaluation import evaluate  # Keras has no modes, but an argument.

            call.function = lambda *args, **kwargs: evaluate(call.context.module, args, kwargs)
        for each in training:
            each["training"] = False
        with _anew(call):
            yield
    finally:
        call.function = function
        for each in training:
            each["training"] = True
