"""This wraps a variant in a function that keeps what the variables held before, and may add up what must be finite.

Reading a variable only shares its buffer, so the cost is one copy of each variable that the step writes.
The wrapper is outside XLA, so a compiled step stays compiled.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from .. import devices, private
from ..values import read_variable
from .definitions import add_node, add_output, must_run, new_name
from .functions import Function
from .stash import Stash
from .step_numbers import StepNumbers
from .variants import Variant

BEGUN = "begun"  # The stash holds something under this key from before the variant's first op until after its last.


class Check(NamedTuple):
    """These must be finite after a call."""

    exports: Sequence[int]  # These are positions among the variant's exports.
    weights: Sequence[int]  # These are positions among the arguments.


@dataclass
class Wrapper:
    """It returns the variant's outputs and exports. With a check, the earlier `variables` and `StepNumbers` follow."""

    name: str
    outputs: int = 0
    variables: list[int] = field(default_factory=list)  # These are positions among the arguments.
    stashed: dict[str, list[int]] = field(default_factory=dict)  # The same positions, by their key in the stash.
    misses_variables: bool = False  # It writes some whose earlier values are not kept.
    bytes_to_host: int = 0  # So much of the variables is copied from accelerators at each call.
    keep_alive: list[Any] = field(default_factory=list)


def wrap(
    function: Function, variant: Variant, stash: Stash, args: Sequence[Any], check: Check | None, is_asked: bool
) -> Wrapper:
    """A variant that nothing `is_asked` of only draws seeded numbers, and is spared the copy of its variables."""
    source, definition = function.definition, private.FunctionDef()
    wrapper = Wrapper(new_name(function))
    definition.signature.name = wrapper.name
    definition.signature.input_arg.extend(source.signature.input_arg)
    for place, attributes in source.arg_attr.items():
        definition.arg_attr[place].CopyFrom(attributes)
    for name in ("_input_shapes", "_construction_context"):
        if name in source.attr:
            definition.attr[name].CopyFrom(source.attr[name])
    names = [argument.name for argument in source.signature.input_arg]
    dtypes = {place: dtype for place, each in enumerate(args) if (dtype := _variable_dtype(each)) is not None}
    written = written_variables(function, args)
    too_large = _past_the_budget(args, written)
    is_kept = check is not None or (is_asked and not too_large)
    wrapper.misses_variables = bool(written) and not is_kept
    wrapper.bytes_to_host = sum(too_large.values()) if is_kept else 0

    def read(place: int, *after: str) -> str:
        return f"{add_node(definition, 'ReadVariableOp', [names[place], *after], dtype=dtypes[place]).name}:value:0"

    before = {place: read(place) for place in (dtypes if check else written if is_kept else ())}
    for place in before:
        device = args[place].device
        if place in too_large:  # The variant waits for this copy, and can then write the variable in place.
            copy = add_node(definition, "DeepCopy", [before[place]], devices.HOST, T=dtypes[place])
            before[place] = f"{copy.name}:y:0"
        is_on_device = devices.is_accelerator(device) and place not in too_large
        wrapper.stashed.setdefault(device if is_on_device else BEGUN, []).append(place)
    kept = {key: [(before[place], dtypes[place]) for place in places] for key, places in wrapper.stashed.items()}
    on_devices = [stash.put(definition, key, tensors, key) for key, tensors in kept.items() if key != BEGUN]
    begun = stash.put(definition, BEGUN, kept.get(BEGUN, ()), devices.HOST, on_devices)

    takes = [each.type for each in source.signature.input_arg]
    gives = [each.type for each in source.signature.output_arg] + [e.dtype.as_datatype_enum for e in variant.exports]
    call = add_node(definition, "StatefulPartitionedCall", [*names, begun], Tin=takes, Tout=gives)
    call.name, call.attr["f"].func.name = private.VARIANT_CALL, variant.name
    if function.is_xla and not variant.left_xla:
        call.attr[private.XLA_ATTRIBUTE].b = True
    results = [(f"{call.name}:output:{place}", dtype) for place, dtype in enumerate(gives)]
    if check:
        wrapper.variables = list(before)
        checked = [(variant.exports[place], results[variant.outputs + place]) for place in check.exports]
        after = [(read(place, f"^{call.name}"), dtypes[place]) for place in check.weights]
        earlier = {place: (before[place], dtypes[place]) for place in before}
        numbers = StepNumbers(definition, function, args, earlier)
        total, summed = numbers.add(checked, after), {each for _, each in checked}
        awaited = [*(each for each in results if each not in summed), total]
        results += [*earlier.values(), total]
        wrapper.keep_alive.append(numbers.schedule)
    else:
        awaited = results
    for reference, dtype in results:
        add_output(definition, reference, dtype)
    # A control input on a call waits for its side effects, but not for its outputs.
    ends = [call, *(add_node(definition, "Identity", [reference], T=dtype) for reference, dtype in awaited)]
    stash.empty(definition, f"^{add_node(definition, 'NoOp', [f'^{each.name}' for each in ends]).name}")
    must_run(definition, call.name)
    wrapper.outputs = len(results)
    wrapper.keep_alive.append(private.register(definition))
    return wrapper


def written_variables(function: Function, args: Sequence[Any]) -> dict[int, int]:
    """Gives the dtype of each variable that the function may write, by its position among the arguments."""
    read_only = private.read_only_arguments(function.graph)
    dtypes = ((place, _variable_dtype(each)) for place, each in enumerate(args) if place not in read_only)
    return {place: dtype for place, dtype in dtypes if dtype is not None}


def _variable_dtype(argument: Any) -> int | None:
    dtype = private.variable_dtype(argument) if argument.dtype == tf.resource else None
    return None if dtype == tf.variant.as_datatype_enum else dtype


def _past_the_budget(args: Sequence[Any], written: dict[int, int]) -> dict[int, int]:
    """Gives the size of each variable whose copy finds no room on its accelerator. The smallest are given room."""
    with private.unobserved():
        sizes = {
            place: devices.bytes_of(read_variable(args[place], dtype))
            for place, dtype in written.items()
            if devices.is_accelerator(args[place].device)
        }
    used: Counter[str] = Counter()
    past = {}
    for place in sorted(sizes, key=sizes.__getitem__):
        used[args[place].device] += sizes[place]
        if used[args[place].device] > devices.VARIABLE_BYTES:
            past[place] = sizes[place]
    return past
