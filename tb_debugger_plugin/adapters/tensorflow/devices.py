"""Telling an accelerator from the host, and sharing out the debugger's budget of memory on one."""

import weakref
from collections import Counter
from typing import Any

import tensorflow as tf

from ...tensors.limits import DEVICE_BYTES
from . import private

HOST = "/device:CPU:0"

KEPT_BYTES = DEVICE_BYTES // 2  # For the tensors that are kept for a stop or for Health.
VARIABLE_BYTES = DEVICE_BYTES * 3 // 8  # For the copies of variables that let a call be taken back.
JOURNAL_BYTES = DEVICE_BYTES // 8  # For an eager step's tensors that the program has let go of, on the host too.

_kept: Counter[str] = Counter()


def is_accelerator(device: str) -> bool:
    return "CPU" not in device


def bytes_of(tensor: Any) -> int:
    return private.element_count(tensor) * int(tensor.dtype.size)


def reserve(tensor: Any, holder: object) -> bool:
    """Return whether there is room to keep the tensor on its accelerator, and if so count it while `holder` lives."""
    device, size = tensor.backing_device, bytes_of(tensor)
    if _kept[device] + size > KEPT_BYTES:
        return False
    _kept[device] += size
    weakref.finalize(holder, _kept.subtract, {device: size})
    return True


def on_host(tensor: Any) -> Any:
    """Return a copy on the host, or the tensor itself if it is there already."""
    if not is_accelerator(tensor.backing_device):
        return tensor
    with private.unobserved(), tf.device(HOST):
        return tf.identity(tensor)
