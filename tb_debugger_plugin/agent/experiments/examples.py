"""The experiment on a batch's examples: `mixes-examples`."""

import re
from contextlib import suppress

import numpy as np

from ...tensors.dtypes import Array
from ..contract import CannotRun
from . import sequences
from .dataflow import behind, makers
from .leak_map import leak_map
from .results import COMPETING, Found, NotFound, percent
from .runs import Edit
from .trials import Leak, NoEffect, Probe, Trials

_NO_ROWS = "the rows of the batch were not seen"
_OVER_SEQUENCE = "attention|rnn|lstm|gru"
# Examples meet by mistake in an op that is given the wrong axis. In any other, such as a graph's gather or a product of
# all pairs, someone has meant them to.
_REMEDIES = {
    _OVER_SEQUENCE: "This layer takes the batch's axis for the sequence's: pass `batch_first=True`, or swap the two.",
    "reshape": "Swap axes with a transpose: a reshape only cuts the same memory anew.",
    "softmax|conv(?!ert)|norm|cumsum": "Apply it along the features' axis, not along the batch's.",
}
_REDUCTION_REMEDY = "It runs over the batch's axis: give it the features' axis."
_BY_INDEX = re.compile("index|gather|take|scatter|segment|sparse", re.IGNORECASE)


def mixes_examples(trials: Trials) -> Found | NotFound:
    """Replace each half of the batch in turn, since a recurrent layer mixes in one direction only."""
    if (size := trials.size) < 2:
        return NotFound("not_applicable", "the batch has one example") if size else NotFound("not_examined", _NO_ROWS)
    given = (each.shape for each in trials.flow.of_models if not (each.maker or each.has_weight))
    if _is_flat(trials) and (size, size) in {*given} - {each.shape for _, each in trials.flow.entries}:
        return NotFound("not_applicable", "the rows are the nodes of a graph")
    leak = None
    for probe in _halves(trials, 0):
        if leak := trials.leak(probe):
            break
    if leak is None or _is_time_first(trials):
        held = ", with the batch's statistics held" * trials.holds_statistics
        return NotFound("passed", f"changing half of the batch left the other half's outputs as they were{held}")
    if leak.is_by_routing:
        return COMPETING
    if not (remedy := _remedy(trials, leak)):
        place = f" of {leak.origin.layer}" if leak.origin.layer else ""
        return NotFound("not_applicable", f"examples meet in {leak.origin.name}{place}, which looks meant")
    changed = leak.probe.changed
    evidence = (
        f"Replacing {changed.sum()} of the batch's {size} examples changes the outputs of the "
        f"other {size - changed.sum()} by {percent(leak.size)}."
    )
    drawn = leak_map(trials, leak, "example", lambda output, part: output != part)
    return Found(evidence, remedy, leak.blamed, trials.stack_of(leak.blamed), drawn)


def _halves(trials: Trials, axis: int) -> list[Probe]:
    size = trials.rows[0].shape[axis]

    def edit(changed: Array) -> Edit:
        """Repeat the nearest kept row, so that a batch which is sorted by length stays so."""
        first, last = np.flatnonzero(changed)[[0, -1]]
        order = np.where(changed, first - 1 if first else last + 1, np.arange(size))
        return Edit(
            [each.take(order, axis) if each.shape[axis : axis + 1] == (size,) else each for each in trials.rows]
        )

    later = np.arange(size) >= size // 2
    return [Probe(edit, later), Probe(edit, ~later)]


def _is_flat(trials: Trials) -> bool:
    """Return whether each row is one token or one vector, as a graph's nodes and a rollout's steps are."""
    entries = (each for _, each in trials.flow.entries)
    return all(each.rank <= 2 - ("int" in each.dtype) for each in entries)


def _is_time_first(trials: Trials) -> bool:
    """Return whether the examples lie along the second axis after all, since the model keeps those apart."""
    first = trials.rows[0]
    if trials.is_axis_sure or first.ndim < 2 or first.shape[1] < 2:
        return False
    known = [each for each, _ in (*filter(None, [sequences.predicted(trials)]), *sequences.padded(trials))]
    if known and all(each.length != trials.size for each in known):
        return False
    with suppress(CannotRun, NoEffect):
        return not any(map(trials.changes, _halves(trials, 1)))
    return False


def _remedy(trials: Trials, leak: Leak) -> str:
    """Return what to do about it, or nothing if examples are meant to meet there."""
    origin, size = leak.origin, trials.size
    if any(_BY_INDEX.search(each.name) for each in leak.cause):
        return ""
    heads = (each for each in makers(trials.flow.predictions) if each.applies_weight)
    is_last = origin not in makers(behind([it for each in heads for it in each.inputs]))
    if is_last and any(it.shape.count(size) > 1 for each in leak.cause for it in each.inputs if it.is_learned):
        return ""  # All pairs' similarities.
    if re.search(_OVER_SEQUENCE, leak.names, re.IGNORECASE):
        return "" if _is_flat(trials) else leak.remedy(_REMEDIES)  # The rows are then themselves the sequence.
    if "reshape" in origin.name.lower():
        before, after = origin.inputs[0].shape, origin.outputs[0].shape
        if before[-1:] == after[-1:] and size not in after[:-1]:
            return ""  # It has grouped the rows, and the features merely have their number.
    return leak.remedy(_REMEDIES) or (_REDUCTION_REMEDY if leak.blamed.reduces else "")
