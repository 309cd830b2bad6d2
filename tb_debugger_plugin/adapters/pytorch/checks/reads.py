"""Noticing a NaN or an Inf that may never reach an update.

A program that reads or tests a value waits for the device there anyway, so looking at it too costs little. An
evaluation batch's scalars are read once, when the next batch begins, in case the program only adds them up.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ....agent.contract import Suspect
from ....agent.faults.nonfinite.handled import Results
from ....schema.moment import Moment
from ..recording.calls import Call, HeldTensor, MadeTensor
from ..values import TorchValue, flaws_of, is_readable, tensors_in
from .readback import read_back

# For each test, this is the answer that means trouble. `eq` and `ne` are tests when they compare a tensor with itself.
_ALARMS = {"isnan": True, "isinf": True, "isfinite": False, "ne": True, "__ne__": True, "eq": False, "__eq__": False}
_NEGATIONS = ("__invert__", "logical_not", "bitwise_not")
_DEEPEST = 6
_TESTED = "the tensor that the program tested"


class _Doubt(NamedTuple):
    item: MadeTensor | HeldTensor
    numbers: Any
    test: Call


class ProgramReads:
    """A second look at the values that the program reads or tests. At most one is reported for each batch."""

    def __init__(self, on_seen: Callable[[Suspect, Hashable, Moment | None], None]) -> None:
        self.has_reported = False
        self._has_reported_any = False  # This holds for all the batches of the recording.
        self.is_loss_scaled = False  # Then overflowed gradients are routine, and so is all that is computed from them.
        self._on_seen = on_seen
        # The program has found a NaN in this tensor, by this test. It either cleans the tensor, or skips its batch.
        self.doubt: _Doubt | None = None

    def loss_scaled(self) -> None:
        self.is_loss_scaled = True

    def hold_back(self) -> None:
        """Report nothing more of this batch, whose model has given a NaN."""
        self.has_reported = True

    def batch_began(self) -> None:
        self.has_reported = False

    def recording_cut(self, is_same_batch: bool) -> None:
        self.has_reported &= is_same_batch
        self.doubt = None
        self._has_reported_any = self.is_loss_scaled = False

    def gradients_dropped(self, bad: Suspect, last: Call) -> None:
        """Report a NaN whose gradients the program throws away, unless the program was seen to read it first."""
        if not (self.has_reported or self._has_reported_any or (bad.kind == "gradient" and self.is_loss_scaled)):
            self._on_seen(bad._replace(is_unused=True), tuple(last.stack), None)

    def read(self, made: MadeTensor, tensor: Any, answer: object) -> None:
        if type(answer) is float and math.isfinite(answer):
            return
        if self.doubt and self.doubt.test.stack == made.call.stack:  # This is the next batch.
            self.confirm_doubt()
        if self.has_reported or (self.is_loss_scaled and made.call.needs_gradients):
            return
        if made.scalar is not None:
            suspects: Iterator[MadeTensor | HeldTensor] = iter([made])
        elif tensor.is_floating_point():
            suspects = iter([made] if flaws_of(tensor).nan else [])
        else:
            suspects = _tested(made.call, bool(answer), _DEEPEST) if isinstance(answer, int) else iter(())
        for suspect in suspects:
            is_scalar = isinstance(suspect, MadeTensor) and suspect.scalar is not None
            if _SCALARS.first_unhandled([suspect]) if is_scalar else _is_flawed(suspect):
                if suspect is made or is_scalar:
                    self._report(suspect, made.call)
                elif not self.doubt:
                    self.doubt = _Doubt(suspect, suspect.real().detach(), made.call)
                return

    def went_on_with(self, args: Any, kwargs: Any) -> None:
        """Drop the doubt if an op is given that tensor. A NaN that the op leaves in will show in its results."""
        item = self.doubt.item if self.doubt else None
        tensor = item.tensor() if isinstance(item, MadeTensor) else item and item.tensor
        if any(each is tensor for each in tensors_in([args, kwargs])):
            self.doubt = None

    def confirm_doubt(self) -> None:
        """Report the tensor in which the program has found a NaN, and which it has not touched since."""
        if doubt := self.doubt:
            self.doubt, has_reported = None, self.has_reported
            if isinstance(doubt.item, MadeTensor):
                doubt.item.tested = doubt.numbers
            self._report(doubt.item, doubt.test)
            self.has_reported = has_reported

    def look_over(self, calls: Sequence[Call]) -> None:
        """Report a bad scalar of a batch that is over, unless the program has dealt with it."""
        if self.has_reported:
            return
        results = [each for call in calls for each in call.results if each.scalar is not None or call.name == "stack"]
        ends = Results(_is_flawed, lambda each: each.call.inputs).loose_ends(results)
        ends = [each for each in ends if is_readable(each.scalar) and not each.call.needs_gradients]
        is_bad = ends and not read_back([TorchValue(each.scalar).raw for each in ends], ()).are_finite
        for end in ends if is_bad else ():
            if newest := _SCALARS.first_unhandled([end]):
                self._report(newest, newest.call, newest.call.moment)
                return

    def _report(self, item: MadeTensor | HeldTensor, call: Call, moment: Moment | None = None) -> None:
        self.has_reported = self._has_reported_any = True
        name = f"the result of {item.call.name}" if isinstance(item, MadeTensor) else _TESTED
        self._on_seen(Suspect("value", name, item, is_unused=True), tuple(call.stack), moment)


def is_test(call: Call) -> bool:
    """Return whether the call asks for NaNs or Infs."""
    return call.name in _ALARMS and (call.name.startswith("is") or call.inputs[:1] == call.inputs[1:])


def _tested(call: Call, answer: bool | None, depth: int) -> Iterator[MadeTensor | HeldTensor]:
    """Return the values behind a truth value that the program has read, unless the answer shows them to be finite."""
    if is_test(call) and answer not in (None, _ALARMS[call.name]):
        return
    if call.name in _NEGATIONS:
        answer = None if answer is None else not answer
    for each in call.inputs if call.role == "op" and depth else ():
        real = each.real()
        if real is not None and real.is_floating_point():
            # A trainer also tests scalars of its own, such as a best score that starts as Inf.
            if (is_test(call) and real.dim()) or (isinstance(each, MadeTensor) and each.scalar is not None):
                yield each
        elif isinstance(each, MadeTensor):
            yield from _tested(each.call, answer, depth - 1)


def _is_flawed(item: MadeTensor | HeldTensor) -> bool:
    return bool(flaws_of(item.real()))


def _scalar_inputs(item: MadeTensor) -> list[MadeTensor | HeldTensor]:
    inputs = item.call.inputs if item.call.role == "op" else ()
    return [each for each in inputs if (real := each.real()) is not None and not real.dim()]


_SCALARS = Results(_is_flawed, _scalar_inputs, lambda item: isinstance(item, MadeTensor))
