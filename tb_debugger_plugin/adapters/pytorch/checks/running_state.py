"""Noticing a running mean that a forward pass has spoiled while its loss stayed finite.

It would show only in a later step, when the pass that did it can no longer be run again.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ....agent.contract import Agent
from ....agent.faults.nonfinite.origins import HELD_SINCE
from ..buffers import Buffers
from ..origins.finder import OriginFinder
from ..values import flaws_of
from .readback import read_back


@dataclass(eq=False)
class RunningState:
    """The buffers and attributes that go into the step's one read."""

    _agent: Agent
    _buffers: Buffers
    _finder: OriginFinder
    _left_out: set[Hashable] = field(default_factory=set)  # These places have been non-finite, as a mask always is.

    def tensors(self) -> list[Any]:
        return [tensor for place, (tensor, _) in self._buffers.running().items() if place not in self._left_out]

    def trace_spoiled(self) -> None:
        spoiled = []
        for place, (tensor, copy) in self._buffers.running().items():
            if place not in self._left_out and not math.isfinite(read_back((), [tensor]).norm):
                self._left_out.add(place)
                now, before = flaws_of(tensor), flaws_of(copy)
                spoiled += [place] if now.nan > before.nan or now.pos_inf > before.pos_inf else []
        if spoiled:
            ends = []
            with self._agent.attempt("explain a NaN or Inf"):
                ends = self._finder.trace_state(lambda: [self._buffers.running()[place][0] for place in spoiled])
            self._agent.faults.audit_state()
            for end in ends:
                end.remark = HELD_SINCE.format(self._agent.moment.step)
