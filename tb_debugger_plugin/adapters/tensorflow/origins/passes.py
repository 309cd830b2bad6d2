"""This divides a step's journal into its passes, and finds the tensors that each pass was given."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from ....agent.values import Value
from ....schema.moment import Moment
from ....tensors.dtypes import as_array
from .. import private
from ..values import TensorValue, has_numbers
from .entries import Called, Dropped, Executed

_LOADERS = ("Iterator", "MultiDeviceIterator", "OptionalGetValue", "DatasetToSingle")
_SELECTIONS = ("StridedSlice", "Slice", "GatherV2", "Split", "SplitV", "Unpack")
# An op's input of one of these names says how to compute, and holds no data.
_PARAMETERS = frozenset(
    {"shape", "dims", "perm", "axis", "begin", "end", "strides", "size", "multiples", "paddings", "reduction_indices"}
    | {"seed", "key", "counter"}
)
_MOST_SOURCES = 64


@dataclass
class Pass:
    """This is one forward and backward pass."""

    moment: Moment
    entries: list[Executed | Called] = field(default_factory=list)
    # These came from outside the step's ops: from a loader, from NumPy, or as a slice of a whole data set.
    sources: dict[int, Any] = field(default_factory=dict)
    named: dict[str, Any] = field(default_factory=dict)  # A Keras model and its losses were given these.
    is_shared: bool = False  # Several replicas had a share of the batch each.

    @cached_property
    def by_row(self) -> list[tuple[Any, ...]]:
        """These are the sources that have a row for each example, each in its replicas' shares.

        The batch is as long as the model's input, unless the model is given only a part of it at a time.
        """
        if self.is_shared:
            found = [each for entry in self.entries if isinstance(entry, Called) for each in _per_replica(entry)]
        else:
            found = [(each,) for each in self.sources.values()]
        sizes, named = [_rows(shares[0]) for shares in found], self._named_size()
        size = named if named in sizes else next(iter(sizes), None)
        found = [shares for shares in found if _rows(shares[0]) == size]
        return [] if any(isinstance(shares[0], Dropped) for shares in found) else found

    def _named_size(self) -> int | None:
        return next(filter(None, map(_rows, self.named.values())), None)

    @property
    def size(self) -> int | None:
        if self.by_row:
            return sum(len(each) for each in self.by_row[0])
        return None if self.is_shared else self._named_size()

    def rearranged(self, rows: Sequence[int]) -> dict[int, Any]:
        """Gives by the id of each source what takes its place in a batch that is made of these rows."""
        changed: dict[int, Any] = {}
        for shares in self.by_row:
            parts = tf.split(tf.gather(_joined(shares), list(rows)), list(map(len, shares)))
            changed |= dict(zip(map(id, shares), parts, strict=True))
        return changed

    def fits(self, kept: Sequence[Any]) -> bool:
        """Says whether these tensors of an earlier batch could take the place of this one's."""
        own = [(shares[0].dtype, shares[0].ndim) for shares in self.by_row]
        return not self.is_shared and own == [(each.dtype, each.ndim) for each in kept]

    def filled_from(self, kept: Sequence[Any]) -> dict[int, Any]:
        """This is `rearranged` for a batch that is made of the rows of those."""
        pairs = zip(self.by_row, kept, strict=True)
        return {id(own): tf.gather(each, tf.range(len(own)) % len(each)) for (own,), each in pairs}

    def tensors(self) -> dict[str, Value]:
        """A source is left out if the model or a loss was given it as it is."""
        values = {name: _value(each) for name, each in self.named.items()}
        loaded = {f"loaded.{place}": TensorValue(_joined(shares)) for place, shares in enumerate(self.by_row)}
        return values | {
            name: value for name, value in loaded.items() if not any(_is_same(value, each) for each in values.values())
        }


def passes_of(entries: Sequence[Executed | Called], now: Moment) -> list[Pass]:
    """What follows a backward pass belongs to the same pass, unless a batch goes into it."""
    lineage, passes = _Lineage(), [Pass(now)]
    for entry in entries:
        current, sources = passes[-1], lineage.add(entry)
        current.entries.append(entry)
        if entry.is_in_forward_pass:
            current.sources |= sources
        if entry.ends_pass:
            current.moment = entry.ends_pass
            passes.append(Pass(now))
    joined = passes[:1]
    for each in passes[1:]:
        if each.sources or any(entry.is_in_forward_pass for entry in each.entries):
            joined.append(each)
        else:
            joined[-1].entries += each.entries
    return joined


