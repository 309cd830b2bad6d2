"""How closely an update must be watched.

With gradients below 1e15, Adam's second moment stays below 1e30, and its step below
1e3 (the rate) * 1e3 (the bias correction) * 1e15 / 1e-12 (epsilon) = 1e33. SGD's is smaller. Both fit a float32 and
a bfloat16. The state starts finite because an optimizer's first update is traced, and stays so while every later one
is within these bounds.
"""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ....agent.stacks import is_users
from ...common.identity import IdentityMap

_LARGEST_NORM = 1e15
_RANGES = (("lr", 0, 1e3), ("weight_decay", 0, 1), ("momentum", 0, 0.999), ("dampening", 0, 1), ("eps", 1e-12, 1))
_NUMBERS = (float, int)
_PROVEN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_WIDE = (torch.float32, torch.float64, torch.bfloat16)

# A `safe` update cannot compute a NaN or an Inf. After an `ordinary` one the weights are summed. A `risky` one has
# its ops traced as well.
Risk = Literal["safe", "ordinary", "risky"]


@dataclass
class _History:
    state: int  # This is the identity of the optimizer's state, which loading a checkpoint replaces.
    is_users: bool
    is_proven: bool
    has_wide_weights: bool
    has_kept_bounds: bool


class SafeUpdates:
    """The memory of which optimizers have kept within the bounds at every update."""

    def __init__(self) -> None:
        self._histories: IdentityMap[_History] = IdentityMap()

    def judge(self, optimizer: Any, gradient_norm: float) -> Risk:
        """Return the risk of the update that is about to run. The norm is NaN if it was not taken."""
        groups = getattr(optimizer, "param_groups", ())  # A Keras optimizer has none.
        is_within = gradient_norm < _LARGEST_NORM and all(map(_is_mild, groups))
        history, state = self._histories.get(optimizer), id(vars(optimizer).get("state"))
        if history is None or history.state != state:
            is_wide = all(weight.dtype in _WIDE for group in groups for weight in group["params"])
            # A rate that is a tensor cannot be compared with its bound without a read from the device.
            is_proven = type(optimizer) in _PROVEN and all(isinstance(group["lr"], _NUMBERS) for group in groups)
            self._histories[optimizer] = _History(state, _is_users(optimizer), is_proven, is_wide, is_within)
            return "risky"
        history.has_kept_bounds &= is_within
        if history.is_users or not (is_within and history.has_wide_weights):
            return "risky"
        return "safe" if history.has_kept_bounds and history.is_proven else "ordinary"


def _is_users(optimizer: Any) -> bool:
    """Return whether the user wrote it. A fault in it then has a line of its own, which only tracing can name."""
    step = getattr(type(optimizer), "update_step", None) or type(optimizer).step
    return is_users(getattr(getattr(inspect.unwrap(step), "__code__", None), "co_filename", "<string>"))


def _is_mild(group: dict[str, Any]) -> bool:
    """Return whether its settings are in bounds. A tensor, or one that has another meaning, is taken to be."""
    for name, low, high in _RANGES:
        if name in group and isinstance(value := group[name], _NUMBERS) and not low <= value <= high:
            return False
    betas = group.get("betas") or (0, 0)
    return type(betas[0]) is not float or (0 <= betas[0] <= 0.999 and 0 <= betas[1] <= 0.99999)
