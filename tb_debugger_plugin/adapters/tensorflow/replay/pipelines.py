"""Going through a `tf.data` pipeline again, and leaving its next epoch, its variables and its Python as they were."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from .. import private
from ..graphs.functions import VARIABLE_WRITES, has_effect
from ..values import read_variable

_REMEMBERING = ("Shuffle", "Cache", "Snapshot", "RandomDataset", "Generator", "DataService")


class HasState(Exception):
    """The pipeline cannot be gone through again without changing what it gives the program."""


def upstream_first(dataset: Any) -> list[Any]:
    return [*(each for source in private.inputs_of_dataset(dataset) for each in upstream_first(source)), dataset]


def elements_of(dataset: Any, is_last_use: bool) -> Iterator[list[Any]]:
    """Yield each element's tensors, in any order. Unless it `is_last_use`, a stage with state is gone round."""
    if is_last_use or not any(map(_has_state, upstream_first(dataset))):
        return (private.tensors_of_element(dataset.element_spec, each) for each in dataset)
    if not isinstance(dataset, (*private.MAP_STAGES, *private.BATCH_STAGES, private.SelectingStage)):
        raise HasState
    elements = elements_of(private.inputs_of_dataset(dataset)[0], is_last_use)
    if isinstance(dataset, private.MAP_STAGES):
        return map(mapper_of(dataset, is_last_use), elements)
    if isinstance(dataset, private.BATCH_STAGES):
        batches = iter(lambda: list(itertools.islice(elements, private.batch_size_of(dataset))), [])
        return ([tf.stack(parts) for parts in zip(*batch, strict=True)] for batch in batches)
    return elements


def mapper_of(stage: Any, is_last_use: bool) -> Callable[[list[Any]], list[Any]]:
    """Return a map stage's function, which runs on copies of its variables, such as an augmenting layer's seed."""
    concrete = private.map_function_of(stage)
    if not is_last_use and any(map(_acts_outside, _nodes(concrete.graph.as_graph_def()))):
        raise HasState
    dtypes = [(each, private.variable_dtype(each)) for each in concrete.captured_inputs if each.dtype == tf.resource]
    copies = {id(each): private.plain_variable(read_variable(each, dtype)) for each, dtype in dtypes if dtype}

    def mapped(element: list[Any]) -> list[Any]:
        captured = [copies[id(each)].handle if id(each) in copies else each for each in concrete.captured_inputs]
        return private.call(private.atomic_of(concrete).name.decode(), [*element, *captured], len(concrete.outputs))

    return mapped


def is_repeatable(variant: Any, bodies: Iterable[Any]) -> bool:
    """Return whether a graph's loop over this dataset can run again. `bodies` are graphs that will run unwatched."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    text = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=ignore).numpy()
    inside = (node for graph in bodies for node in _nodes(graph.as_graph_def()))
    return not (
        any(map(_changes_state, _nodes(tf.compat.v1.GraphDef.FromString(text)))) or any(map(_acts_outside, inside))
    )


def _has_state(stage: Any) -> bool:
    nodes = (node for graph in private.graphs_of_dataset(stage) for node in _nodes(graph.as_graph_def()))
    return private.remembers_epochs(stage) or any(map(_changes_state, nodes))


def _nodes(graph: Any) -> list[Any]:
    """Return the ops of a `GraphDef`, and of the functions that it calls."""
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return [node for node in nodes if private.op_definition(node.op)]


def _changes_state(node: Any) -> bool:
    return node.op.startswith((*VARIABLE_WRITES, "Rng")) or _acts_outside(node)


def _acts_outside(node: Any) -> bool:
    """Return whether it changes more than variables. An op that makes a dataset counts as stateful, but seldom is."""
    if "Dataset" in node.op:
        return bool(node.op.startswith(_REMEMBERING))
    return has_effect(node) and not node.op.startswith(("LookupTableFind", "ReadFile", "_Arg", "_Retval"))
