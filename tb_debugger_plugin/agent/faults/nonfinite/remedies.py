"""The mistake behind an origin, where the whole fault shows it, and the standard remedy."""

import re
from collections.abc import Sequence

from ...contract import Suspect
from .origins import TracedOp

_DIVERGED_RATIO = 50
_DROPPED = (
    "The loss is finite because a mask or a selection drops these elements later, but the backward pass still "
    "multiplies them by 0, and 0 times NaN or Inf is NaN."
)
_MASK_FIRST = "Select the valid elements, or replace the others, before the arithmetic and not after it."
_LOWER_THE_RATE = "Lower the learning rate, scale the inputs and targets to about 1, or clip the gradients."
# The first pattern that is found in the cause gives the remedy.
_REMEDIES = {
    "targets are ignored": "Drop examples without a label, and check that truncation does not cut their labels off.",
    "CTC": "Drop those examples, downsample the input less, or pass zero_infinity=True.",
    "repeated (eigen|singular)": "Add a small, uneven jitter to the diagonal, or detach the decomposition.",
    "is infinite at 0": "Add a small epsilon before the op, as in sqrt(x + 1e-12).",
    "^log of 0": "Add a small epsilon before the log. For probabilities, use log_softmax or a loss that takes logits.",
    "fully masked row": "Leave one position of every row unmasked, or mask with a large finite number.",
    "^exp overflows": "Subtract the maximum first, as logsumexp does, or clamp the input.",
    "overflows float16": "Run this op in float32, or train in bfloat16.",
}


def advise(origin: TracedOp, cause: str, bad: Suspect, losses: Sequence[float]) -> tuple[str, str]:
    """Return the mistake and the remedy, or empty texts. `losses` are the first finite one, then the latest ones."""
    # Once activations are huge a norm layer can hide them, so an overflow may come some steps after the loss's peak.
    recent = losses[1:] if " overflows " in cause else losses[1:][-2:]
    # A noisy loss near 0 jumps by large factors too, so the measure is where the run began.
    if origin.computed and origin.phase != "input" and recent and max(recent) > _DIVERGED_RATIO * abs(losses[0]) > 0:
        growth = f"the loss began at {losses[0]:.3g} and has grown to {max(recent):.3g}"
        return (f"Training has diverged: {growth}.", _LOWER_THE_RATE)
    # Losses are looked at first, so a gradient is the suspect only if they are finite.
    is_known = not (origin.received or origin.is_unseen or origin.is_data)
    if bad.kind == "gradient" and origin.phase in ("forward", "input") and is_known:
        return (_DROPPED, _MASK_FIRST)
    return ("", next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, cause)), ""))
