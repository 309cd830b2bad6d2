"""Following a change that should not have come back to its first op."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from . import blocks
from .blocks import Change
from .dataflow import Node, Tensor, behind, makers
from .runs import Edit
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
        is_softmax = "max" in self.blamed.name.lower()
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
        for each in (Edit(), probe.edit(probe.changed))
    )
    changes = {it: probe.change(one[it], other[it]) if it in one and it in other else Change(math.inf) for it in wanted}

    def is_suspect(tensor: Tensor) -> bool:
        change = changes.get(tensor, Change(0))
        return change.whole > least and (change.exact is None or change.exact > least)

    def is_spoiled(tensor: Tensor) -> bool:
        change, given = changes[tensor], tensor.maker.inputs if tensor.maker else []
        is_pooled = probe.pools > 0 and any(each.has_batch and each.size >= 2 * tensor.size for each in given)
        return (change.kept or 0) > least if change.exact is not None else is_pooled and change.kept != 0

    chain = [each for each in behind(sizes, is_suspect) if each.maker and is_suspect(each)]
    if not (spoiled := list(filter(is_spoiled, chain))):
        raise NoEffect("the outputs change, but their axes could not be followed")
    first, before = spoiled[0], behind(spoiled[:1], is_suspect)
    was_rounded = any(_SUMMING < (changes[each].exact or 0) <= least for each in before if each in changes)
    if was_rounded and (changes[first].kept or math.inf) < _ROUNDING:
        return None
    assert first.maker
    mappable = [each for each in spoiled if each in sizes] or spoiled
    cause, layer_type = makers(filter(is_suspect, before)), trials.type_of_layer(first.maker.layer)
    given = [changes[each].kept for each in first.maker.inputs if each in changes]
    is_certain = any(each is not None and each <= least for each in given)
    return Leak(probe, max(sizes.values()), first.maker, cause, mappable[-1], layer_type, is_certain)
