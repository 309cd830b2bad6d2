"""Looking at the outputs of a model that is only run, and at what the program does with one that is not finite."""

import math
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ....agent import sources
from ....agent.contract import Agent, BadOutput, FrameworkAdapter, ModelCall
from ....agent.stacks import current_stack
from ...common.identity import IdentityMap
from .. import private
from ..graphs.functions import DECISIONS, READ_NO_NUMBERS, TESTS
from ..recording.journal import Journal
from ..recording.records import Record, RecordedCall
from ..replay.decisions import is_cleaned
from ..values import is_bad_output

_CLEANING = re.compile(r"is_?(nan|inf|finite)\b|\bwhere\(|boolean_mask|_no_nan\b|nan_to_num")


class Outputs:
    """The reporter of bad outputs. One waits until the next batch only if the program has ops that could clean it."""

    def __init__(self, agent: Agent, adapter: FrameworkAdapter, journal: Journal) -> None:
        self.wanted: ModelCall | None = None  # The running call, if its outputs are to be looked at.
        self._agent, self._adapter, self._journal = agent, adapter, journal
        self._waiting: BadOutput | None = None
        self._is_reported = False
        self._cleans: IdentityMap[bool] = IdentityMap()  # By function, since finding out takes a replay.

    def model_called(self, call: ModelCall) -> None:
        self.wanted = call if self._agent.faults.wants_output(call) else None

    def returned(self, outputs: Sequence[Any]) -> None:
        """Take the tensors of an eager call."""
        if self.wanted:
            self._judge(self.wanted, next(filter(is_bad_output, outputs), None))

    def function_returned(self, call: RecordedCall, are_fine: bool) -> bool:
        """Take a compiled call, with its verdict on its models' outputs. Return whether one of them is reported."""
        if not self.wanted:
            return False
        results = () if are_fine else (*map(call.exported.__getitem__, call.checked), *call.outputs)
        bad = next(filter(is_bad_output, results), None)
        if bad is None and not are_fine:
            with private.unobserved():
                if (cleans := self._cleans.get(call.function)) is None:
                    cleans = self._cleans[call.function] = is_cleaned(call)
                bad = None if cleans else call.stand_in_for_output(tf.constant(math.nan))
        self._judge(self.wanted, bad, were_cleaned=not are_fine, is_used=call.lost_output is not None)
        return bad is not None

    def _judge(self, call: ModelCall, bad: Any, were_cleaned: bool = False, is_used: bool = False) -> None:
        self.wanted = None
        if bad is None:
            self._agent.faults.outputs_passed(were_cleaned=were_cleaned)
            return
        stack = current_stack()
        output = BadOutput(call.model, bad, stack, is_used)
        files = {line.file for line in stack if not line.library}
        may_be_cleaned = any(_CLEANING.search(text) for file in files for text in sources.lines_of(file))
        if may_be_cleaned and not (is_used or any(map(private.is_keras_loop, stack))):
            self._waiting = output
        else:
            self._report(output)

    def _report(self, output: BadOutput) -> None:
        self._is_reported = True
        self._agent.faults.nonfinite_output(self._adapter, output)

    def review(self, records: Sequence[Record]) -> bool:
        """Settle the batch that is over, and return whether it had a bad output."""
        if output := self._waiting:
            self._waiting = None
            is_left, is_used = _fate_of(output.tensor, records)
            if is_left or is_used:
                self._report(output._replace(is_used=is_used))
            else:
                self._agent.faults.outputs_passed(were_cleaned=True)
        was_reported, self._is_reported = self._is_reported, False
        return was_reported


def _fate_of(tensor: Any, records: Sequence[Record]) -> tuple[bool, bool]:
    """Return whether a bad tensor that followed from this one is left over, and whether one has decided something."""
    bad, ends = {id(tensor)}, {id(tensor)}
    for record in records:
        kind = getattr(record, "type", "")
        if (taken := bad.intersection(map(id, record.inputs))) and kind not in (*TESTS, *READ_NO_NUMBERS, "Equal"):
            if kind.startswith(DECISIONS):
                return False, True
            results = {id(each) for each in record.outputs if is_bad_output(each)}
            bad, ends = bad | results, (ends - taken) | results
    return bool(ends), False
