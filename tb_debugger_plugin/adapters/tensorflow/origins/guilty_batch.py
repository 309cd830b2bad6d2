"""This gives the batch of the pass that went wrong, and names the rows of it that are behind the fault."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, Batch
from ....agent.faults import examples
from ....agent.faults.examples import Blame
from ....agent.values import Value
from ....schema.catalog import LABELS
from ....schema.origin import Examples
from ....tensors.dtypes import Array
from ...common.identity import IdentityMap
from .. import private
from ..restoring import GLOBAL_GENERATOR
from .earlier_state import seeds_of
from .entries import Called
from .journal import Journal
from .passes import Pass, passes_of

_NO_INDICES = "only Keras's `fit` on arrays shows where a row came from"


class Batches:
    """It reads the journal only after a fault, so a healthy step pays nothing for it."""

    def __init__(self, agent: Agent, journal: Journal, handle_names: IdentityMap[str]) -> None:
        self.seeds: dict[int, Array] = {}  # The latest guilty pass began with these, by the id of their handle.
        self.is_shared = False  # The strategy that ran last has several replicas in this process.
        self._agent, self._journal, self._handle_names = agent, journal, handle_names

    def pass_with(self, entry: object, named: Mapping[Called, Mapping[str, Any]]) -> Pass:
        """Gives the entry's pass, or else the last. `named` has the inputs and labels that replays have met."""
        passes = passes_of(self._journal.unbroken(), self._agent.moment)
        found = next((each for each in passes if entry in each.entries), passes[-1])
        found.named, found.is_shared = self._journal.given.at(found.moment), self.is_shared
        self._journal.guilty_from = self._journal.entries.index(found.entries[0]) if found.entries else None
        for called in found.entries:
            if isinstance(called, Called) and called.moment.batch == found.moment.batch:
                found.named |= named.get(called, {})
        return found

    def of_open_pass(self) -> Batch | None:
        """An error after a backward pass may have come from loading the next batch, so that pass's is not given."""
        entries = self._journal.current_step()
        begun = itertools.takewhile(lambda each: not each.ends_pass, reversed(entries))
        is_open = any(each.is_in_forward_pass for each in begun)
        return self.batch_of(self.pass_with(None, {})) if is_open and self._agent.moment.batch is None else None

    def batch_of(self, guilty: Pass) -> Batch | None:
        self.seeds = seeds_of(guilty.entries)
        names = {id(handle): name for handle, name in self._handle_names.items()}
        generators = {f"tensorflow/{names[key]}": seed for key, seed in self.seeds.items() if key in names}
        if (shared := private.global_generator()) and id(shared.state.handle) in self.seeds:
            generators[GLOBAL_GENERATOR] = self.seeds[id(shared.state.handle)]
        tensors = guilty.tensors()
        return Batch(tensors, guilty.moment, generators) if tensors else None

    def examples_of(self, guilty: Pass, batch: Batch | None, blame: Callable[[int], Blame]) -> Examples:
        """`blame` is given the number of rows."""
        if batch is None or not (size := guilty.size):
            return examples.unknown("the rows of this step's batch were not seen")
        if any(map(_has_uneven_rows, guilty.entries)):
            return examples.unknown("the rows of a sparse or ragged batch are not followed")
        by_row = {name: each for name, each in batch.tensors.items() if each.shape[:1] == (size,)}
        labels = [name for name in by_row if name.startswith(LABELS)]
        inputs = {name: each for name, each in by_row.items() if name not in labels}
        return examples.described(
            blame(size),
            None,
            _NO_INDICES,
            part=guilty.moment.part,
            parts=self._agent.moment.part + 1,
            tensor=_most_telling(inputs or by_row),
            labels=labels[0] if labels else "",
        )


def _most_telling(tensors: Mapping[str, Value]) -> str:
    """That is one with a NaN or an Inf of its own, or else the first."""
    return next((name for name, each in tensors.items() if each.flaws()), next(iter(tensors), ""))


def _has_uneven_rows(entry: object) -> bool:
    if not isinstance(entry, Called):
        return str(getattr(entry, "type", "")).startswith(("Ragged", "SparseTensorDense", "SparseToDense"))
    specs = tf.nest.flatten(entry.function.graph.structured_input_signature or ())
    return any(isinstance(each, tf.SparseTensorSpec | tf.RaggedTensorSpec) for each in specs)
