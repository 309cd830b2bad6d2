"""Finding the rows in the tensors that a pass was given, and the loader's batch that they came from."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ....agent.faults.nonfinite.origins import bad_rows
from ....tensors.dtypes import Array
from .. import private
from ..recording.batches import LoadedBatch
from ..recording.calls import HeldTensor
from ..values import TorchValue, tensor_from
from .indices import Indices, indices_of
from .lineage import Lineage, lineage_of
from .matching import Match, is_shuffle_of, match
from .passes import Pass, as_given

_NO_LOADER = "the batch did not come from a DataLoader"
_CHANGED = "the batch is none that a DataLoader was seen to give, so the program may have joined, mixed or changed it"
_SEVERAL = "several batches of DataLoaders went into the pass"
_MIXED = "the program mixes the examples of a batch"


class _Source(NamedTuple):
    """A batch of `size` rows that one tensor of the pass came from."""

    match: Match
    batch: LoadedBatch
    size: int


class Rows:
    """The rows of a pass's tensors. The first tensor that went into a model says how many there are."""

    def __init__(self, given: Pass, batches: Sequence[LoadedBatch], may_repeat: bool) -> None:
        self._given, self._batches, self._may_repeat = given, batches, may_repeat
        held = [each for each in (*given.inputs, *given.labels) if as_given(each) and each.tensor.numel()]
        drawn = {len(each.indices) for each in batches if isinstance(each.indices, list)}
        if held and drawn.isdisjoint(held[0].tensor.shape[:2]):  # It may be a table that serves every batch.
            held.sort(key=lambda each: not (each in given.inputs and len(each.tensor) in drawn))
            held = [] if given.list_length() in drawn else held
        shapes = [tuple(each.tensor.shape) for each in held]
        self.axis = _axis_of_rows(shapes, drawn) if held else 0
        self.size = shapes[0][self.axis] if held else 0
        # A loader's batch size says which axis it is.
        self.is_as_drawn = self.size in drawn and shapes[0][:2].count(self.size) == 1
        # For each tensor that has rows, this has a shape in which they lie along one axis, and that axis.
        layouts = (_layout(shape, shapes[0], self.axis) for shape in shapes)
        self._layouts = {each: layout for each, layout in zip(held, layouts, strict=True) if layout}
        self.tensors = list(self._layouts)

    def array(self, held: HeldTensor, count: int | None = None) -> Array:
        """Return the tensor, or its first `count` rows, with the rows along the first axis."""
        shape, axis = self._layouts[held]
        with private.unobserved():
            return TorchValue(_as_rows(shape, axis, TorchValue(held.real()).raw)[:count]).numpy()

    def axis_in(self, held: HeldTensor) -> int | None:
        """Return the axis of the tensor's rows, or None if they are merged with another axis."""
        shape, axis = self._layouts[held]
        return axis if shape == tuple(held.tensor.shape) else None

    def from_no_loader(self) -> list[HeldTensor]:
        """Return the inputs of model calls that got nothing from a loader while others did, as a GAN's noise is."""
        calls = self._given.inputs_by_call()
        apart = [inputs for inputs in calls if self.sources.keys().isdisjoint(inputs)]
        return [it for inputs in apart for it in inputs if it in self._layouts] if len(apart) < len(calls) else []

    def in_place(self, arrays: Sequence[Array]) -> dict[HeldTensor, Any]:
        """Return a tensor for each of the batch's, made of an array in the form that `array` gives."""
        found = {}
        with private.unobserved():
            for (held, (_, axis)), array in zip(self._layouts.items(), arrays, strict=True):
                tensor = tensor_from(np.moveaxis(array, 0, axis).copy()).to(held.tensor.device)
                tensor = tensor.flatten(0, 1) if self.axis_in(held) is None else tensor
                found[held] = tensor.requires_grad_(held.requires_grad)
        return found

    @cached_property
    def _lineages(self) -> dict[HeldTensor, Lineage]:
        """Where the rows came from, for the tensors that PyTorch's ops were seen to make of a batch."""
        found = {}
        for held, (shape, axis) in self._layouts.items():
            if lineage := lineage_of(held.tensor, partial(_as_rows, shape, axis), self._batches):
                found[held] = lineage
        return found

    @cached_property
    def sources(self) -> dict[HeldTensor, list[_Source]]:
        """The batches that fit each tensor best, newest first."""
        loaded = [(batch, each) for batch in reversed(self._batches) for each in batch.intact().values()]
        found = {}
        for held in self.tensors:
            same = [_Source(Match(0, range(self.size)), b, self.size) for b, each in loaded if each is held.tensor]
            if not same and (seen := self._lineages.get(held)):
                same = [_Source(Match(0, seen.places), seen.batch, seen.size)]
            array, fits = self.array(held), same[:1]
            for batch, tensor in () if same else loaded:
                earlier = TorchValue(tensor).numpy()
                for form in (earlier, earlier.swapaxes(0, 1)) if self.axis and earlier.ndim > 1 else (earlier,):
                    fits += [_Source(fit, batch, len(form))] if (fit := match(array, form)) else []
            if fits:
                least = min(each.match.doubt for each in fits)
                found[held] = [each for each in fits if each.match.doubt == least]
        return found

    def indices(self, guilty: Sequence[int], carrier: HeldTensor | None) -> Indices:
        """Return the rows' indices. `carrier` is the tensor that brought the bad values in, if one did."""
        if not (sources := self.sources):
            return Indices(None, _CHANGED if self._batches else _NO_LOADER)
        if any(not each.mixed.isdisjoint(guilty) for each in self._lineages.values()):
            return Indices(None, _MIXED)
        if carrier in sources:
            sources = {carrier: sources[carrier]}
        elif doubt := self._doubt(guilty, carrier):
            return Indices(None, doubt)
        every = [each for fits in sources.values() for each in fits]
        known = {id(each.batch): each for each in every}
        of_batches = {key: indices_of(each.batch, each.size, self._may_repeat) for key, each in known.items()}
        answers = []
        for each in every:
            of_rows, source = of_batches[id(each.batch)]
            if of_rows is None:
                return Indices(None, source if len(known) == 1 else _SEVERAL)
            answers.append(Indices([None if at is None else of_rows[at] for at in each.match.places], source))
        merged = [set(each) - {None} for each in zip(*(answer.of_rows or () for answer in answers), strict=True)]
        if len({each.source for each in answers}) > 1 or any(len(merged[row]) > 1 for row in guilty):
            return Indices(None, _SEVERAL if len(known) > 1 else _MIXED)
        if not any(merged[row] for row in guilty):
            return Indices(None, "the rows were reordered, and several examples of the batch look alike")
        return Indices([min(each) if len(each) == 1 else None for each in merged], answers[0].source)

    def _doubt(self, guilty: Sequence[int], carrier: HeldTensor | None) -> str:
        """Return why the order is unsure. An input that fits no batch may be augmented, and its labels then vouch."""
        sources = self.sources
        if all(each in sources for each in self.tensors if each in self._given.inputs):
            return ""
        source = next(iter(sources.values()))[0]
        if any(each.dataset is not source.batch.dataset for each in self._batches):
            return _SEVERAL
        loaded = [TorchValue(each).numpy() for each in source.batch.intact().values()]
        unmatched = (self.array(held) for held in self.tensors if held not in sources)
        if any(is_shuffle_of(array, each) for array in unmatched for each in loaded):
            return _MIXED
        flawed = [set(rows) for each in loaded if each.shape[:1] == (source.size,) and (rows := bad_rows(each))]
        if carrier and flawed:
            return "" if {source.match.places[row] for row in guilty} in flawed else _MIXED
        # A mixup that was not seen spreads one bad example over rows whose labels are of others.
        return _CHANGED if len(guilty) > 1 and sources.keys().isdisjoint(self._given.inputs) else ""


