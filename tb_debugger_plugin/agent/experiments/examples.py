"""The experiment on a batch's examples: `mixes-examples`."""

import math
import re
from contextlib import suppress

import numpy as np

from ...tensors.dtypes import Array
from ..contract import CannotRun
from . import sequences
from .dataflow import PRODUCT, Node, behind, makers
from .leak_map import leak_map
from .leaks import Leak, find_leak
from .results import COMPETING, RESHAPE_REMEDY, Found, NotFound, percent
from .runs import Edit
from .trials import NoEffect, Probe, Trials

_NO_ROWS = NotFound("not_examined", "the rows of the batch were not seen")
_TIME_FIRST = NotFound("passed", "the examples stay apart if they lie along the second axis, with time on the first")
_OVER_SEQUENCE = "attention|rnn|lstm|gru"
# Examples meet by mistake in an op that is given the wrong axis. In any other, such as a graph's gather or a product of
# all pairs, someone has meant them to.
_REMEDIES = {
    _OVER_SEQUENCE: "This layer takes the batch's axis for the sequence's: make `batch_first` fit, or swap the two.",
    "reshape": RESHAPE_REMEDY,
    "softmax|conv(?!ert)|norm|cumsum": "Apply it along the features' axis, not along the batch's.",
}
_REDUCTION_REMEDY = "It runs over the batch's axis: give it the features' axis."
_BY_INDEX = re.compile("index|gather|take|scatter|segment|sparse", re.IGNORECASE)


def mixes_examples(trials: Trials) -> Found | NotFound:
    """Replace each half of the batch in turn, since a recurrent layer mixes in one direction only."""
    if not trials.rows:
        return _NO_ROWS
    axis = _axis_of_examples(trials)
    if (size := trials.rows[0].shape[axis or 0]) < 2:
        return NotFound("not_applicable", "the batch has one example")
    if _is_graph(trials):
        return NotFound("not_applicable", "the rows are the nodes of a graph")
    if all(length % size for _, each in trials.flow.entries for length in each.shape):
        return _NO_ROWS
    try:
        leak = next(filter(None, (find_leak(trials, each) for each in _halves(trials, axis or 0))), None)
    except NoEffect:
        if axis is None and _is_time_first(trials):
            return _TIME_FIRST
        raise
    if leak is None:
        held = ", with the batch's statistics held" * trials.holds_statistics
        return NotFound("passed", f"changing half of the batch left the other half's outputs as they were{held}")
    if axis is None and _is_time_first(trials):
        return _TIME_FIRST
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
    # A last axis has the features, even if there are as many as examples.
    outputs = [it for it in trials.flow.predictions if any(not each % size for each in it.shape[:-1] or it.shape)]
    return [Probe(edit, later, outputs), Probe(edit, ~later, outputs)]


def _is_flat(trials: Trials) -> bool:
    """Return whether each row is one token or one vector, as a graph's nodes and a rollout's steps are."""
    entries = (each for _, each in trials.flow.entries)
    return all(each.rank <= 1 if "int" in each.dtype else math.prod(each.shape[1:-1]) == 1 for each in entries)


def _axis_of_examples(trials: Trials) -> int | None:
    """Return that axis of the rows, or None if it may be either of the first two. Labels and masks show the other."""
    first = trials.rows[0]
    known = [predicted[0]] if (predicted := sequences.predicted(trials)) else []
    for each in (*known, *(it for it, _ in sequences.padded(trials))):
        if each.array.ndim < 3 - (each.array.dtype.kind in "iu"):  # One trajectory has features, and no examples.
            continue
        if np.array_equal(each.array, first):
            return int(each.axis == 0)
        if first.shape[:2].count(rows := len(each.content)) == 1 < rows:
            return first.shape.index(rows)
    return 0 if trials.is_axis_sure or first.shape[1:2] < (2,) else None


def _is_graph(trials: Trials) -> bool:
    """Return whether the model is given an adjacency matrix of its input's rows, or a list of edges."""
    entries = [each for _, each in trials.flow.entries]
    given = [each for each in trials.flow.of_models if not (each.maker or each.has_weight or each in entries)]
    has_matrix = any(each.shape == it.shape[:1] * 2 for each in given for it in entries)
    has_edges = any("int" in each.dtype and len(each.shape) == 2 == each.shape[0] != trials.size for each in given)
    return _is_flat(trials) and (has_matrix or has_edges)


def _is_time_first(trials: Trials) -> bool:
    """Return whether the examples lie along the second axis after all, since the model keeps those apart."""
    with suppress(CannotRun, NoEffect):
        return not any(map(trials.changes, _halves(trials, 1)))
    return False


def _remedy(trials: Trials, leak: Leak) -> str:
    """Return what to do about it, or nothing if examples are meant to meet there."""
    origin, blamed, size = leak.origin, leak.blamed, len(leak.probe.changed)
    heads = (each for each in makers(trials.flow.predictions) if each.applies_weight)
    is_inner = origin in makers(behind([it for each in heads for it in each.inputs]))
    since_weights = behind(origin.inputs, lambda it: not (it.maker and any(each.is_kernel for each in it.maker.inputs)))
    is_of_pairs = any(_pairs_rows(each, size) for each in makers(since_weights))
    own = (it.shape[:-1] for each in trials.flow.nodes.values() if each.layer == origin.layer for it in each.outputs)
    before, after = origin.inputs[0].shape, origin.outputs[0].shape
    if any(_BY_INDEX.search(each.name) for each in leak.cause):
        is_meant = True
    elif re.search(_OVER_SEQUENCE, leak.names, re.IGNORECASE):  # With no other axis, the rows are the sequence.
        is_meant = _is_flat(trials) or not any(size in each and math.prod(each) > size for each in own)
    elif "reshape" in origin.name.lower():  # It may only group the rows, or bring them back from such groups.
        is_meant = not leak.is_certain or (before[-1:] == after[-1:] and size not in after[:-1])
    elif leak.remedy(_REMEDIES):  # Similarities go into a loss, and an attention's scores into more layers.
        is_meant = is_of_pairs and not is_inner
    else:  # Past the last weight, statistics serve a loss, as in Sinkhorn's steps. A mean of all has lost its axis.
        is_mean_of_all = "mean" in blamed.name.lower() and blamed.outputs[0].size == 1
        is_meant = not blamed.reduces or is_of_pairs or not (is_inner or is_mean_of_all)
    return "" if is_meant else leak.remedy(_REMEDIES) or _REDUCTION_REMEDY


def _pairs_rows(node: Node, size: int) -> bool:
    """Return whether it gives something for each pair of rows, by a product or by broadcasting."""
    given, made = [each.size for each in node.inputs if each.is_learned], node.outputs[0]
    is_product = PRODUCT.search(node.name) and node.name.lower() not in ("mul", "multiply")
    is_joining = len(given) > 1 and (is_product or made.size > max(given))
    return bool(is_joining) and made.shape.count(size) > 1
