"""The trial that all experiments on dependence share: change a part, and see whether the rest stays as it was."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from ...schema.catalog import Line
from ...tensors.dtypes import Array
from ..contract import TrainedPass
from ..values import Value
from . import blocks
from .blocks import Change
from .dataflow import Dataflow, Node, Tensor, behind, makers
from .runs import Edit, Run

_Read = TypeVar("_Read")

# A healthy model gives exactly 0, unless it rounds differently, as a convolution by FFT does. A leak in a new model
# can be below a 16-bit float's precision, so no dtype raises this.
_LEAST_CHANGE = 1e-5
_TIMES_NOISE = 10
_SUMMING = 1e-12  # A sketch itself is no more exact.
_ROUNDING = 2e-2  # A 16-bit float can make this much of a change that began as rounding.
_NEAR = 12  # A softmax or a norm that is written out has at most so many ops.
_EVERY_ROW = 64  # A few rows of a weight show that it is not all zeros.
_LARGEST_DATA = 1 << 22


class Probe(NamedTuple):
    """A way to change some indices of one axis of the data."""

    edit: Callable[[Array], Edit]  # It is told of each index whether to change it.
    changed: Array
    pools: bool = False  # A tensor without that axis must not change either.


class Leak(NamedTuple):
    """A dependence of the kept part on the changed part."""

    probe: Probe
    size: float  # The kept predictions' relative change.
    origin: Node  # The first op whose kept part has changed, of those that lead to that prediction.
    cause: list[Node]  # The ops between it and the last tensors whose kept part was seen to be unchanged, itself too.
    shown: Tensor  # The last tensor in which the dependence can be mapped.
    layer_type: str  # That of the origin's layer.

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


class NoEffect(Exception):
    """A change has told nothing. The message says why."""


class Trials:
    """A trained pass, with its structure and what it gives unchanged. Any method may raise `CannotRun`."""

    def __init__(self, trained: TrainedPass, type_of_layer: Callable[[str], str]) -> None:
        self._type_of_layer = type_of_layer
        self.rows, self.is_axis_sure, self._forward = trained.rows, trained.is_axis_sure, trained.forward
        self.size = len(self.rows[0]) if self.rows else 0
        self.flow = flow = Dataflow(trained.forward)
        shapes = [*(each.shape for _, each in flow.entries), *(each.shape[:2] for each in self.rows)]
        self._lengths = {size for shape in shapes for size in shape[:3]}
        statistics = flow.batch_statistics(self.size) if self.size > 1 else []
        masks = [each for each in (*flow.of_models, *flow.idle_masks) if each.is_data and each.rank <= 2]
        data = [each for each in (*(it for _, it in flow.entries), *flow.labels, *masks) if each.size <= _LARGEST_DATA]
        whole = {*statistics, *data}
        kernels = {each for each in flow.of_models if each.has_weight and not each.maker and each.rank > 1}

        def read(tensor: Tensor, value: Value) -> Array:
            if tensor in kernels:
                return np.array(value.every(_EVERY_ROW, 0).norm() or value.norm())
            return value.numpy().copy() if tensor in whole else self._thinned(tensor, value)

        self.real = Run(self._forward, flow, [*whole, *kernels, *self._watched], read).values
        self.all_zeros = [each.users[0] for each in flow.of_models if each in kernels and not self.real.get(each, 1)]
        self._held = {each: self.real[each] for each in statistics if each in self.real}

    @property
    def holds_statistics(self) -> bool:
        return bool(self._held)

    @property
    def _watched(self) -> list[Tensor]:
        return [*self.flow.predictions, *self.flow.ends]

    def _thinned(self, _: Tensor, value: Value) -> Array:
        return blocks.thinned(value, self._lengths)

    def _run(
        self, edit: Edit, wanted: Collection[Tensor], read: Callable[[Tensor, Value], _Read]
    ) -> dict[Tensor, _Read]:
        return Run(self._forward, self.flow, wanted, read, edit, self._held).values

    def read(self, wanted: Collection[Tensor], edit: Edit = Edit()) -> dict[Tensor, Array]:  # noqa: B008
        return self._run(edit, wanted, self._thinned)

    def stack_of(self, node: Node) -> tuple[Line, ...]:
        return Run(self._forward, self.flow, (), self._thinned, located=[node]).stacks.get(node, ())

    @cached_property
    def _least_change(self) -> float:
        """The least that is no noise. The control, a second run on the same data, is needed only after a change."""
        pairs = self._pairs(self.read(self.flow.predictions), self.flow.predictions).values()
        return max(_LEAST_CHANGE, _TIMES_NOISE * max((blocks.relative_change(*each) for each in pairs), default=0))

    def _pairs(self, now: dict[Tensor, Array], tensors: Iterable[Tensor]) -> dict[Tensor, tuple[Array, Array]]:
        both = {each: (self.real[each], now[each]) for each in tensors if each in now and each in self.real}
        return {tensor: each for tensor, each in both.items() if each[0].shape == each[1].shape}

    def changes(self, probe: Probe) -> dict[Tensor, float]:
        """Return the predictions whose kept part changes, with how much. Raise `NoEffect`."""
        now, kept = self.read(self._watched, probe.edit(probe.changed)), ~probe.changed
        pairs = self._pairs(now, self.flow.predictions)
        if probe.pools and pairs and all(np.array_equal(*each) for each in self._pairs(now, self.flow.ends).values()):
            return {}  # What has changed was masked later on.
        found = {
            it: blocks.sketch(one, kept).change_to(blocks.sketch(other, kept)) for it, (one, other) in pairs.items()
        }
        sizes = {it: each.whole if each.kept is None else each.kept for it, each in found.items()}
        sizes = {it: size for it, size in sizes.items() if probe.pools or found[it].kept is not None}
        if not sizes:
            raise NoEffect("no output has an axis for them")
        if not any(each.whole for each in found.values()):
            raise NoEffect("the outputs do not depend on the input yet")
        for tensor in (each for each in sizes if sizes[each] == found[each].exact):  # The sketch's is an estimate.
            sizes[tensor] = blocks.relative_change(*(blocks.kept_block(each, kept) for each in pairs[tensor]))
        return {it: size for it, size in sizes.items() if size > _LEAST_CHANGE and size > self._least_change}

    def leak(self, probe: Probe) -> Leak | None:
        """Return how the kept predictions depend on the changed part, or None if they do not. Raise `NoEffect`."""
        if not (sizes := self.changes(probe)):
            return None
        kept, least = ~probe.changed, self._least_change
        wanted = [each for each in behind(sizes) if each.has_batch and each.dtype != "string"]

        def read(tensor: Tensor, value: Value) -> blocks.Sketch:
            return blocks.sketch(self._thinned(tensor, value), kept)

        one, other = (self._run(each, wanted, read) for each in (Edit(), probe.edit(probe.changed)))
        changes = {it: one[it].change_to(other[it]) if it in one and it in other else Change(math.inf) for it in wanted}

        def is_suspect(tensor: Tensor) -> bool:
            change = changes.get(tensor, Change(0))
            return change.whole > least and (change.exact is None or change.exact > least)

        def is_spoiled(tensor: Tensor) -> bool:
            change = changes[tensor]
            is_pooled = probe.pools and any(each.size >= 2 * tensor.size for each in _data_of(tensor))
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
        cause, layer_type = makers(filter(is_suspect, before)), self._type_of_layer(first.maker.layer)
        return Leak(probe, max(sizes.values()), first.maker, cause, mappable[-1], layer_type)


def _data_of(tensor: Tensor) -> list[Tensor]:
    return [each for each in (tensor.maker.inputs if tensor.maker else ()) if each.has_batch]
