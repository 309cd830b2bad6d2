"""Which row of a loader's batch each row of a tensor was computed from.

The ops that prepared the tensor run again on stand-ins in which some rows are NaN, and the NaNs show where those rows
go. An op that cannot be run in that way makes its result unknown.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from .. import private
from ..recording.batches import LoadedBatch
from ..recording.preparation import Noted, PreparingOp, mapped
from ..replay.preserving import preserving
from .matching import Places

_STATISTICS = frozenset({"mean", "std", "var", "std_mean", "var_mean", "min", "max", "amin", "amax", "sum", "median"})


class Lineage(NamedTuple):
    """The rows of one tensor, as rows of a batch that has `size` of them."""

    batch: LoadedBatch
    size: int
    places: Places
    mixed: set[int]  # Each of these was computed from several.


def lineage_of(tensor: Any, as_rows: Callable[[Any], Any], batches: Sequence[LoadedBatch]) -> Lineage | None:
    """Follow a tensor back to one of the batches. `as_rows` moves the rows of one like it to the first axis."""
    mentions = (
        (place, number)
        for place, each in enumerate(batches)
        for number, op in enumerate(each.ops)
        if _mention(op, tensor)
    )
    last, number = max(mentions, default=(-1, 0))
    # A trainer prepares a batch after it has fetched the next.
    for place in (last, last - 1):
        if place < 0 or (place < last and batches[place].is_full):
            break
        ops = [op for each in batches[place:last] for op in each.ops] + batches[last].ops[: number + 1]
        with private.suspended(), private.unobserved(), preserving((), True), suppress(Exception):
            if found := _follow(tensor, as_rows, batches[place], ops):
                return found
    return None


def _mention(op: PreparingOp, tensor: Any) -> Noted | None:
    """Return the op's note of this tensor, if it has made or changed it."""
    return next((each for each in _flat([op.result, op.targets]) if each.reference() is tensor), None)


def _follow(tensor: Any, as_rows: Callable[[Any], Any], batch: LoadedBatch, ops: list[PreparingOp]) -> Lineage | None:
    size = len(batch.indices)

    def reached(is_marked: Any) -> Any:
        stand_in = _Run(batch, is_marked).result(ops, tensor)
        return as_rows(stand_in).isnan().unsqueeze(-1).flatten(1).any(1).cpu()

    # Each bit of a row's number takes two runs. A row that both reach has come from more than one.
    bits = [(torch.arange(size) >> bit) & 1 == 1 for bit in range(max(1, (size - 1).bit_length()))]
    ones, zeros = (torch.stack([reached(each ^ flip) for each in bits]) for flip in (False, True))
    is_known, is_mixed = (ones ^ zeros).all(0).tolist(), (ones & zeros).any(0).tolist()
    if not (ones | zeros).any() or (ones & zeros).all():  # A statistic of the batch may reach every row.
        return None
    numbers = (ones.long() << torch.arange(len(bits))[:, None]).sum(0).tolist()
    places = [number if known else None for number, known in zip(numbers, is_known, strict=True)]
    return Lineage(batch, size, places, {row for row, each in enumerate(is_mixed) if each})


class _Run:
    """One run of the ops. It touches no tensor of the program's, and raises KeyError for one that is unknown."""

    def __init__(self, batch: LoadedBatch, is_marked: Any) -> None:
        self._size, self._row_elements, self._writes = len(is_marked), 1, 0
        self._stand_ins: dict[int, tuple[Any, int]] = {}  # By reference, with the version at which each was made.
        self._spoilt: set[int] = set()
        for each in batch.as_loaded():
            if each.shape[:1] == (self._size,):
                stand_in = _ones(each)
                stand_in[is_marked] = torch.nan
                self._stand_ins[id(each.reference)] = stand_in, each.version
                self._row_elements = max(self._row_elements, stand_in[0].numel())

    def result(self, ops: list[PreparingOp], tensor: Any) -> Any:
        for op in ops:
            made = _flat(op.result)
            try:
                for each, stand_in in zip(made, self._run(op, made), strict=True):
                    self._stand_ins.setdefault(id(each.reference), (stand_in, each.version))
            except Exception:
                self._spoilt.update(id(each.reference) for each in made)
                if any(id(each.reference) in self._stand_ins for each in op.targets):
                    raise  # Any stand-in may share its memory.
        made_last = _mention(ops[-1], tensor)
        assert made_last
        return self._data(made_last._replace(version=private.version(tensor)))

    def _run(self, op: PreparingOp, made: list[Noted]) -> list[Any]:
        given = _flat([op.args, list(op.kwargs.values())])
        if not any(id(each.reference) in self._stand_ins for each in given):
            for each in given:
                self._data(each)
            return list(map(_ones, made))  # Such as noise, which holds nothing of any example.
        self._writes += bool(op.targets)
        args = [mapped(each, Noted, self._other if place else self._first) for place, each in enumerate(op.args)]
        kwargs = {name: mapped(each, Noted, self._other) for name, each in op.kwargs.items() if name != "generator"}
        results: list[Any] = []
        mapped(op.function(*args, **kwargs), torch.Tensor, results.append)
        if op.name in _STATISTICS and all(self._size not in each.shape for each in made):
            return list(map(_ones, made))  # To be normalised by the batch's mean is not to be mixed.
        return results

    def _first(self, tensor: Noted) -> Any:
        return self._other(tensor) if tensor.dtype is torch.bool else self._data(tensor)

    def _other(self, tensor: Noted) -> Any:
        if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
            return self._data(tensor)
        if tensor.kept is None or private.version(tensor.kept) != tensor.version:
            raise KeyError("an index that was not kept")
        return tensor.kept.clone()

    def _data(self, tensor: Noted) -> Any:
        key = id(tensor.reference)
        if key not in self._stand_ins and key not in self._spoilt and tensor.shape.numel() <= self._row_elements:
            return _ones(tensor)  # A constant. Anything larger may hold other examples.
        stand_in, version = self._stand_ins[key]
        if tensor.version > version + self._writes:
            raise KeyError("a tensor that was changed unseen")
        return stand_in


def _ones(like: Noted) -> Any:
    dtype = like.dtype if like.dtype.is_floating_point or like.dtype.is_complex else torch.float32
    return torch.ones(like.shape, dtype=dtype, device=like.device)


def _flat(item: Any) -> list[Noted]:
    found: list[Noted] = []
    mapped(item, Noted, found.append)
    return found
