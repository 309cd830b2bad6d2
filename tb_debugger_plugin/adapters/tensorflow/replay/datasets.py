"""Following a NaN that left a `tf.data` pipeline back into the map function that computed it."""

import itertools
import time
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any

import numpy as np
import tensorflow as tf

from ....agent.contract import Agent, OriginTrace
from ....agent.faults.nonfinite.origins import TracedOp, came_through, chain_to, entering
from ....schema.catalog import user_line
from ....schema.moment import Moment
from ....tensors.dtypes import Array, real
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..graphs.annotations import OpContext
from ..graphs.functions import Function, function_of
from ..recording.records import RecordedCall
from ..values import TensorValue, flaws_of, lines_of
from .call_replay import CannotReplay
from .origin_replay import OriginReplay
from .pipelines import HasState, elements_of, mapper_of, upstream_first
from .provenance import FROM_DATASET, Provenance

_SEARCH_SECONDS = 15
_UNSEEN = "It was in the batch that tf.data gave, and running the pipeline's map functions again did not show it."
_NOT_SEARCHED = (
    "It was in the batch that tf.data gave. The pipeline was not run again to look for it, since that would run its "
    "Python twice or change its next epoch. `tb-debugger check` looks when a fault ends the run."
)
_OTHER_ELEMENT = "The pipeline was run again to find this op, so its values may be another element's than the step's."


class DatasetSearch:
    """A search of the pipelines for an element that goes bad. They run on TensorFlow's own threads, unrecorded."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        self._agent = agent
        self._iterated: IdentityMap[Any] = IdentityMap()
        patches.wrap(tf.data.Dataset, "__iter__", self._iterate)

    def _iterate(self, original: Callable[[Any], Any], dataset: Any) -> Any:
        iterator = original(dataset)
        with self._agent.error_boundary:
            if tf.executing_eagerly() and not private.is_unobserved():
                self._iterated[iterator] = dataset
        return iterator

    def traced_back(self, trace: OriginTrace, is_last_use: bool) -> OriginTrace:
        """Extend a chain that begins at an iterator. Only a pipeline's last use may change its state."""
        entry = chain_to(trace.end)[0]
        if entry.kernel != FROM_DATASET or entry.output is None:
            return trace
        batch = entry.output.numpy()
        datasets = [each for _, each in self._iterated.items() if _could_give(each, batch)][::-1]
        maps = [each for dataset in datasets for each in upstream_first(dataset) if _users_map(each)]
        guess = None
        is_data = is_left_out = False
        for stage in maps:
            try:
                for source, is_in_batch in _bad_elements(stage, batch, is_last_use):
                    if chain_to(source)[0].entered:
                        is_data |= stage is maps[0]
                    elif is_in_batch:
                        came_through(entry, "tf.data", source)
                        return trace
                    else:
                        guess = guess or source
            except HasState:
                is_left_out = True
        if guess:
            came_through(entry, "tf.data", guess)
            return trace._replace(caveat=trace.caveat or _OTHER_ELEMENT)
        if maps and not is_data:
            entry.cause = _NOT_SEARCHED if is_left_out else _UNSEEN
        return trace


def _could_give(dataset: Any, batch: Array) -> bool:
    specs = (each for each in tf.nest.flatten(dataset.element_spec) if isinstance(each, tf.TensorSpec))
    return any(spec.shape.is_compatible_with(batch.shape) for spec in specs)


def _users_map(dataset: Any) -> bool:
    """Return whether the stage maps the user's code. Keras maps functions of its own, beneath the user's `fit`."""
    concrete = private.map_function_of(dataset)
    stacks = (lines_of(op.traceback) for op in (concrete.graph.get_operations() if concrete is not None else ()))
    traced = (itertools.dropwhile(lambda line: not private.traces_stage(line), each) for each in stacks)
    return any(user_line(tuple(lines)) is not None for lines in traced)


def _bad_elements(stage: Any, batch: Array, is_last_use: bool) -> Iterator[tuple[TracedOp, bool]]:
    """Yield how the map made an element non-finite, and whether that is in the batch. Few are replayed in vain."""
    concrete = private.map_function_of(stage)
    function = function_of(private.atomic_of(concrete))
    has_given = False
    deadline = time.monotonic() + _SEARCH_SECONDS
    try:
        mapped = mapper_of(stage, is_last_use)
        for element in elements_of(private.inputs_of_dataset(stage)[0], is_last_use):
            args = [*element, *concrete.captured_inputs]
            for place, output in enumerate(mapped(element)):
                is_in_batch = bool(flaws_of(output)) and _is_in(TensorValue(output).numpy(), batch)
                if (is_in_batch or (flaws_of(output) and not has_given)) and (op := _replay(function, args, place)):
                    has_given = True
                    yield op, is_in_batch
            if time.monotonic() > deadline:
                return
    except (CannotReplay, tf.errors.OpError):
        return


def _replay(function: Function, args: list[Any], place: int) -> TracedOp | None:
    provenance = Provenance(lambda _: None, methodcaller("snapshot"))
    call = RecordedCall(function, args, [], OpContext("input"), Moment())
    output = OriginReplay(call, provenance, None, is_running=False, asks_xla=False).run_call()[place]
    flaws = flaws_of(output)
    return provenance.source_of(output) or entering(TensorValue(output), flaws, ()) if flaws else None


def _is_in(element: Array, batch: Array) -> bool:
    rows = [batch] if element.shape == batch.shape else batch if element.shape == batch.shape[1:] else []
    return any(np.allclose(real(element), real(row), rtol=1e-2, equal_nan=True) for row in rows)
