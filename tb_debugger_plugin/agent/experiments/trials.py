"""The trial that all experiments on dependence share: change a part, and see whether the rest stays as it was."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from ...schema.catalog import Line
from ...tensors.dtypes import Array
from ..contract import TrainedPass
from ..values import Value
from . import blocks
from .dataflow import PRODUCT, Dataflow, Node, Tensor, makers
from .runs import UNCHANGED, Edit, Run

_Read = TypeVar("_Read")

# A healthy model gives exactly 0, unless it rounds differently, as a convolution by FFT does. A leak in a new model
# can be below a 16-bit float's precision, so no dtype raises this.
LEAST_CHANGE = 1e-5
_TIMES_NOISE = 10
_EVERY_ROW = 64  # A few rows of a weight show that it is not all zeros.
_LARGEST_DATA = 1 << 22


class Probe(NamedTuple):
    """A way to change some indices of one axis of the data."""

    edit: Callable[[Array], Edit]  # It is told of each index whether to change it.
    changed: Array
    outputs: list[Tensor]  # Their kept part must stay as it is.
    is_of_positions: bool = False
    pools: int = 0  # If it is given, a tensor without that axis must not change either. The data has so many rows.

    def change(self, before: blocks.Sketch, after: blocks.Sketch) -> blocks.Change:
        """Compare two runs' tensors. One with a single vector for each row has no positions, whatever its lengths."""
        change, shape = before.change_to(after), before.shape
        is_pooled = math.prod(shape[:-1]) <= self.pools and shape[-1:] != self.changed.shape
        return blocks.Change(change.whole) if is_pooled else change


class NoEffect(Exception):
    """A change has told nothing. The message says why."""


class Trials:
    """A trained pass, with its structure and what it gives unchanged. Any method may raise `CannotRun`."""

    def __init__(self, trained: TrainedPass, type_of_layer: Callable[[str], str]) -> None:
        self.type_of_layer = type_of_layer
        self.rows, self.is_axis_sure, self._forward = trained.rows, trained.is_axis_sure, trained.forward
        self.size = len(self.rows[0]) if self.rows else 0
        self.flow = flow = Dataflow(trained.forward)
        shapes = [*(each.shape for _, each in flow.entries), *(each.shape[:2] for each in self.rows)]
        self._lengths = {size for shape in shapes for size in shape[:3]}
        statistics = flow.batch_statistics(self.size) if self.size > 1 else []
        masks = [each for each in (*flow.of_models, *flow.idle_masks) if each.is_data and each.rank <= 2]
        data = [each for each in (*(it for _, it in flow.entries), *flow.labels, *masks) if each.size <= _LARGEST_DATA]
        whole = {*statistics, *data}
        products = [each for each in makers(flow.of_models) if each.applies_weight and PRODUCT.search(each.name)]
        kernels = {it: each for each in products for it in each.inputs if it.is_kernel}

        def read(tensor: Tensor, value: Value) -> Array:
            if tensor in kernels:
                return np.array(value.every(_EVERY_ROW, 0).norm() or value.norm())
            return value.numpy().copy() if tensor in whole else self.thinned(value)

        self.real = Run(self._forward, flow, [*whole, *kernels, *flow.predictions, *flow.ends], read).values
        self.all_zeros = [node for each, node in kernels.items() if not self.real.get(each, 1)]
        self._held = {each: self.real[each] for each in statistics if each in self.real}

    @property
    def holds_statistics(self) -> bool:
        return bool(self._held)

    def thinned(self, value: Value) -> Array:
        return blocks.thinned(value, self._lengths)

    def run(
        self, wanted: Collection[Tensor], read: Callable[[Tensor, Value], _Read], edit: Edit
    ) -> dict[Tensor, _Read]:
        return Run(self._forward, self.flow, wanted, read, edit, self._held).values

    def read(self, wanted: Collection[Tensor], edit: Edit) -> dict[Tensor, Array]:
        return self.run(wanted, lambda _, value: self.thinned(value), edit)

    def stack_of(self, node: Node) -> tuple[Line, ...]:
        return Run(self._forward, self.flow, (), lambda *_: None, located=[node]).stacks.get(node, ())

    @cached_property
    def least_change(self) -> float:
        """The least that is no noise. The control, a second run on the same data, is needed only after a change."""
        pairs = self._pairs(self.read(self.flow.predictions, UNCHANGED), self.flow.predictions).values()
        return max(LEAST_CHANGE, _TIMES_NOISE * max((blocks.relative_change(*each) for each in pairs), default=0))

    def _pairs(self, now: dict[Tensor, Array], tensors: Iterable[Tensor]) -> dict[Tensor, tuple[Array, Array]]:
        both = {each: (self.real[each], now[each]) for each in tensors if each in now and each in self.real}
        return {tensor: each for tensor, each in both.items() if each[0].shape == each[1].shape}

    def kept(self, probe: Probe) -> blocks.Kept:
        """Return the kept part of the probed axis, also where a model has put a class token or a prompt beside it."""
        kept = ~probe.changed
        found = {len(kept): kept}
        if probe.is_of_positions and not probe.pools and len(kept) > 2:  # The last position has no label.
            found[len(kept) - 1] = kept[:-1]
        for node in makers(self.flow.of_models) if probe.is_of_positions else ():
            if (parts := _joined_parts(node)).count(own := (len(kept), True)) == 1:
                longer = np.concatenate([kept if each == own else np.ones(each[0], bool) for each in parts])
                found.setdefault(len(longer), longer)
        return found

    def changes(self, probe: Probe) -> dict[Tensor, float]:
        """Return the outputs whose kept part changes, with how much. Raise `NoEffect`."""
        now, kept = self.read([*probe.outputs, *self.flow.ends], probe.edit(probe.changed)), self.kept(probe)
        pairs = self._pairs(now, probe.outputs)
        if probe.pools and pairs and all(np.array_equal(*each) for each in self._pairs(now, self.flow.ends).values()):
            return {}  # What has changed was masked later on.
        found = {it: probe.change(blocks.sketch(a, kept), blocks.sketch(b, kept)) for it, (a, b) in pairs.items()}
        sizes = {it: each.whole if each.kept is None else each.kept for it, each in found.items()}
        sizes = {it: size for it, size in sizes.items() if probe.pools or found[it].kept is not None}
        if not sizes:
            raise NoEffect(f"no output is given for each {'position' if probe.is_of_positions else 'example'}")
        if not any(each.whole for each in found.values()):
            raise NoEffect("changing the input left every output as it was")
        for tensor in (each for each in sizes if sizes[each] == found[each].exact):  # The sketch's is an estimate.
            sizes[tensor] = blocks.relative_change(*(blocks.kept_block(each, kept) for each in pairs[tensor]))
        return {it: size for it, size in sizes.items() if size > LEAST_CHANGE and size > self.least_change}


def _joined_parts(node: Node) -> list[tuple[int, bool]]:
    """Return the length of each part that it joins along an inner axis, and whether the batch went into that."""
    if not re.fullmatch("(con)?cat.*", node.name, re.IGNORECASE) or not node.outputs[0].is_learned:
        return []
    shape = node.outputs[0].shape
    parts = [each for each in node.inputs if len(each.shape) == len(shape)]
    axes = [axis for axis, size in enumerate(shape[:-1]) if parts and parts[0].shape[axis] != size]
    return [(each.shape[axis], each.has_batch) for axis in axes for each in parts]