def _as_rows(shape: tuple[int, ...], axis: int, tensor: Any) -> Any:
    return tensor.reshape(shape).movedim(axis, 0)


def _axis_of_rows(shapes: Sequence[tuple[int, ...]], drawn: set[int]) -> int:
    """Return 1 if time comes first, as in a recurrent network. The loader, the labels or its state tell."""
    first = shapes[0]
    counts = drawn | {shape[0] for shape in shapes[1:] if len(shape) == 1}
    counts |= {shape[1] for shape in shapes[1:] if len(shape) == 3 and shape[0] not in first[:2]}
    others = {shape[0] for shape in shapes[1:] if shape[:2] != first[:2]}
    return int(len(first) > 1 and first[0] not in counts | others and first[1] in counts)


def _layout(shape: tuple[int, ...], first: tuple[int, ...], axis: int) -> tuple[tuple[int, ...], int] | None:
    """Return the shape and the axis of its rows. A language model's labels often merge its input's first two axes."""
    if shape[: axis + 1] == first[: axis + 1]:
        return shape, axis
    if shape[0] == first[axis]:
        return shape, 0
    if axis and shape[1:2] == first[1:2]:
        return shape, axis
    lengths = (first[1], first[1] - 1) if len(first) > 1 else ()
    return next((((first[0], each, *shape[1:]), axis) for each in lengths if shape[0] == first[0] * each), None)
