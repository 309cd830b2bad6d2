"""Adding nodes and outputs to a `FunctionDef`."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .. import private
from .functions import Function

OWN_NODES = "tb_debugger/"  # The name of every node that the debugger adds begins so.
_NUMBERS = itertools.count()


def new_name(function: Function) -> str:
    return f"{function.name}{private.VARIANT_SUFFIX}{next(_NUMBERS)}"


def add_node(definition: Any, op: str, inputs: Sequence[str], device: str = "", **types: int | Sequence[int]) -> Any:
    name = f"{OWN_NODES}{op}_{len(definition.node_def)}"
    node = definition.node_def.add(name=name, op=op, input=inputs, device=device)
    for attribute, value in types.items():
        if isinstance(value, int):
            node.attr[attribute].type = value
        else:
            node.attr[attribute].list.SetInParent()
            node.attr[attribute].list.type.extend(value)
    return node


def add_op(definition: Any, op: str, inputs: Sequence[str], device: str = "", **types: int) -> str:
    """Add a node that has one output, and return the reference to that."""
    node = add_node(definition, op, inputs, device, **types)
    declared = private.op_definition(op)
    if count := declared.input_arg[0].number_attr:
        node.attr[count].i = len(inputs)
    return f"{node.name}:{declared.output_arg[0].name}:0"


def add_constant(definition: Any, value: object, dtype: Any, device: str = "") -> str:
    """Add a constant, and return the reference to it."""
    node = add_node(definition, "Const", [], device, dtype=dtype.as_datatype_enum)
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    return f"{node.name}:output:0"


def reduce_all(definition: Any, op: str, reference: str, dtype: int) -> str:
    """Add a `Sum` or an `All` over a tensor of any rank, and return the reference to it."""
    flat = add_op(definition, "Reshape", [reference, add_constant(definition, [-1], tf.int32)], T=dtype)
    inputs = [flat, add_constant(definition, 0, tf.int32)]
    return add_op(definition, op, inputs) if op == "All" else add_op(definition, op, inputs, T=dtype)


def add_output(definition: Any, reference: str, dtype: int) -> None:
    name = f"tb_debugger_output_{len(definition.signature.output_arg)}"
    definition.signature.output_arg.add(name=name, type=dtype)
    definition.ret[name] = reference


def must_run(definition: Any, node: str) -> None:
    name = f"tb_debugger_effect_{len(definition.signature.control_output)}"
    definition.signature.is_stateful = True
    definition.signature.control_output.append(name)
    definition.control_ret[name] = node
