"""The batch axis and the channel layout of each tensor, worked out from the catalog.

No tensor says so itself. The evidence is what the layers declare, the sizes, and what was computed from what.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, TypeAlias

from ..tensors.pictures import Layout
from .catalog import TensorInfo

# With `none`, no axis has the batch's size. With `unknown`, the evidence does not settle which one it is.
BatchAxis: TypeAlias = int | Literal["none", "unknown"]

_FORWARD_KINDS = ("input", "activation", "attention")
_NOT_YET_KNOWN = -1


def batch_axes(tensors: Iterable[TensorInfo]) -> dict[str, BatchAxis]:
    """Return the batch axis of each input, activation and attention map that has run, and of its gradient."""
    finder = _BatchAxisFinder(list(tensors))
    axes = {name: finder.axis_of(info) for name, info in finder.forward.items()}
    finder.settle_ties(axes)
    found: dict[str, BatchAxis] = {name: "unknown" if axis is None else axis for name, axis in axes.items()}
    return found | {f"{name}.grad": axis for name, axis in found.items()}


def layouts(tensors: Iterable[TensorInfo]) -> dict[str, Layout]:
    """Return the layout of each batch of feature maps. A container has none of its own, so it takes its source's."""
    maps = {each.name: each for each in tensors if each.kind in ("input", "activation") and len(_shape(each)) > 3}
    found: dict[str, Layout] = {}
    for name, info in maps.items():
        found[name] = info.layout
        for source in _straight_sources(info, maps):
            known = found.get(source.name, "unknown")
            # A layer's class only hints at its layout, so a source of the very same shape overrules it.
            if known != "unknown" and (info.layout == "unknown" or source.shape == info.shape):
                found[name] = known
                break
            if source.kind == "input" and known == "unknown":
                found[source.name] = info.layout
    return found | {f"{name}.grad": layout for name, layout in found.items()}


class _BatchAxisFinder:
    """What the catalog says about the batch. `forward` has the tensors of the forward pass, in order."""

    def __init__(self, tensors: list[TensorInfo]) -> None:
        forward = self.forward = {each.name: each for each in tensors if each.kind in _FORWARD_KINDS and each.shape}
        self._from_batch: set[str] = set()  # Known to be computed from an input.
        for name, info in forward.items():
            if info.kind != "activation" or not self._from_batch.isdisjoint(info.inputs):
                self._from_batch.add(name)
        declared = {size for each in tensors if (size := _declared_size(each)) is not None}
        labelled = {_shape(each)[0] for each in tensors if each.kind == "labels" and len(_shape(each)) == 1}
        # In a model's first call, the sequence-first layer that would tell may be yet to come.
        self._must_wait = not declared and any(each.batch_axis == 1 for each in tensors)

        def axis_in(shape: tuple[int, ...]) -> int:
            # A batch of one may have a label for each position.
            known = declared | labelled if shape[0] > 1 else declared
            return int(len(shape) > 1 and shape[0] not in known and shape[1] in known)

        shapes = _leading_shapes(forward)
        axes = list(map(axis_in, shapes))
        self._sizes = {shape[axis] for shape, axis in zip(shapes, axes, strict=True)}
        self._sizes = self._sizes - {1} or self._sizes  # Beside a larger batch, a size of 1 is one that broadcasts.
        # A recurrent layer's state has the batch second whatever its input has, so only first outputs count.
        firsts = (each for each in forward.values() if ".out1" not in each.name)
        self._is_sequence_first = any(axes) or any(each.batch_axis == 1 for each in firsts)
        self._sequence_lengths = {_shape(each)[1] for each in forward.values() if len(_shape(each)) == 3}

    def axis_of(self, info: TensorInfo) -> BatchAxis | None:
        """Return the batch axis, or None if sizes fit both of the first two axes and the model has both orders."""
        shape, is_from_batch = _shape(info), info.name in self._from_batch
        if self._must_wait:
            return "unknown"
        if not self._sizes:
            return 0
        if info.batch_axis is not None and shape[info.batch_axis] in self._sizes:
            return info.batch_axis
        fits_first = shape[0] in self._sizes or shape[0] == _NOT_YET_KNOWN
        fits_second = len(shape) > 1 and shape[1] in self._sizes and self._may_have_batch_second(info)
        if fits_first and not is_from_batch and info.op == "Embedding" and shape[0] in self._sequence_lengths:
            return "unknown"  # Perhaps the embeddings of as many positions as there are examples.
        if fits_first and fits_second and self._is_sequence_first:
            return None
        if fits_first or fits_second:
            return 0 if fits_first else 1
        return 0 if is_from_batch and _NOT_YET_KNOWN in self._sizes else "none"

    def _may_have_batch_second(self, info: TensorInfo) -> bool:
        """Return False if the second axis has features, channels or shared positions, as many as the batch or not."""
        shape = _shape(info)
        if len(shape) > 3:
            return info.kind != "input" and shape[0] != 1 and info.layout != "channels_first"
        if len(shape) == 2:
            return info.kind == "input" and self._is_sequence_first
        return shape[0] != 1 or (self._is_sequence_first and info.name in self._from_batch)

    def settle_ties(self, axes: dict[str, BatchAxis | None]) -> None:
        """Give an undecided tensor the batch axis of its neighbour in the graph, unless transposed on the way."""
        neighbours = defaultdict(list)
        for name, info in self.forward.items():
            for source in _straight_sources(info, self.forward):
                if _shape(source)[:2] == _shape(info)[:2] and ".out1" not in name:
                    neighbours[name].append(source.name)
                    neighbours[source.name].append(name)
        settled = [name for name, info in self.forward.items() if axes[name] == info.batch_axis is not None]
        for name in settled:
            for other in neighbours[name]:
                if axes[other] is None:
                    axes[other] = axes[name]
                    settled.append(other)


def _shape(info: TensorInfo) -> tuple[int, ...]:
    return info.shape or ()


def _straight_sources(info: TensorInfo, among: dict[str, TensorInfo]) -> list[TensorInfo]:
    return [among[name] for name in info.inputs if name in among and name not in info.transposed]


def _declared_size(info: TensorInfo) -> int | None:
    """Return the size of the batch, if this tensor leaves no doubt about it."""
    shape = _shape(info)
    if shape and info.batch_axis is not None:
        return shape[info.batch_axis]
    return shape[0] if info.op.endswith("Cell") and len(shape) == 2 else None


def _leading_shapes(forward: dict[str, TensorInfo]) -> list[tuple[int, ...]]:
    """Return the shape of each model call's first input. Later ones may be masks, and a vector may be of positions."""
    calls = [list(run) for kind, run in groupby(forward.values(), lambda each: each.kind) if kind == "input"]
    shapes = [next((_shape(each) for each in call if len(_shape(each)) > 1), ()) for call in calls]
    return list(filter(None, shapes)) or [_shape(call[0]) for call in calls]
