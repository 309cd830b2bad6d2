"""This runs a compiled function one node at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from .. import private
from ..values import has_numbers
from .annotations import Setting
from .definitions import add_output, must_run, new_name
from .functions import BRANCHES, CALLS, DATASET_LOOPS, LOOPS, Function, Key


class Interpreter(ABC):
    """It carries out the control flow. A subclass says how a function is called and how an op is run."""

    @abstractmethod
    def call(self, function: Function, args: list[Any], path: Key | None, setting: Setting) -> list[Any]:
        """`path` is None inside a loop or a conditional."""

    @abstractmethod
    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        """For every node that calls no function."""

    def computed(self, function: Function, reference: str, tensor: Any, path: Key | None) -> None:  # noqa: B027
        """A subclass may look at each argument and result here, before it is let go."""

    def step_through(self, function: Function, args: list[Any], path: Key | None, outer: Setting) -> list[Any]:
        """Gives the function's outputs. Any other tensor is let go after its last use."""
        signature, uses_left = function.definition.signature, function.uses.copy()
        values: dict[str, Any] = {}

        def keep(references: Iterable[str], tensors: list[Any]) -> None:
            for reference, tensor in zip(references, tensors, strict=False):
                self.computed(function, reference, tensor, path)
                if uses_left[reference]:
                    values[reference] = tensor

        def use(reference: str) -> Any:
            uses_left[reference] -= 1
            return values[reference] if uses_left[reference] else values.pop(reference)

        keep((argument.name for argument in signature.input_arg), args)
        for node in function.run_order:
            inputs = [use(each) for each in node.input if not each.startswith("^")]
            references = (reference for reference, _ in function.outputs(node))
            keep(references, self._evaluate(function, node, inputs, path, function.setting(node, outer)))
        return [values[function.definition.ret[each.name]] for each in signature.output_arg]

    def _evaluate(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        callees = function.callees(node)
        if node.op in ("Identity", "IdentityN", "NoOp"):
            return inputs
        if node.op in CALLS:
            return self.call(callees[0], inputs, None if path is None else (*path, node.name), setting)
        if node.op in BRANCHES:
            chosen = int(inputs[0]) if node.op.endswith("Case") else int(not _is_true(inputs[0]))
            return self.call(callees[chosen if 0 <= chosen < len(callees) else -1], inputs[1:], None, setting)
        if node.op in DATASET_LOOPS:
            if isinstance(inputs[0], Iterator) or "scan_body" in callees[0].name:
                return self._loop_over_dataset(callees[0], node, inputs, setting)
            return self.run_node(function, node, inputs, path, setting)
        if node.op in LOOPS:
            while _is_true(self.call(callees[0], inputs, None, setting)[0]):
                results = self.call(callees[1], inputs, None, setting)
                # A handle goes round unchanged, and only the original is known as a variable's.
                inputs = [old if old.dtype == tf.resource else new for old, new in zip(inputs, results, strict=True)]
            return inputs
        return self.run_node(function, node, inputs, path, setting)

    def _loop_over_dataset(self, body: Function, node: Any, inputs: list[Any], setting: Setting) -> list[Any]:
        """A generator stands in for each dataset between the loop's three ops."""
        kept = len(node.attr["Tstate"].list.type) if "Tstate" in node.attr else 0
        elements, state, captured = inputs[0], inputs[1 : 1 + kept], inputs[1 + kept :]
        if not isinstance(elements, Iterator):
            arguments = body.definition.signature.input_arg
            elements = _elements(elements, [each.type for each in arguments[kept : len(arguments) - len(captured)]])

        def run(element: list[Any]) -> list[Any]:
            results = self.call(body, [*state, *element, *captured], None, setting)
            state[:] = results[:kept]
            return results[kept:]

        if node.op == "ScanDataset":
            return [map(run, elements)]
        if node.op == "TakeWhileDataset":
            return [itertools.takewhile(lambda element: _is_true(run(element)[0]), elements)]
        for element in elements:
            run(element)
        return state


def _elements(dataset: Any, dtypes: list[int]) -> Iterator[list[Any]]:
    kinds = {
        "output_types": [tf.as_dtype(each) for each in dtypes],
        "output_shapes": [tf.TensorShape(None)] * len(dtypes),
    }
    iterator = tf.raw_ops.AnonymousIteratorV3(**kinds)
    tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)
    while True:
        try:
            yield list(tf.raw_ops.IteratorGetNext(iterator=iterator, **kinds))
        except tf.errors.OutOfRangeError:
            return


def _is_true(tensor: Any) -> bool:
    return bool(tensor.numpy() if tensor.shape.rank == 0 else tensor.shape.num_elements())


def run_alone(function: Function, node: Any, inputs: Sequence[Any], xla: bool = False) -> list[Any]:
    outputs = function.outputs(node)
    if node.op == "Const" and has_numbers(outputs[0][1]):
        return [tf.constant(tf.make_ndarray(node.attr["value"].tensor), outputs[0][1])]
    attributes = None if xla else _eager_attributes(node)
    if attributes is not None:
        return private.run_op(node.op, inputs, attributes, len(outputs))
    key = node.name, xla
    if key not in function.lone_nodes:
        definition = private.FunctionDef()
        definition.signature.name = new_name(function)
        alone = definition.node_def.add()
        alone.CopyFrom(node)
        alone.attr.pop("_class", None)
        alone.input[:] = [f"tb_debugger_input_{place}" for place in range(len(inputs))]
        for name, tensor in zip(alone.input, inputs, strict=True):
            definition.signature.input_arg.add(name=name, type=tensor.dtype.as_datatype_enum)
        for reference, dtype in outputs:
            add_output(definition, reference, dtype.as_datatype_enum)
        must_run(definition, node.name)
        if xla:
            definition.attr[private.XLA_ATTRIBUTE].b = True
        function.lone_nodes[key] = private.register(definition)
    return private.call(function.lone_nodes[key].name.decode(), inputs, len(outputs))


def _eager_attributes(node: Any) -> list[Any] | None:
    """None if the node has one that eager execution does not take."""
    flat: list[Any] = []
    for declared in private.op_definition(node.op).attr:
        value = node.attr.get(declared.name, declared.default_value)
        kind = declared.type.removeprefix("list(").removesuffix(")")
        field = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type", "shape": "shape"}.get(kind)
        if field is None:
            return None
        is_list = kind != declared.type
        items = list(getattr(value.list, field)) if is_list else [getattr(value, field)]
        if kind == "shape":
            items = [None if each.unknown_rank else [dim.size for dim in each.dim] for each in items]
        flat += [declared.name, items if is_list else items[0]]
    return flat
