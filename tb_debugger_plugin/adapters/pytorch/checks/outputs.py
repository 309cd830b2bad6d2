"""Looking at the outputs of a model that is only run, at the cost of one small read for each call.

A bad output is followed through the program's next ops, since it may yet be cleaned. It is reported once the program
reads it or decides something by it, and at the latest when its batch is over.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ....agent.contract import Agent, BadOutput, FrameworkAdapter, ModelCall
from ....agent.stacks import resolved
from ...common.identity import IdentityMap
from .. import private
from ..recording.calls import Call, MadeTensor
from ..recording.recording import Recording
from ..reductions import ends_of
from ..values import is_readable, tensors_in
from .readback import to_host
from .reads import ProgramReads, is_test

_MOST_OUTPUTS = 64
_ONLY_SHAPE = re.compile(r"\w+_like|new_\w+")
_SATURATING = frozenset({"sigmoid", "tanh"})  # They hide an Inf, and do not deal with it.


class _Output(NamedTuple):
    """A result of a model's call, or the next sample that the program has computed from one."""

    model: ModelCall
    call: Call
    made: MadeTensor
    kept: Any = None  # Its numbers, which the program may let go of before they are looked at.


@dataclass(eq=False)
class ModelOutputs:
    """The check of each model call that the agent wants checked."""

    _agent: Agent
    _adapter: FrameworkAdapter
    _recording: Recording
    _reads: ProgramReads

    def __post_init__(self) -> None:
        self._called: set[str] = set()  # These models have run in this batch.
        self._shape: Any = None  # That of a row of the latest output.
        self.forget()

    def forget(self) -> None:
        self.is_busy = False  # The recorded calls are to be shown to it.
        self._due: ModelCall | None = None
        # A sampler gives its model what it has computed from the last output. The one read is then of that sample,
        # just ahead of the next call, so that it covers the sampler's own arithmetic too.
        self._sample: _Output | None = None
        self._is_fed_back = False
        self._bad: list[_Output] = []
        self._spoiled: IdentityMap[tuple[object, _Output]] = IdentityMap()  # Each has a key, and its bad output.
        self._ends: dict[object, _Output] = {}  # No op has yet taken the spoiled tensors of these keys.

    def given(self, module: Any, args: Any, kwargs: Any) -> None:
        """Note the arguments of a model that is about to be called."""
        if sample := self._sample:
            tensor, is_same = sample.made.tensor(), sample.call.context.module is module
            self._is_fed_back = is_same and any(each is tensor for each in tensors_in([args, kwargs]))
            if self._is_fed_back and sample.kept is None and sample.made.call is not sample.call:
                self._sample = sample._replace(kept=_numbers(sample.made))

    def before_call(self, call: ModelCall) -> None:
        """Judge the last batch if this call begins another, while the agent is still at its step."""
        self._look_at_sample()
        if self._agent.has_optimizer and call.records_gradients and call.in_training_mode:
            # A lone batch ahead of a training pass is a dummy, or a teacher whose NaN will show in the loss.
            self.settle() if self._agent.moment.batch else self.forget()
        elif call.has_weights and call.model in self._called:
            is_fed_back = self._is_fed_back
            self.settle()
            self._is_fed_back = is_fed_back

    def expect(self, call: ModelCall, begins_batch: bool) -> None:
        """Have the next recorded call of a module looked at, if the agent wants that."""
        if begins_batch:
            self._called.clear()
        if call.has_weights and self._agent.faults.wants_output(call):
            self._called.add(call.model)
            self._due, self.is_busy = call, True
        if self._bad:
            self._reads.hold_back()

    def call_ended(self, call: Call, args: Any, kwargs: Any, result: Any) -> None:
        tensors = list(tensors_in(args[:1] if result is None and call.name == "__setitem__" else result))
        is_spoiled = bool(self._bad) and self._follow(call, list(tensors_in([args, kwargs])), tensors)
        if self._due and call.context.module is not None:
            model, self._due = self._due, None
            if not is_spoiled:
                self._model_returned(model, call)
        elif (sample := self._sample) and call.role == "op" and not _ONLY_SHAPE.fullmatch(call.name):
            made = _shaped_like(call.results, self._shape)
            self._sample = (
                sample._replace(made=made, kept=_numbers(made) if self._is_fed_back else None) if made else sample
            )

    def _model_returned(self, model: ModelCall, call: Call) -> None:
        results = [each for each in call.results if _is_float(each.tensor())][:_MOST_OUTPUTS]
        if not results:
            return
        self._shape = results[0].real().shape[1:]
        is_sample = len(results) == 1 and _shaped_like(call.inputs, self._shape) is not None
        self._is_fed_back &= is_sample
        if self._is_fed_back:
            self._sample = _Output(model, call, results[0], _numbers(results[0]))
            self._agent.faults.outputs_passed()
        elif bad := [
            each for each, is_bad in zip(results, _are_bad([x.tensor() for x in results]), strict=True) if is_bad
        ]:
            self._begin_following([_Output(model, call, each, _numbers(each)) for each in bad])
            return
        else:
            self._sample = _Output(model, call, results[0]) if is_sample else None
            self._agent.faults.outputs_passed()
        if not self._bad and len(self._called) == 1 and (call.moment.batch or not self._agent.has_optimizer):
            self._recording.begin_at(call)

    def _look_at_sample(self) -> None:
        sample, self._sample = self._sample, None
        if sample and sample.kept is not None and _are_bad([sample.kept])[0]:
            self._agent.faults.outputs_passed(-1)
            self._begin_following([sample])

    def _begin_following(self, outputs: list[_Output]) -> None:
        self._bad.append(outputs[0])
        self._reads.hold_back()
        for each in outputs:
            self._note_spoiled(each.made.tensor(), each)

    def _note_spoiled(self, tensor: Any, output: _Output) -> None:
        self._ends[key := object()] = output
        if tensor is not None:
            self._spoiled[tensor] = key, output

    def _follow(self, call: Call, inputs: list[Any], results: list[Any]) -> bool:
        """Pass the mark of a bad output on to a call's results, and return whether any of them has it now."""
        taken = list(filter(None, map(self._spoiled.get, inputs)))
        if not (taken and results) or is_test(call) or _ONLY_SHAPE.fullmatch(call.name):
            return False
        output, floats = taken[0][1], list(filter(_is_float, results))
        spoiled = [each for each, is_bad in zip(floats, _are_bad(floats), strict=True) if is_bad]
        is_decision = not floats or (bool(spoiled) and len(floats) < len(results) and call.role == "op")
        if is_decision or (call.name in _SATURATING and not spoiled):
            self._taken_up(inputs, output, is_used=True)
            return True
        for key, _ in taken:
            self._ends.pop(key, None)
        for each in floats:
            self._spoiled.discard(each)
        for each in spoiled:
            self._note_spoiled(each, output)
        return bool(spoiled)

    def read(self, tensor: Any) -> None:
        """Note that the program has brought a tensor's numbers to Python, and so has waited for the device anyway."""
        if marked := self._spoiled.get(tensor):
            self._taken_up([tensor], marked[1], is_used=False)
        elif (sample := self._sample) and sample.kept is not None and _is_float(tensor) and _are_bad([tensor])[0]:
            self._look_at_sample()
            if self._bad:
                self._taken_up([tensor], sample, is_used=False)

    def _taken_up(self, tensors: list[Any], output: _Output, is_used: bool) -> None:
        """Report the output, unless a backward pass may follow and have the loss checked."""
        may_train = output.model.in_training_mode or self._agent.has_optimizer
        if not (may_train and any(each.requires_grad for each in tensors)):
            self._report(output, is_used)

    def settle(self) -> None:
        """Judge what is left, since the batch is over."""
        self._look_at_sample()
        self._report(next(iter(self._ends.values()), None), is_used=False)

    def _report(self, output: _Output | None, is_used: bool) -> None:
        cleaned, faults = len(self._bad) - (output is not None), self._agent.faults
        self.forget()
        if cleaned > 0:
            faults.outputs_passed(cleaned, were_cleaned=True)
        if output:
            made, call = output.made, output.call
            made.tested = output.kept
            try:
                bad = BadOutput(output.model.model, made, resolved(call.stack), is_used, call.moment)
                faults.nonfinite_output(self._adapter, bad)
            finally:
                made.tested = None


def _is_float(tensor: Any) -> bool:
    return is_readable(tensor) and bool(tensor.is_floating_point() or tensor.is_complex())


def _numbers(made: MadeTensor) -> Any:
    return made.real().detach()


def _shaped_like(items: Sequence[Any], shape: Any) -> Any:
    """Return the first that has rows of this shape. Guidance doubles their number."""
    return next((x for x in items if _is_float(real := x.real()) and real.ndim and real.shape[1:] == shape), None)


def _are_bad(tensors: list[Any]) -> list[bool]:
    """Return whether each holds a NaN or +Inf, with one read."""
    with private.unobserved():
        highest = [_highest(private.local_shard(each).detach()) for each in tensors]
        return [not each < math.inf for each in to_host(highest)]


def _highest(tensor: Any) -> Any:
    if tensor.dtype.is_floating_point and tensor.itemsize > 1 and tensor.layout is torch.strided and tensor.numel():
        return tensor.max()
    ends = ends_of(tensor)
    return torch.zeros(()) if ends is None else ends[1]
