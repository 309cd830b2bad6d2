"""This tells stderr about the faults that no TensorBoard is there to show."""

from collections import Counter

from ...schema.origin import ChainOp
from ..console import warn
from . import report
from .diagnosis import Fault


class UnattendedFaults:
    """It prints each origin's report once, and then only a count, so that a broken run does not flood the log."""

    def __init__(self) -> None:
        self._counts: Counter[ChainOp] = Counter()

    def tell(self, fault: Fault, step: int, why: str) -> None:
        origin = fault.origin
        self._counts[origin.chain[0]] += 1
        count = self._counts[origin.chain[0]]
        outcome = "the update is skipped and training goes on" if origin.can_skip else "training goes on"
        if origin.ended_in:
            warn(report.as_text(fault, step))
        elif count == 1:
            warn(f"{report.as_text(fault, step)}\n  {why}, so {outcome}.")
        elif count.bit_count() == 1:
            warn(f"the same fault came again at step {step}, {count:,} times so far; {outcome}.")
