"""This tells an accelerator from the host, and shares out the debugger's budget of memory on one."""

from typing import Any

import tensorflow as tf

from ...tensors.limits import DEVICE_BYTES
from . import private

HOST = "/device:CPU:0"

# One half is for the copies of variables that let a call be taken back.
VARIABLE_BYTES = DEVICE_BYTES // 2
# A quarter is for the tensors of an eager step that the program has let go of. That bound holds on the host too.
JOURNAL_BYTES = DEVICE_BYTES // 4


def is_accelerator(device: str) -> bool:
    return "CPU" not in device


def bytes_of(tensor: Any) -> int:
    return private.element_count(tensor) * int(tensor.dtype.size)


def on_host(tensor: Any) -> Any:
    """Gives the tensor itself if it is there already."""
    if not is_accelerator(tensor.device):
        return tensor
    with private.unobserved(), tf.device(HOST):
        return tf.identity(tensor)
