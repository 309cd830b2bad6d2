"""The budget that keeps what the debugger holds on each accelerator within `DEVICE_BYTES`.

Five eighths of that are for copies, and for tensors that are kept alive for a stop. A quarter is for the ops that wait
for their sums to be read back. The rest covers a recording's batches, and the pieces that statistics are taken from.
"""

import operator
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ...tensors.limits import DEVICE_BYTES

KEPT_BYTES = DEVICE_BYTES * 5 // 8
WAITING_BYTES = DEVICE_BYTES // 4

is_on_host: Callable[[Any], bool] = operator.attrgetter("is_cpu")  # Each step asks often, so it costs no Python call.

_held: Counter[Any] = Counter()
_returned: deque[tuple[Any, int]] = deque()  # A finalizer can run at any point, so it takes no lock.
_lock = threading.Lock()


class _Lease:
    """A share of the budget. It is stored on a tensor, and so is given back when the tensor goes."""

    def __init__(self, device: Any, size: int) -> None:
        self._give_back, self._share = _returned.append, (device, size)

    def __del__(self) -> None:
        self._give_back(self._share)


def _lease(device: Any, size: int) -> _Lease | None:
    with _lock:
        while _returned:
            owner, freed = _returned.popleft()
            _held[owner] -= freed
        if _held[device] + size > KEPT_BYTES:
            return None
        _held[device] += size
    return _Lease(device, size)


def may_keep(alias: Any) -> bool:
    """Return whether there is room to keep this dense tensor's storage alive, and count it while `alias` lives."""
    if is_on_host(alias):
        return True
    alias.lease = _lease(alias.device, alias.untyped_storage().nbytes())
    return alias.lease is not None


def copy_beside(tensor: Any) -> Any:
    """Return a copy on the tensor's own device, or None if the budget or the device has no room for one."""
    if is_on_host(tensor):
        return tensor.clone()
    if lease := _lease(tensor.device, tensor.numel() * tensor.element_size()):
        with suppress(torch.OutOfMemoryError):
            copy = tensor.clone()
            copy.lease = lease
            return copy
    return None


def copy_anywhere(tensor: Any) -> Any:
    """Return a copy, which is on the host if there is no room beside the tensor."""
    copy = copy_beside(tensor)
    return tensor.to("cpu", copy=True) if copy is None else copy
