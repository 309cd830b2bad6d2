"""Keeping the batches that leave a data loader, so that a fault can be followed into the data set."""

from collections import UserDict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from ....agent.containers import leaves
from ....agent.stacks import RawStack, raw_stack
from ....tensors.limits import MIB
from ...common.identity import IdentityMap, Reference
from .. import private
from ..generators import Generators
from ..origins.tracer import Tracer
from ..values import is_readable
from .preparation import Noted, PreparingOp, noted

_ALWAYS_KEPT = 2  # A trainer fetches one batch ahead.
_KEPT_BYTES = 32 * MIB
_SMALL = MIB // 16  # Past the budget, a batch still keeps tensors of this size, such as its labels.
_MOST_KEPT = 256
_MOST_OPS = 64


@dataclass(slots=True, eq=False)
class LoadedBatch:
    """A batch as a loader gave it."""

    tensors: dict[str, Any]  # A weak reference stands for one that there was no room to keep.
    versions: list[int]
    size: int  # This many bytes count against the budget.
    has_indices: bool
    indices: Any
    dataset: Any
    collate: Any
    fetcher: Any  # It is None if the batch cannot be fetched again in this process.
    generators: Generators | None
    stack: RawStack
    ops: list[PreparingOp] = field(default_factory=list)  # These ran between this batch and the next.
    is_full: bool = False  # Then later ops are missing.
    _loaded: list[Noted] | None = None

    def as_loaded(self) -> list[Noted]:
        """Describe its tensors, which may be gone or overwritten by now."""
        if self._loaded is None:
            versions = dict(zip(self.tensors, self.versions, strict=True))
            found = ((noted(each), versions[name]) for name, each in self.living().items())
            self._loaded = [each._replace(version=version) for each, version in found if each]
        return self._loaded

    def living(self) -> dict[str, Any]:
        found = {name: each() if type(each) is Reference else each for name, each in self.tensors.items()}
        return {name: each for name, each in found.items() if each is not None and is_readable(each)}

    def intact(self) -> dict[str, Any]:
        """Leave out what the program has overwritten since."""
        versions = dict(zip(self.tensors, self.versions, strict=True))
        dense = ((name, each) for name, each in self.living().items() if private.is_dense(each))
        return {name: each for name, each in dense if private.version(each) == versions[name]}


class LoadedBatches:
    """The latest batches, with their indices."""

    def __init__(self, error_boundary: AbstractContextManager[None]) -> None:
        self.batches: deque[LoadedBatch] = deque()
        self._error_boundary = error_boundary
        self._bytes = 0
        # The ids of the last two batches' tensors and of what was made of them, and those of the last one's alone.
        self._prepared: set[int] = set()
        self._latest: set[int] = set()
        self._indices: IdentityMap[dict[int, Any]] = IdentityMap()

    def index_drawn(self, iterator: Any, indices: Any) -> None:
        """Keep a copy of a batch's indices, since a batch sampler may fill the same list again."""
        if (drawn := self._indices.get(iterator)) is None:
            drawn = self._indices[iterator] = {}
        if (number := private.next_batch_to_send(iterator)) is not None:
            drawn[number] = indices.copy() if type(indices) is list else indices

    def fetch(self, iterator: Any, run: Callable[[], Any], tracer: Tracer | None) -> Any:
        """Fetch and keep a batch. An iterable data set cannot give one twice, so its ops are traced as they run."""
        generators, is_stream = None, False
        with self._error_boundary:
            _, _, fetcher, has_indices = private.loader_facts(iterator)
            generators = Generators(with_host=True) if fetcher and has_indices else None
            is_stream = bool(fetcher) and not has_indices
        batch = tracer.watch(run, (), {}, phase="input") if tracer and is_stream else run()
        with self._error_boundary:
            self._keep(iterator, batch, generators)
        return batch

    def _keep(self, iterator: Any, batch: Any, generators: Generators | None) -> None:
        dataset, collate, fetcher, has_indices = private.loader_facts(iterator)
        indices = (self._indices.get(iterator) or {}).pop(private.last_batch_received(iterator), None)
        tensors, batches = named_tensors(batch), self.batches
        versions, size = list(map(private.version, tensors.values())), sum(map(_size_of, tensors.values()))
        facts = has_indices, indices if has_indices else None, dataset, collate, fetcher, generators, raw_stack()
        batches.append(LoadedBatch(tensors, versions, size, *facts))
        self._bytes += size
        earlier, self._latest = self._latest, set(map(id, tensors.values()))
        self._prepared = earlier | self._latest
        if len(batches) > _MOST_KEPT:
            self._bytes -= batches.popleft().size
        for each in list(batches)[:-_ALWAYS_KEPT] if self._bytes > _KEPT_BYTES else ():
            if each.size:
                each.as_loaded()
                self._bytes, each.size = self._bytes - each.size, 0
                each.tensors = {
                    name: Reference(it) if _size_of(it) > _SMALL else it for name, it in each.tensors.items()
                }

    def op_ran(self, name: str, function: Any, args: Any, kwargs: Any, result: Any, targets: Any) -> None:
        """Note an op outside the recording, if it goes on from a batch or makes noise that one may be given."""
        first = args[0] if args else None
        given = (*first, *args) if isinstance(first, list | tuple) else args
        is_foreign = self._prepared.isdisjoint(map(id, given)) and any(map(private.is_tensor, given))
        if is_foreign or (result is first and not targets):
            return
        batch = self.batches[-1]
        batch.is_full = len(batch.ops) == _MOST_OPS
        if not batch.is_full and (targets or private.is_tensor(result) or isinstance(result, list | tuple)):
            named = {key: noted(each) for key, each in kwargs.items()} if kwargs else {}
            batch.ops.append(PreparingOp(name, function, noted(args), named, noted(result), noted(targets)))
            made = set(map(id, result if isinstance(result, list | tuple) else [result]))
            self._prepared |= made
            self._latest |= made

    def step_ended(self) -> None:
        while len(self.batches) > _ALWAYS_KEPT:
            self._bytes -= self.batches.popleft().size

    def forget(self) -> None:
        self.batches, self._bytes, self._indices = deque(), 0, IdentityMap()


def named_tensors(batch: Any) -> dict[str, Any]:
    """Name the tensors of a batch, which may also be an object that keeps them in attributes."""
    parts = batch if private.is_tensor(batch) or not _is_closed(batch) else getattr(batch, "__dict__", {})
    return {name: each for name, each in leaves(parts, _is_closed, "loaded") if private.is_tensor(each)}


def _is_closed(item: Any) -> bool:
    """Return whether an item is left unopened, as a mapping of another kind is: it may read a file for each key."""
    return not isinstance(item, list | tuple | dict | UserDict)


def _size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())
