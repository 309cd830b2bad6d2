"""Running a compiled function one node at a time."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .. import private
from ..values import has_numbers
from .annotations import PLAIN, OpContext
from .function_defs import add_output, must_run, new_name
from .functions import BRANCHES, CALLS, DATASET_LOOPS, LOOPS, Function, Key

# For each function, one-node functions by the node's name and their use of XLA.
_lone_nodes: weakref.WeakKeyDictionary[Function, dict[tuple[str, bool], Any]] = weakref.WeakKeyDictionary()


class Scope(NamedTuple):
    """Where a function or a node is, within the outermost call."""

    context: OpContext = PLAIN
    path: Key = ()
    in_control_flow: bool = False  # Nothing in a loop or a conditional can be exported.
    in_loop: bool = False
    in_xla: bool = False

    def within(self, function: Function) -> "Scope":
        return self._replace(in_xla=self.in_xla or function.is_xla)

    def beneath(self, node: Any) -> "Scope":
        in_control_flow = self.in_control_flow or node.op not in CALLS
        in_loop = self.in_loop or node.op in LOOPS
        return self._replace(path=(*self.path, node.name), in_control_flow=in_control_flow, in_loop=in_loop)

    def keys(self, function: Function, node: Any) -> list[Key]:
        return [(*self.path, reference) for reference, _ in function.outputs(node)]


class Interpreter:
    """The control flow of a function, carried out in Python. A subclass may change how calls and ops run."""

    def run_node(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        """Run a node that calls no function."""
        return run_alone(function, node, inputs)

    def computed(self, function: Function, reference: str, tensor: Any, scope: Scope) -> None:
        """Look at an argument or a result, before it is let go."""

    def plan(self, function: Function, scope: Scope) -> tuple[list[Any], Counter[str]]:
        """Return the nodes to run, and how often each tensor is used. An output that is left out will be None."""
        return function.run_order, function.uses

    def call(self, function: Function, args: list[Any], scope: Scope) -> list[Any]:
        """Step through the function, and return its outputs. Any other tensor is let go after its last use."""
        scope = scope.within(function)
        signature = function.definition.signature
        nodes, uses = self.plan(function, scope)
        uses_left = uses.copy()
        values: dict[str, Any] = {}

        def keep(references: Iterable[str], tensors: list[Any]) -> None:
            for reference, tensor in zip(references, tensors, strict=False):
                self.computed(function, reference, tensor, scope)
                if uses_left[reference]:
                    values[reference] = tensor

        def use(reference: str) -> Any:
            uses_left[reference] -= 1
            return values[reference] if uses_left[reference] else values.pop(reference)

        keep((argument.name for argument in signature.input_arg), args)
        for node in nodes:
            inputs = [use(each) for each in node.input if not each.startswith("^")]
            references = (reference for reference, _ in function.outputs(node))
            at_node = scope._replace(context=function.context(node, scope.context))
            keep(references, self.evaluate(function, node, inputs, at_node))
        return [values.get(function.definition.ret[each.name]) for each in signature.output_arg]

    def evaluate(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        if node.op in ("Identity", "IdentityN", "NoOp"):
            return inputs
        if not (callees := function.callees(node)):
            return self.run_node(function, node, inputs, scope)
        inner = scope.beneath(node)
        if node.op in CALLS:
            return self.call(callees[0], inputs, inner)
        if node.op in BRANCHES:
            chosen = int(inputs[0]) if node.op.endswith("Case") else int(not _is_true(inputs[0]))
            return self.call(callees[chosen if 0 <= chosen < len(callees) else -1], inputs[1:], inner)
        if node.op in DATASET_LOOPS:
            if isinstance(inputs[0], Iterator) or private.LOOP_BODY in callees[0].name:
                return self._loop_over_dataset(callees[0], node, inputs, inner)
            return self.run_node(function, node, inputs, scope)
        while _is_true(self.call(callees[0], inputs, inner)[0]):
            results = self.call(callees[1], inputs, inner)
            # A handle goes round unchanged, and only the original is known as a variable's.
            inputs = [old if old.dtype == tf.resource else new for old, new in zip(inputs, results, strict=True)]
        return inputs

    def _loop_over_dataset(self, body: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        """Run one of the three ops of a loop over a dataset. A generator stands in for each dataset between them."""
        kept = len(node.attr["Tstate"].list.type) if "Tstate" in node.attr else 0
        elements, state, captured = inputs[0], inputs[1 : 1 + kept], inputs[1 + kept :]
        if not isinstance(elements, Iterator):
            arguments = body.definition.signature.input_arg
            elements = _elements(elements, [each.type for each in arguments[kept : len(arguments) - len(captured)]])

        def run(element: list[Any]) -> list[Any]:
            results = self.call(body, [*state, *element, *captured], scope)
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
    kinds = {"output_types": list(map(tf.as_dtype, dtypes)), "output_shapes": [tf.TensorShape(None)] * len(dtypes)}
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
    attributes = None if xla else eager_attributes(node)
    if attributes is not None:
        return private.run_op(node.op, inputs, attributes, len(outputs))
    key = node.name, xla
    known = _lone_nodes.setdefault(function, {})
    if key not in known:
        definition = private.FunctionDef()
        definition.signature.name = new_name(function)
        alone = definition.node_def.add()
        alone.CopyFrom(node)
        alone.attr.pop(private.COLOCATION, None)
        alone.input[:] = [f"tb_debugger_input_{place}" for place in range(len(inputs))]
        for name, tensor in zip(alone.input, inputs, strict=True):
            definition.signature.input_arg.add(name=name, type=tensor.dtype.as_datatype_enum)
        for reference, dtype in outputs:
            add_output(definition, reference, dtype.as_datatype_enum)
        must_run(definition, node.name)
        if xla:
            definition.attr[private.XLA_ATTRIBUTE].b = True
        known[key] = private.register(definition)
    return private.call(known[key].name.decode(), inputs, len(outputs))


def eager_attributes(node: Any) -> list[Any] | None:
    """Return the node's attributes as eager execution takes them, or None if it has one that it does not take."""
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
