"""The rule that tells a spike or a divergence from healthy training, by each step's loss and gradient norm."""

from collections import deque
from statistics import median
from typing import Literal, NamedTuple


class Spike(NamedTuple):
    """A step that is far outside what its run has shown."""

    shape: Literal["sudden", "gradual"]
    measure: Literal["loss", "gradient_norm"]
    value: float
    usual: float
    highest: float
    since: int


class SpikeRule:
    """Judges the updates of one optimizer against those that it has applied."""

    def __init__(self, sensitivity: float = 1.0) -> None:
        self._sensitivity = sensitivity
        self._losses: deque[float] = deque(maxlen=200)
        self._norms: deque[float] = deque(maxlen=200)
        self._quiet = 0

    def judge(self, step: int, loss: float | None, norm: float | None) -> Spike | None:
        if self._quiet:
            return None
        if loss is not None and len(self._losses) >= 20:
            seen = list(self._losses)
            high = max(seen)
            if loss > high + 10 * (abs(high) + high - min(seen)) / self._sensitivity:
                return Spike("sudden", "loss", loss, median(seen), high, step)
            level, usual, high = median(seen[-5:]), median(seen[:-10]), max(seen[:-10])
            if level > high + 2 * abs(usual) / self._sensitivity:
                return Spike("gradual", "loss", level, usual, high, step - 10)
        if norm is not None and len(self._norms) >= 20:
            high = max(self._norms)
            if norm > high + 50 * high / self._sensitivity > 0:
                return Spike("sudden", "gradient_norm", norm, median(self._norms), high, step)
        return None

    def accept(self, step: int, loss: float | None, norm: float | None, spike: Spike | None) -> None:
        self._quiet = 50 if spike else max(0, self._quiet - 1)
        if spike and spike.shape == "sudden":
            return
        if loss is not None:
            self._losses.append(loss)
        if norm is not None:
            self._norms.append(norm)
