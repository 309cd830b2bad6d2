"""This tells when an update cannot compute a NaN or an Inf, so that its ops need not be traced.

With gradients below 1e15, Adam's second moment stays below 1e30, and its step below
1e3 (the rate) * 1e3 (the bias correction) * 1e15 / 1e-12 (epsilon) = 1e33. SGD's is smaller. Both fit a float32.
The state starts finite because an optimizer's first update is traced, and stays so while every later one is
within these bounds. The weights are looked at afterwards all the same.
"""

from typing import Any

import torch

from ...identity import IdentityMap

_LARGEST_SQUARE = 1e30


class SafeUpdates:
    """It remembers which optimizers have kept within the bounds at every update."""

    def __init__(self) -> None:
        self._has_kept_bounds: IdentityMap[bool] = IdentityMap()

    def allows(self, optimizer: Any, gradient_squares: float) -> bool:
        """Called before every update. `gradient_squares` is their sum, or NaN if it was not taken."""
        earlier = self._has_kept_bounds.get(optimizer)
        is_known = type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
        is_within = is_known and gradient_squares < _LARGEST_SQUARE and all(map(_is_mild, optimizer.param_groups))
        self._has_kept_bounds[optimizer] = is_within and earlier is not False
        return bool(is_within and earlier)


def _is_mild(group: dict[str, Any]) -> bool:
    first, second = group.get("betas", (0, 0))
    ranges = [
        (group["lr"], 0, 1e3),
        (group["weight_decay"], 0, 1),
        (group.get("momentum", 0), 0, 0.999),
        (group.get("dampening", 0), 0, 1),
        (group.get("eps", 1), 1e-12, 1),
        (first, 0, 0.999),
        (second, 0, 0.99999),
    ]
    is_wide = all(weight.dtype in (torch.float32, torch.float64) for weight in group["params"])
    return is_wide and all(isinstance(value, int | float) and low <= value <= high for value, low, high in ranges)
