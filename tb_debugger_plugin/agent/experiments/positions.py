"""The experiments on a sequence's positions: `sees-future` and `sees-padding`."""

import math
import re
from functools import partial

import numpy as np

from ...tensors.dtypes import Array
from . import sequences
from .dataflow import behind, makers
from .leak_map import leak_map
from .leaks import Leak, find_leak
from .results import COMPETING, RESHAPE_REMEDY, Found, NotFound, percent
from .runs import UNCHANGED, Edit
from .sequences import Sequences
from .trials import Probe, Trials

_MOST_PADDED_INPUTS = 2
_FUTURE_REMEDIES = {
    "softmax|attention|_max": "Mask every key after the query, as `is_causal=True` or `tril()` does, and take the "
    "softmax over the keys.",
    "conv(?!ert)": "Pad a causal convolution on the left only.",
    "reshape": RESHAPE_REMEDY,
    "rnn|lstm|gru": "A recurrent layer that predicts the next position must run forwards only.",
    "": "Let this op use no later position.",
}
_PADDING_REMEDIES = {
    "softmax|attention": "Give this attention the padding mask, with the polarity that it expects.",
    "rnn|lstm|gru": "Pack the sequences, or give this layer their mask.",
    "select|slice|index|gather": "Take each row's last real position, by its length.",
    "conv(?!ert)": "Zero the padded positions ahead of this convolution.",
    "": "Leave the padded positions out here: multiply by the mask, and divide by its sum.",
}


def sees_future(trials: Trials) -> Found | NotFound:
    """Change the later positions of an input whose next position is the label."""
    if not (found := sequences.predicted(trials)):
        return NotFound("not_applicable", "no input was seen to have its next positions as labels")
    text, trained, labels = found
    positions = np.arange(text.length)
    # An odd cut falls inside a chunk. A prompt may attend both ways, so a row is changed only past its own.
    cut = min(int(np.median(np.nonzero(trained)[1])) + 1 | 1, text.length - 1)
    rows = np.asarray(trained[:, :cut].any(1))
    outputs = trials.flow.predictions_of(labels)
    probe = Probe(lambda changed: text.edit(np.outer(rows, changed)), positions >= cut, outputs, is_of_positions=True)
    if not (leak := find_leak(trials, probe)):
        return NotFound("passed", f"changing positions {_span(probe.changed)} left the earlier outputs as they were")
    if leak.is_by_routing:
        return COMPETING
    codes = (each for each in behind([leak.shown]) if each in trials.flow.predictions and each is not leak.shown)
    if any(math.prod(each.shape[:-1]) < len(rows) * (text.length - 1) for each in codes):
        return NotFound("not_applicable", "the decoder is given a code of the whole sequence, as in an autoencoder")
    evidence = (
        f"The model predicts the next position, but changing the input's positions {_span(probe.changed)} "
        f"changes its outputs for {_span(~probe.changed)} by {percent(leak.size)}."
    )
    drawn = leak_map(trials, leak, "position", lambda output, part: part.start > output.start)
    return Found(evidence, leak.remedy(_FUTURE_REMEDIES), leak.blamed, trials.stack_of(leak.blamed), drawn)


def sees_padding(trials: Trials) -> Found | NotFound:
    """Put real tokens into one row's padding, and leave its mask as it is."""
    answer = NotFound("not_applicable", "the model was given no mask or lengths that mark padding")
    for text, padding in sequences.padded(trials)[:_MOST_PADDED_INPUTS]:
        counts = np.where(padding.all(1), 0, padding.sum(1))
        row = int(np.argmax(counts >= counts.max() / 2))
        probe = _padding_probe(trials, text, padding, row)
        if not (leak := find_leak(trials, probe)) or _adds_zeros(trials, text, padding, leak):
            answer = NotFound("passed", "changing a row's masked positions left the result as it was")
        elif leak.is_by_routing:
            return COMPETING
        else:
            evidence = (
                f"Positions {_span(probe.changed)} of example {row} are masked as padding, "
                f"but changing what stands there changes the batch's output by {percent(leak.size)}."
            )
            drawn = leak_map(trials, leak, "position", partial(_is_into_real, probe.changed))
            return Found(evidence, leak.remedy(_PADDING_REMEDIES), leak.blamed, trials.stack_of(leak.blamed), drawn)
    return answer


def _is_into_real(padded: Array, output: range, part: range) -> bool:
    return bool(padded[part.start] and not padded[output].any())


def _padding_probe(trials: Trials, text: Sequences, padding: Array, row: int) -> Probe:
    is_row = np.arange(len(padding)) == row

    def edit(changed: Array) -> Edit:
        return text.edit(np.outer(is_row, changed), ~padding)

    return Probe(edit, padding[row], trials.flow.predictions, is_of_positions=True, pools=len(padding))


def _adds_zeros(trials: Trials, text: Sequences, padding: Array, leak: Leak) -> bool:
    """Return whether the padding is zeros that are only summed, as with `padding_idx`, and so needs no mask."""
    weighted = [each for each in makers(behind(leak.origin.inputs)) if each.applies_weight]
    if len(weighted) > 1 or not re.search("sum|conv(?!ert)|mm|dot|matmul", leak.origin.name, re.IGNORECASE):
        return False
    if not weighted:
        return not text.content[padding].any()
    embedded = trials.read(weighted[0].outputs[:1], UNCHANGED).get(weighted[0].outputs[0])
    return embedded is not None and (~embedded.any(-1)).sum() >= padding.sum()


def _span(indices: Array) -> str:
    first, last = np.flatnonzero(indices)[[0, -1]]
    return f"{first} to {last}" if first < last else str(first)
