"""What ends a step."""

import weakref
from collections import Counter
from typing import Literal

_CALLS_NAMED = 64
# An optimizer that updates this often while the first one does not has taken over the training.
_UPDATES_TO_TAKE_OVER = 20


class Clock:
    """Model calls end steps until training starts, then the first optimizer does, or `tbdbg.step()`."""

    def __init__(self) -> None:
        self.step = 0
        self.has_optimizer = False
        self.ends_at: Literal["call", "update", "request"] = "call"
        self._leader: weakref.ref[object] | None = None
        self._newcomer = False
        self._others: Counter[int] = Counter()

    def optimizer_made(self) -> None:
        self.has_optimizer = self._newcomer = True

    def training_started(self) -> None:
        """Whatever ran before the first update belongs to step 0."""
        if self.ends_at == "call":
            self.ends_at, self.step = "update", 0

    def update_ends_step(self, optimizer: object) -> bool:
        leader = self._leader and self._leader()
        if leader is optimizer and not (self._others or self._newcomer):
            return self.ends_at == "update"
        self._others[id(optimizer)] += 1
        takes_over = leader is None or self._newcomer or self._others[id(optimizer)] >= _UPDATES_TO_TAKE_OVER
        if leader is not optimizer and not takes_over:
            return False
        self._leader, self._newcomer = weakref.ref(optimizer), False
        self._others.clear()
        return self.ends_at == "update"

    def step_requested(self) -> None:
        if self.ends_at != "request":
            self.ends_at, self.step = "request", 0


class Calls:
    """Names the calls of one layer within a step: `fc`, `fc@2`, and so on up to a bound."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def name(self, layer: str) -> str:
        count = self._counts[layer] = min(self._counts.get(layer, 0) + 1, _CALLS_NAMED)
        return layer if count == 1 else f"{layer}@{count}"

    def reset(self) -> None:
        self._counts.clear()
