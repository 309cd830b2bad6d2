"""Telling when an edit of a graph's tensor would change nothing, since what reads it is known ahead."""

from typing import Any

from .. import private
from .annotations import annotations_of
from .functions import READ_NO_NUMBERS

_UNREAD = "No op of this graph reads this tensor, so an edit would change nothing."
_BYPASSED = (
    "The compiled loss reads the logits behind this output, so an edit would not reach it. "
    "Set the layer's input or weights, or compile with run_eagerly=True."
)


def why_edit_is_lost(tensor: Any) -> str:
    """Return the reason why an edit of the tensor would change nothing, or an empty string if it takes effect."""
    is_read = any(op.type not in READ_NO_NUMBERS for op in tensor.consumers())
    is_read |= any(each is tensor for each in tensor.graph.outputs)
    return _BYPASSED if _is_bypassed(tensor) else "" if is_read else _UNREAD


def _is_bypassed(tensor: Any) -> bool:
    """Return whether the loss reads the logits behind it, as Keras's cross-entropies do for a more exact result."""
    logits = tensor.op.inputs[0] if tensor.op.type in ("Softmax", "Sigmoid") else private.logits_behind(tensor)
    if logits is None:
        return False
    annotations = annotations_of(tensor.graph)
    pending = [each for point in annotations.points if point.is_loss for each in point.tensors] + annotations.losses
    sources: set[str] = set()
    while pending:
        if (each := pending.pop()).name not in sources:
            sources.add(each.name)
            pending += [] if each.op.type in READ_NO_NUMBERS else each.op.inputs
    return logits.name in sources and tensor.name not in sources
