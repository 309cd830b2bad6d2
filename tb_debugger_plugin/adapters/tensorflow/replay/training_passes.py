"""Dividing a step's records into its passes, and finding the batch that each was given."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from ....agent.contract import Outcome, RecordedPass, RowSources
from ....agent.values import Value
from ....schema.catalog import LABELS
from ....schema.moment import Moment
from ....tensors.dtypes import Array
from ...registry import value_of
from .. import private
from ..graphs.interpreter import Scope
from ..recording.records import Record, RecordedCall, RecordedOp
from ..values import FreedTensor, TensorValue, has_numbers
from .call_replay import CannotReplay

_LOADERS = ("Iterator", "MultiDeviceIterator", "OptionalGetValue", "DatasetToSingle")
_SELECTIONS = ("StridedSlice", "Slice", "GatherV2", "Split", "SplitV", "Unpack")
# An op's input of one of these names says how to compute, and holds no data.
PARAMETERS = frozenset(
    {"shape", "dims", "perm", "axis", "begin", "end", "strides", "size", "multiples", "paddings", "reduction_indices"}
    | {"seed", "key", "counter"}
)
_MOST_SOURCES = 64

Changed = dict[int, Any]  # Tensors of a rerun, each under the id of the one that the real pass had in its place.
# Runs a pass with such tensors for its batch. It is also told whether gradients, and layers' outputs, are wanted.
Rerun = Callable[[Changed, bool, bool], Outcome | None]


@dataclass(frozen=True)
class TrainingPass(RecordedPass):
    """The records of one forward and backward pass, and the tensors that it was given."""

    moment: Moment
    records: list[Record]
    # What came from outside the step's ops: from a loader, from NumPy, or as a slice of a whole data set.
    sources: dict[int, Any]
    named: dict[str, Any] = field(default_factory=dict)  # What a Keras model and its losses were given.
    is_shared: bool = False  # Several replicas had a share of the batch each.
    parts: int = 1  # The step has so many passes.
    rerun: Rerun | None = None

    @property
    def calls(self) -> list[RecordedCall]:
        return [each for each in self.records if isinstance(each, RecordedCall)]

    def own(self, tensors: Iterable[Any]) -> list[Any]:
        """Return those of the tensors that this pass has computed."""
        results = {id(each) for record in self.records for each in record.results}
        return [each for each in tensors if id(each) in results]

    @cached_property
    def by_row(self) -> list[tuple[Any, ...]]:
        """The sources that have a row for each example, each in its replicas' shares.

        The batch is as long as the model's input, unless the model is given only a part of it at a time.
        """
        if self.is_shared:
            found = [each for call in self.calls for each in _per_replica(call)]
        else:
            found = [(each,) for each in self.sources.values()]
        sizes = [_rows(shares[0]) for shares in found]
        size = named if (named := self._named_size()) in sizes else next(iter(sizes), None)
        found = [shares for shares in found if _rows(shares[0]) == size]
        return [] if any(isinstance(shares[0], FreedTensor) for shares in found) else found

    def _named_size(self) -> int | None:
        return next(filter(None, map(_rows, self.named.values())), None)

    @property
    def size(self) -> int:
        if self.by_row:
            return sum(map(len, self.by_row[0]))
        return 0 if self.is_shared else self._named_size() or 0

    @property
    def why_no_example(self) -> str:
        types = (each.type for each in self.records if isinstance(each, RecordedOp))
        specs = tf.nest.flatten([each.function.graph.structured_input_signature or () for each in self.calls])
        is_given = any(isinstance(each, tf.SparseTensorSpec | tf.RaggedTensorSpec) for each in specs)
        is_uneven = is_given or any(each.startswith(("Ragged", "SparseTensorDense", "SparseToDense")) for each in types)
        return "the rows of a sparse or ragged batch are not followed" if is_uneven else ""

    @property
    def can_run(self) -> bool:
        return self.rerun is not None and bool(self.by_row)

    def rows(self, count: int) -> list[Array]:
        with private.unobserved():
            return [TensorValue(each[:count]).numpy() for each in map(_joined, self.by_row)]

    def run(self, batch: Sequence[Array], *, gradients: bool = False, outputs: bool = False) -> Outcome | None:
        changed: Changed = {}
        with private.unobserved(), suppress(CannotReplay, tf.errors.OpError):
            for shares, rows in zip(self.by_row, batch, strict=True):
                parts = tf.split(tf.constant(rows, shares[0].dtype), list(map(len, shares)))
                changed |= zip(map(id, shares), parts, strict=True)
            return self.rerun(changed, gradients, outputs) if self.rerun else None
        return None

    def row_sources(self, guilty: Sequence[int]) -> RowSources:
        """Pick for showing a row an input with a NaN or an Inf of its own, or else the first."""
        with private.unobserved():
            by_row = {name: each for name, each in self.tensors().items() if each.shape[:1] == (self.size,)}
        labels = [name for name in by_row if name.startswith(LABELS)]
        inputs = [name for name in by_row if name not in labels] or labels
        tensor = next((name for name in inputs if by_row[name].flaws()), next(iter(inputs), ""))
        return RowSources(part=self.moment.part, parts=self.parts, tensor=tensor, labels=next(iter(labels), ""))

    def was_given(self, value: Value) -> bool:
        """Return whether a Keras model or a loss was called with these numbers."""
        return any(_is_same(value, value_of(each)) for each in self.named.values())

    def tensors(self) -> dict[str, Value]:
        """Return its batch. A source is left out if the model or a loss was given it as it is."""
        named = {name: value_of(each) for name, each in self.named.items()}
        loaded = ((f"loaded.{place}", TensorValue(_joined(shares))) for place, shares in enumerate(self.by_row))
        return named | {name: one for name, one in loaded if not self.was_given(one)}


def passes_of(records: Sequence[Record], now: Moment) -> list[TrainingPass]:
    """Divide the records into passes. What follows a backward pass belongs to it, unless a forward op is among that."""
    parts: list[list[Record]] = [[]]
    for record in records:
        parts[-1].append(record)
        if record.ends_pass:
            parts.append([])
    lineage = _Lineage()
    passes: list[TrainingPass] = []
    for part in parts:
        sources: dict[int, Any] = {}
        for record in part:
            behind = lineage.add(record)
            # Only the op that takes a constant shows whether it is data, or a shape.
            is_constant = isinstance(record, RecordedOp) and record.type == private.EAGER_CONSTANT
            sources |= behind if record.is_in_forward_pass and not is_constant else {}
        if passes and not any(each.is_in_forward_pass for each in part):
            passes[-1] = replace(passes[-1], records=passes[-1].records + part)
        else:
            passes.append(TrainingPass((part and part[-1].ends_pass) or now, part, sources))
    return passes


class _Lineage:
    """Which sources each tensor was computed from, and whether a variable went into it."""

    def __init__(self) -> None:
        self._sources: dict[int, dict[int, Any]] = {}
        self._from_variables: set[int] = set()

    def add(self, record: Record) -> dict[int, Any]:
        """Follow one more record, and return the sources behind its inputs."""
        found: dict[int, Any] = {}
        for tensor in _data_inputs(record):
            behind = self._sources.get(id(tensor))
            if len(found) < _MOST_SOURCES:
                found |= _as_source(tensor) if behind is None else behind
        is_loaded = isinstance(record, RecordedOp) and self._gives_batch(record)
        takes_handle = any(getattr(each, "dtype", None) is tf.resource for each in record.inputs)
        has_variables = takes_handle or not self._from_variables.isdisjoint(map(id, record.inputs))
        for output in record.outputs:
            self._sources.setdefault(id(output), _as_source(output) if is_loaded else found)
            if has_variables and not is_loaded:
                self._from_variables.add(id(output))
        return {} if is_loaded else found

    def _gives_batch(self, op: RecordedOp) -> bool:
        if op.type.startswith(_LOADERS) or (op.type.startswith("Random") and not op.is_in_forward_pass):
            return True
        if op.type not in _SELECTIONS or op.context.in_model or op.context.phase != "forward":
            return False
        whole = op.inputs[op.type == "Split"]
        return id(whole) not in self._from_variables and _rows(op.outputs[0]) not in (None, _rows(whole))


def _data_inputs(record: Record) -> Iterable[Any]:
    if isinstance(record, RecordedCall):
        return [*(record.inputs[place] for place in record.function.given_arguments), *_loaded_inside(record)]
    names = [each.name for each in private.op_definition(record.type).input_arg]
    if len(names) != len(record.inputs):
        return list(record.inputs)
    return [each for name, each in zip(names, record.inputs, strict=True) if name not in PARAMETERS]


def _loaded_inside(recorded: RecordedCall) -> Iterator[Any]:
    """Yield the batch that a function has taken from an iterator itself."""
    for function, path in recorded.function.walk():
        for node in function.nodes:
            if node.op.startswith(_LOADERS):
                keys = Scope(path=path).keys(function, node)
                yield from (recorded.exported[key] for key in keys if key in recorded.exported)
                yield from recorded.effects.get((function.name, node.name), ())


def _per_replica(recorded: RecordedCall) -> Iterator[tuple[Any, ...]]:
    """Yield the parts of each argument that a distribution strategy has shared out."""
    arguments = iter(recorded.inputs)
    for spec in tf.nest.flatten(recorded.function.graph.structured_input_signature or ()):
        if isinstance(spec, tf.TypeSpec):
            parts = tuple(itertools.islice(arguments, len(tf.nest.flatten(spec, expand_composites=True))))
            if issubclass(spec.value_type, tf.distribute.DistributedValues) and _rows(parts[0]):
                yield parts


def _as_source(tensor: Any) -> dict[int, Any]:
    return {id(tensor): tensor} if _rows(tensor) else {}


def _rows(tensor: Any) -> int | None:
    is_tensor = isinstance(tensor, private.EagerTensor) and has_numbers(tensor.dtype)
    is_array = is_tensor or isinstance(tensor, np.ndarray | FreedTensor)
    return int(tensor.shape[0]) if is_array and len(tensor.shape) else None


def _joined(shares: Sequence[Any]) -> Any:
    return tf.concat(list(shares), 0) if len(shares) > 1 else shares[0]


def _is_same(one: Value, other: Value) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return one.raw is other.raw or np.array_equal(one.numpy(), other.numpy(), equal_nan=bool(one.flaws()))
