"""Following a change that should not have come back to its first op."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from . import blocks
from .blocks import Change
from .dataflow import Node, Tensor, behind, makers
from .runs import UNCHANGED
from .trials import NoEffect, Probe, Trials

_SUMMING = 1e-12  # A sketch itself is no more exact.
_ROUNDING = 2e-2  # A 16-bit float can make this much of a change that began as rounding.
_NEAR = 12  # A softmax or a norm that is written out has at most so many ops.


class Leak(NamedTuple):
    """A dependence of the kept part on the changed part."""

    probe: Probe
    size: float  # The kept predictions' relative change.
    origin: Node  # The first op whose kept part has changed, of those that lead to that prediction.
    cause: list[Node]  # The ops between it and the last tensors whose kept part was seen to be unchanged, itself too.
    shown: Tensor  # The last tensor in which the dependence can be mapped.
    layer_type: str  # That of the origin's layer.
    is_certain: bool  # The origin was given a tensor whose kept part is known to be unchanged.

    @property
    def blamed(self) -> Node:
        """The op to name. A reduction has lost the axis, so the change shows only where its result is used."""
        reductions = (each for each in self.cause if each.reduces and self.origin.order - each.order < _NEAR)
        return next(reductions, self.origin)

    @property
    def names(self) -> str:
        """The words that tell what kind of op it is. A layer may be made of plain ops, and tell more."""
        is_softmax = bool(re.search("max|einsum", self.blamed.name, re.IGNORECASE))
        kind = re.search("rnn|lstm|gru|softmax" + "|attention" * is_softmax, self.layer_type, re.IGNORECASE)
        return f"{self.blamed.name} {kind[0] if kind else ''}"

    def remedy(self, by_pattern: Mapping[str, str]) -> str:
        return next((text for each, text in by_pattern.items() if re.search(each, self.names, re.IGNORECASE)), "")

    @property
    def is_by_routing(self) -> bool:
        """Whether it goes through a model's own choice, as tokens compete for the room in an expert."""
        tensors = (it for each in self.cause for it in (*each.inputs, *each.outputs) if it.users)
        return any(each.is_learned and "int" in each.dtype for each in tensors)


def find_leak(trials: Trials, probe: Probe) -> Leak | None:
    """Return how the kept outputs depend on the changed part, or None if they do not. Raise `NoEffect`.

    The way leads back from those outputs, so a change that is masked later on, as in attention's scores, is not met.
    """
    if not (sizes := trials.changes(probe)):
        return None
    kept, least = trials.kept(probe), trials.least_change
    wanted = [each for each in behind(sizes) if each.has_batch and each.dtype != "string"]
    one, other = (
        trials.run(wanted, lambda _, value: blocks.sketch(trials.thinned(value), kept), each)
        for each in (UNCHANGED, probe.edit(probe.changed))
    )
    changes = {it: probe.change(one[it], other[it]) if it in one and it in other else Change(math.inf) for it in wanted}

    leak = _follow(trials, probe, sizes, changes, least)
    before = [it for each in leak.cause for it in each.inputs if it in changes]
    if not any(_SUMMING < (changes[each].exact or 0) <= least for each in before):
        return leak
    # It has grown out of a tiny change. A new attention is nearly uniform, so its leak begins as one.
    if "softmax" in (faint := _follow(trials, probe, sizes, changes, _SUMMING)).names.lower():
        return faint
    made = (changes[each] for each in leak.origin.outputs if each in changes)
    return leak if any((each.whole if each.kept is None else each.kept) > _ROUNDING for each in made) else None


def _follow(
    trials: Trials, probe: Probe, sizes: Mapping[Tensor, float], changes: Mapping[Tensor, Change], least: float
) -> Leak:
    """Go back from the outputs through the tensors that have changed by more than the `least`."""

    def is_suspect(tensor: Tensor) -> bool:
        change = changes.get(tensor, Change(0))
        return change.whole > least and (change.exact is None or change.exact > least)

    def is_spoiled(tensor: Tensor) -> bool:
        change, given = changes[tensor], tensor.maker.inputs if tensor.maker else []
        is_pooled = probe.pools > 0 and any(each.has_batch and each.size >= 2 * tensor.size for each in given)
        return (change.kept or 0) > least if change.exact is not None else is_pooled and change.kept != 0

    spoiled = [each for each in behind(sizes, is_suspect) if each.maker and is_suspect(each) and is_spoiled(each)]
    if not (spoiled and (origin := spoiled[0].maker)):
        raise NoEffect("the outputs change, but their axes could not be followed")
    cause = makers(filter(is_suspect, behind(spoiled[:1], is_suspect)))
    shown = ([each for each in spoiled if each in sizes] or spoiled)[-1]
    given = [changes[each].kept for each in origin.inputs if each in changes]
    is_certain = any(each is not None and each <= least for each in given)
    return Leak(probe, max(sizes.values()), origin, cause, shown, trials.type_of_layer(origin.layer), is_certain)
