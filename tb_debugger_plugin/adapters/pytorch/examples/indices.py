"""Which examples of its data set the rows of a loader's batch are."""

import copy
import operator
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import Subset, default_collate, default_convert

from ....agent.stacks import resolved
from ....schema.catalog import user_line
from ....tensors.dtypes import Array
from .. import private
from ..recording.batches import LoadedBatch, named_tensors
from ..replay.guard import CannotReplay
from ..replay.preserving import preserving
from ..values import TorchValue
from .matching import Places, collated_from

_FETCH_SECONDS = 10
_FEW = 6
# The collate functions of these modules leave the examples in their order.
_ORDERLY = ("transformers.data.data_collator", "keras.src.trainers.data_adapters.array_data_adapter")


class Indices(NamedTuple):
    """The index of each row. `source` names the data set or, without `of_rows`, says why they are not known."""

    of_rows: Sequence[int | None] | None
    source: str


def indices_of(batch: LoadedBatch, size: int, may_repeat: bool) -> Indices:
    """Return the indices of the `size` rows that the loader gave. `may_repeat` is as for `preserving`."""
    line = user_line(resolved(batch.stack))
    where = f" at {os.path.basename(line.file)}:{line.line}" if line else ""
    dataset = batch.dataset
    loader = f"the DataLoader over {type(dataset).__name__}{where}"
    if not batch.has_indices:
        return Indices(None, f"{loader} reads an iterable data set, which has no indices")
    if batch.indices is None:
        return Indices(None, f"the indices that {loader} drew for this batch were not seen")
    if (drawn := _whole_numbers(batch.indices)) is None:
        return Indices(None, f"{loader} does not ask for its examples by a list of numbers")
    places = _places(batch, dataset, size, len(drawn), may_repeat)
    if places is None:
        return Indices(None, f"the collate_fn of {loader} may have reordered, dropped or merged examples")
    indices = [None if place is None else drawn[place] for place in places]
    if type(dataset).__module__ in _ORDERLY:
        return Indices(indices, "the arrays that Keras was given")
    while type(dataset) is Subset:
        indices = [None if each is None else int(dataset.indices[each]) for each in indices]
        dataset = dataset.dataset
        loader = f"the whole {type(dataset).__name__} behind the Subset{where}"
    return Indices(indices, loader)


def _whole_numbers(indices: Any) -> list[int] | None:
    with suppress(TypeError):
        return [operator.index(each) for each in indices]
    return None


def _places(batch: LoadedBatch, dataset: Any, size: int, drawn: int, may_repeat: bool) -> Places | None:
    collate = getattr(batch.collate, "data_collator", batch.collate)  # A Trainer wraps the one that it is given.
    is_orderly = collate in (default_collate, default_convert) or getattr(collate, "__module__", "") in _ORDERLY
    if size == drawn and (is_orderly or size == 1):
        return range(size)
    tensors = {name: each for name, each in batch.intact().items() if each.shape[:1] == (size,)}
    if not tensors or size > drawn:
        return None
    roots = [(type(dataset).__name__, dataset), ("collate_fn", batch.collate)]
    # The program's code may work only in a worker.
    with private.suspended(), preserving(roots, may_repeat), suppress(Exception, CannotReplay):
        samples, deadline = [], time.monotonic() + _FETCH_SECONDS
        for index in batch.indices:
            samples.append(dataset[index])
            if time.monotonic() > deadline:
                return None
        collated = partial(_collated, batch.collate, list(tensors))
        singles = [collated([each]) for each in samples]
        places = collated_from([TorchValue(each).numpy() for each in tensors.values()], singles)
        if places and None not in places:
            return places
        if size == drawn and _keeps_order(collated, samples, singles):
            return range(size)
        return places if places and any(each is not None for each in places) else None
    return None


def _keeps_order(collated: Callable[[list[Any]], list[Array]], samples: list[Any], singles: list[list[Array]]) -> bool:
    """Try the collate function on a batch, both ways round: a data set that augments never gives one twice."""
    in_order = list(range(len(samples)))
    for step in (1, -1) * (1 if len(samples) > _FEW else _FEW):  # A shuffle may leave a few rows as they are.
        places = collated_from(collated(samples[::step]), singles[::step])
        if places is None or list(places) != in_order:
            return False
    return True


def _collated(collate: Callable[[list[Any]], Any], names: list[str], samples: list[Any]) -> list[Array]:
    """Return no tensors for examples that the function drops. It may change its samples, so it is given copies."""
    with suppress(Exception):
        found = named_tensors(collate(list(map(copy.copy, samples))))
        return [TorchValue(found[name]).numpy() for name in names]
    return []