class _Lineage:
    """It knows which sources each tensor was computed from, and whether a variable went into it."""

    def __init__(self) -> None:
        self._sources: dict[int, dict[int, Any]] = {}
        self._from_variables: set[int] = set()

    def add(self, entry: Executed | Called) -> dict[int, Any]:
        """Gives the sources behind the entry's inputs."""
        found: dict[int, Any] = {}
        for tensor in _data_inputs(entry):
            behind = self._sources.get(id(tensor))
            if len(found) < _MOST_SOURCES:
                found |= _as_source(tensor) if behind is None else behind
        is_loaded = isinstance(entry, Executed) and self._gives_batch(entry)
        has_variables = any(_is_variable(each) or id(each) in self._from_variables for each in entry.inputs)
        for output in entry.outputs or ():
            self._sources.setdefault(id(output), _as_source(output) if is_loaded else found)
            if has_variables and not is_loaded:
                self._from_variables.add(id(output))
        return {} if is_loaded else found

    def _gives_batch(self, op: Executed) -> bool:
        if op.type.startswith(_LOADERS) or (op.type.startswith("Random") and not op.is_in_forward_pass):
            return True
        if op.type not in _SELECTIONS or op.setting.in_model or op.setting.phase != "forward":
            return False
        whole = op.inputs[op.type == "Split"]
        return id(whole) not in self._from_variables and _rows(op.outputs[0]) not in (None, _rows(whole))


def _data_inputs(entry: Executed | Called) -> Iterable[Any]:
    if isinstance(entry, Called):
        return [*(entry.inputs[place] for place in entry.function.given_arguments), *_loaded_inside(entry)]
    names = [each.name for each in private.op_definition(entry.type).input_arg]
    if len(names) != len(entry.inputs):
        return list(entry.inputs)
    return [each for name, each in zip(names, entry.inputs, strict=True) if name not in _PARAMETERS]


def _loaded_inside(called: Called) -> Iterator[Any]:
    """A function may take its batch from an iterator itself."""
    for function, path in called.function.walk():
        for node in function.nodes:
            if node.op.startswith(_LOADERS):
                keys = [(*path, reference) for reference, _ in function.outputs(node)]
                yield from (called.exported[key] for key in keys if key in called.exported)
                yield from called.effects.get((function.name, node.name), ())


def _per_replica(called: Called) -> Iterator[tuple[Any, ...]]:
    """Gives the parts of each argument that a distribution strategy has shared out."""
    arguments = iter(called.inputs)
    for spec in tf.nest.flatten(called.function.graph.structured_input_signature or ()):
        if isinstance(spec, tf.TypeSpec):
            parts = tuple(itertools.islice(arguments, len(tf.nest.flatten(spec, expand_composites=True))))
            if issubclass(spec.value_type, tf.distribute.DistributedValues) and _rows(parts[0]):
                yield parts


def _joined(shares: Sequence[Any]) -> Any:
    return tf.concat(list(shares), 0) if len(shares) > 1 else shares[0]


def _as_source(tensor: Any) -> dict[int, Any]:
    return {id(tensor): tensor} if _rows(tensor) else {}


def _is_variable(tensor: Any) -> bool:
    return getattr(tensor, "dtype", None) is tf.resource


def _rows(tensor: Any) -> int | None:
    if isinstance(tensor, Dropped):
        return tensor.shape[0] if tensor.shape else None
    is_array = isinstance(tensor, np.ndarray) or (isinstance(tensor, private.EagerTensor) and has_numbers(tensor.dtype))
    return int(tensor.shape[0]) if is_array and len(tensor.shape) else None


def _value(tensor: Any) -> Value:
    return Value(as_array(tensor)) if isinstance(tensor, np.ndarray) else TensorValue(tensor)


def _is_same(one: Value, other: Value) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return one.raw is other.raw or np.array_equal(one.numpy(), other.numpy(), equal_nan=bool(one.flaws()))
