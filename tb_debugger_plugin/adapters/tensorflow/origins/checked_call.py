"""This wraps a function for Run until NaN, so that it also returns what its variables held, and one sum.

Reading a variable only shares its buffer, so the cost is one copy of each variable that the step writes.
The wrapper is outside XLA, so a compiled step stays compiled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from .. import private
from ..graphs.annotations import TapPoint
from ..graphs.functions import Function, is_unrepeatable
from ..graphs.variants import Export, Variant, add_node, add_output, must_run, new_name

_FLOAT = tf.float32.as_datatype_enum


@dataclass(frozen=True)
class CheckedCall:
    """It returns the variant's outputs and exports, the earlier value of each of `variables`, and the sum."""

    name: str
    variables: list[int]  # Positions among the arguments.
    keep_alive: Any


def is_checked(point: TapPoint | None) -> bool:
    if point is None:
        return False
    return point.role in ("update", "gradients") or (point.role == "tensor" and point.slots[0].info.kind == "loss")


def unrepeatable_outputs(function: Function) -> Iterator[Export]:
    """Random draws, batches and the results of collective ops, which a replay takes as they were."""
    for node in filter(is_unrepeatable, function.nodes):
        for reference, dtype in function.outputs(node):
            if dtype != tf.resource:
                yield Export((reference,), dtype)


def wrap_for_check(function: Function, variant: Variant, args: Sequence[Any], weights: Sequence[int]) -> CheckedCall:
    """`weights` are the positions of the arguments that must be finite afterwards."""
    source, definition = function.definition, private.FunctionDef()
    definition.signature.name = new_name(function)
    definition.signature.input_arg.extend(source.signature.input_arg)
    for place, attributes in source.arg_attr.items():
        definition.arg_attr[place].CopyFrom(attributes)
    for name in ("_input_shapes", "_construction_context"):
        if name in source.attr:
            definition.attr[name].CopyFrom(source.attr[name])
    names = [argument.name for argument in source.signature.input_arg]
    dtypes = {place: dtype for place, each in enumerate(args) if (dtype := _variable_dtype(each)) is not None}

    def read(place: int, *after: str) -> Any:
        return add_node(definition, "ReadVariableOp", [names[place], *after], dtype=dtypes[place])

    before = [read(place) for place in dtypes]
    types = [each.type for each in source.signature.output_arg] + [e.dtype.as_datatype_enum for e in variant.exports]
    inputs = names + [f"^{node.name}" for node in before]
    call = add_node(
        definition, "StatefulPartitionedCall", inputs, Tin=[a.type for a in source.signature.input_arg], Tout=types
    )
    call.attr["f"].func.name = variant.name
    if function.is_xla and not variant.left_xla:
        call.attr[private.XLA_ATTRIBUTE].b = True
    must_run(definition, call.name)
    for place, dtype in enumerate(types):
        add_output(definition, f"{call.name}:output:{place}", dtype)
    for node, dtype in zip(before, dtypes.values(), strict=True):
        add_output(definition, f"{node.name}:value:0", dtype)
    checked = {
        export.key: (f"{call.name}:output:{variant.outputs + place}", export.dtype)
        for place, export in enumerate(variant.exports)
        if is_checked(export.point) or export.is_unused_loss
    }
    after = [(f"{read(place, f'^{call.name}').name}:value:0", tf.as_dtype(dtypes[place])) for place in weights]
    add_output(definition, _total(definition, [*checked.values(), *after]), _FLOAT)
    return CheckedCall(definition.signature.name, list(dtypes), private.register(definition))


def _variable_dtype(argument: Any) -> int | None:
    dtype = private.variable_dtype(argument) if argument.dtype == tf.resource else None
    return None if dtype == tf.variant.as_datatype_enum else dtype


def _total(definition: Any, tensors: list[tuple[str, Any]]) -> str:
    """Of the squares, which is one op for any rank. An overflow of it costs only a closer look."""
    zero = add_node(definition, "Const", [], dtype=_FLOAT)
    zero.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0, tf.float32))
    sums = [f"{zero.name}:output:0"]
    for reference, dtype in tensors:
        if not (dtype.is_floating or dtype.is_complex):
            continue
        if dtype != tf.float32:
            cast = add_node(definition, "Cast", [reference], SrcT=dtype.as_datatype_enum, DstT=_FLOAT)
            reference = f"{cast.name}:y:0"
        total = add_node(definition, "L2Loss", [reference], T=_FLOAT)
        sums.append(f"{total.name}:output:0")
    node = add_node(definition, "AddN", sums, T=_FLOAT)
    node.attr["N"].i = len(sums)
    return f"{node.name}:sum:0"
