"""Counts of how often each tensor has held a NaN or an Inf."""

from dataclasses import dataclass

from ..tensors.summary import Summary

_ALERTS = 1_000


@dataclass
class Alert:
    """One tensor's counts."""

    first_time: float
    nan: int = 0
    neg_inf: int = 0
    pos_inf: int = 0


class Alerts:
    """The alerts of the earliest tensors to go wrong, since the later ones follow from them."""

    def __init__(self) -> None:
        self.by_tensor: dict[str, Alert] = {}

    def notice(self, name: str, time: float, summary: Summary) -> None:
        if (summary.nan or summary.inf) and (name in self.by_tensor or len(self.by_tensor) < _ALERTS):
            alert = self.by_tensor.setdefault(name, Alert(time))
            alert.nan += bool(summary.nan)
            alert.neg_inf += bool(summary.neg_inf)
            alert.pos_inf += bool(summary.pos_inf)
