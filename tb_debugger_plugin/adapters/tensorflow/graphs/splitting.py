"""Splitting a graph that has several steps in a row, so that each runs as a call of its own."""

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from .. import private
from .annotations import TapPoint
from .function_defs import add_output, must_run, new_name
from .functions import Function


class Part(Function):
    """One step's nodes. It takes the whole function's arguments, and then the tensors that earlier parts computed."""

    def __init__(
        self, whole: Function, nodes: Sequence[Any], points: list[TapPoint], takes: list[str], gives: list[str]
    ) -> None:
        self.takes, self.gives = takes, gives
        self._whole, self._annotated = whole, points
        self._renamed = {each: f"tb_debugger_input_{place}" for place, each in enumerate(takes)}
        self._registered = private.register(definition := self._define(nodes, _dtypes(whole)))
        super().__init__(whole.atomic, definition)

    def _define(self, nodes: Sequence[Any], dtypes: Mapping[str, Any]) -> Any:
        source, own = self._whole.definition, {node.name for node in nodes}
        definition = private.FunctionDef(attr=source.attr, arg_attr=source.arg_attr, node_def=nodes)
        definition.attr.pop(private.INPUT_SHAPES, None)
        definition.signature.name = new_name(self._whole)
        definition.signature.input_arg.extend(source.signature.input_arg)
        for reference, name in self._renamed.items():
            definition.signature.input_arg.add(name=name, type=dtypes[reference].as_datatype_enum)
        for reference in self.gives:
            add_output(definition, reference, dtypes[reference].as_datatype_enum)
        for node in definition.node_def:
            node.attr.pop(private.COLOCATION, None)
            node.input[:] = [self._renamed.get(each, each) for each in node.input if each[0] != "^" or each[1:] in own]
        awaited = {
            each[1:] for node in source.node_def if node.name not in own for each in node.input if each[0] == "^"
        }
        for name in sorted(own & awaited.union(source.control_ret.values())):
            must_run(definition, name)
        return definition

    @property
    def whole(self) -> Function:
        return self._whole

    @property
    def annotated(self) -> list[TapPoint]:
        return self._annotated

    @cached_property
    def holds_many_steps(self) -> bool:
        return self.drives_steps

    @cached_property
    def references(self) -> dict[str, str]:
        own = {each.name for each in (*self.definition.node_def, *self.definition.signature.input_arg)}
        renamed = {name: self._renamed.get(each, each) for name, each in self._whole.references.items()}
        return {name: each for name, each in renamed.items() if each.partition(":")[0] in own}

    @cached_property
    def given_arguments(self) -> list[int]:
        return [*self._whole.given_arguments, *range(self._whole.input_count, self.input_count)]


def parts_of(whole: Function) -> list[Part]:
    """Return a part for each step, or none if the graph cannot be cut between its steps."""
    ends, dtypes = whole.annotations.step_ends, _dtypes(whole)
    positions, bounds = [each.position for each in ends], [0, *(each.points for each in ends), None]
    places = {node.name: bisect.bisect_left(positions, whole.position(node.name)) for node in whole.nodes}
    nodes = [[node for node in whole.nodes if places[node.name] == place] for place in range(len(ends) + 1)]
    points = [whole.annotations.points[start:stop] for start, stop in itertools.pairwise(bounds)]

    def place_of(reference: str) -> int | None:
        return places.get(reference.partition(":")[0])

    takes = []
    for place, (own, tapped) in enumerate(zip(nodes, points, strict=True)):
        used = [each for node in own for each in node.input]
        used += [whole.references.get(tensor.name, "") for point in tapped for tensor in point.tensors]
        takes.append(sorted({each for each in used if place_of(each) not in (None, place)}))
        is_backwards = any(places[each.partition(":")[0]] > place for each in takes[-1])
        if is_backwards or (whole.is_xla and any(dtypes[each] in (tf.variant, tf.resource) for each in takes[-1])):
            return []
    needed = sorted(set(whole.definition.ret.values()).union(*takes))
    gives = [[each for each in needed if place_of(each) == place] for place in range(len(nodes))]
    return [Part(whole, *each) for each in zip(nodes, points, takes, gives, strict=True)]


def run_parts(parts: Sequence[Part], args: list[Any], call: Callable[[Function, list[Any]], list[Any]]) -> list[Any]:
    """Run them in turn, and return the whole function's outputs."""
    definition = parts[0].whole.definition
    values = {argument.name: each for argument, each in zip(definition.signature.input_arg, args, strict=True)}
    for part in parts:
        values |= zip(part.gives, call(part, [*args, *map(values.__getitem__, part.takes)]), strict=True)
    return [values[definition.ret[each.name]] for each in definition.signature.output_arg]


def _dtypes(function: Function) -> dict[str, Any]:
    return dict(each for node in function.nodes for each in function.outputs(node))
