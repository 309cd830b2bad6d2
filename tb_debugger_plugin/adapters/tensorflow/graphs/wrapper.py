"""Wrapping a variant in a function that keeps what the variables held before, and may add up what must be finite.

Reading a variable only shares its buffer, so the cost is one copy of each variable that the step writes.
The wrapper is outside XLA, so a compiled step stays compiled.
"""

import threading
from collections import Counter
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .. import devices, private
from ..values import read_variable
from .function_defs import add_node, add_op, add_output, must_run, new_name
from .functions import Function
from .interpreter import Scope
from .staging import Staging
from .step_numbers import StepNumbers
from .variants import Rewrite, VariantSpec

BEGUN = "begun"  # Something is staged under this key from before the variant's first op until after its last.


class Checks(NamedTuple):
    """The variables that are looked at after a call, by their positions among its arguments."""

    weights: Sequence[int] = ()  # The call updates these.
    others: Sequence[int] = ()  # It writes these too, as it does a batch norm's statistics.
    is_by_hand: bool = False  # It applies its gradients itself, though the program has an optimizer.


class Wrapper:
    """What runs in the function's place. It returns the variant's results, and with a check `variables` and numbers."""

    def __init__(
        self, function: Function, spec: VariantSpec, args: Sequence[Any], checks: Checks | None, is_asked: bool
    ) -> None:
        """With `checks` it also checks the losses and the gradients or, if there are none, the models' outputs.

        A variant that nothing `is_asked` of only draws seeded numbers, and is spared the copy of its variables.
        """
        self.function = function
        self.staging = Staging()
        rewrite = Rewrite(function, spec, self.staging, Scope())
        self.judges_outputs = bool(checks and function.has_outputs and not function.differentiates)
        self.variant = (rewrite.judging_outputs() if self.judges_outputs else rewrite).run()
        self.has_taps = spec.tap is not None
        self.checks = checks is not None
        self.weights, self.others, self.is_by_hand = checks or Checks()
        exports = self.variant.exports
        self.keys = [each.key for each in exports]
        self.checked = [each.key for each in exports if each.is_checked]
        self.losses = list({each.key: each for each in exports if each.point and each.is_loss})
        self.gradients = [each.key for each in exports if each.is_checked and not each.is_loss]
        whole = (each for each in exports if not each.first_rows)
        self.named = {each.name: each.key for each in whole if each.point and each.point.role == "tensor"}
        self._dtypes = {place: dtype for place, each in enumerate(args) if (dtype := _variable_dtype(each)) is not None}
        written = written_variables(function, args)
        too_large = _past_the_budget(args, written)
        is_kept = self.checks or (is_asked and not too_large)
        # The positions of the variables whose earlier values are kept, and the same by their key in the staging.
        self.variables = list(self._dtypes if self.checks else written if is_kept else ())
        self.staged: dict[str, list[int]] = {}
        self.misses_variables = bool(written) and not is_kept
        self.bytes_to_host = sum(too_large.values()) if is_kept else 0  # Copied from accelerators at each call.
        self._name = new_name(function)
        self._keep_alive: list[Any] = []
        self._outputs = self._define(args, too_large)
        self._running = 0
        self._lock = threading.Lock()
        self._is_shared = False  # Two threads have been in it at once, so what is staged may be the other one's.

    def _define(self, args: Sequence[Any], too_large: Container[int]) -> int:
        """Register the wrapper's definition, and return the number of its outputs."""
        source, staging = self.function.definition, self.staging
        definition = private.FunctionDef(arg_attr=source.arg_attr)
        definition.signature.name = self._name
        definition.signature.input_arg.extend(source.signature.input_arg)
        for key in private.CALLERS_ATTRIBUTES & set(source.attr):
            definition.attr[key].CopyFrom(source.attr[key])
        names = [argument.name for argument in source.signature.input_arg]

        def read(place: int, *after: str) -> tuple[str, int]:
            dtype = self._dtypes[place]
            return add_op(definition, "ReadVariableOp", [names[place], *after], dtype=dtype), dtype

        before = {place: read(place) for place in self.variables}
        for place, (reference, dtype) in before.items():
            if place in too_large:  # The variant waits for this copy, and can then write the variable in place.
                before[place] = add_op(definition, "DeepCopy", [reference], devices.HOST, T=dtype), dtype
            is_on_device = devices.is_accelerator(args[place].device) and place not in too_large
            self.staged.setdefault(args[place].device if is_on_device else BEGUN, []).append(place)
        kept = {key: [before[place] for place in places] for key, places in self.staged.items()}
        on_devices = [staging.put(definition, key, tensors, key) for key, tensors in kept.items() if key != BEGUN]
        begun = staging.put(definition, BEGUN, kept.get(BEGUN, ()), devices.HOST, on_devices)

        takes = [each.type for each in source.signature.input_arg]
        gives = [each.type for each in source.signature.output_arg]
        gives += [each.dtype.as_datatype_enum for each in self.variant.exports]
        call = add_node(definition, "StatefulPartitionedCall", [*names, begun], Tin=takes, Tout=gives)
        call.name = private.VARIANT_CALL
        call.attr["f"].func.name = self.variant.name
        if self.function.is_xla and not self.variant.left_xla:
            call.attr[private.XLA_ATTRIBUTE].b = True
        awaited = results = [(f"{call.name}:output:{place}", dtype) for place, dtype in enumerate(gives)]
        if self.checks:
            exports = zip(self.variant.exports, results[self.function.output_count :], strict=True)
            checked = [(export, result) for export, result in exports if export.is_checked]
            numbers = StepNumbers(definition, self.function, args, before)
            after = ([read(place, f"^{call.name}") for place in each] for each in (self.weights, self.others))
            total = numbers.add(checked, *after)
            self._keep_alive.append(numbers.schedule)
            summed = {each for _, each in checked}
            awaited = [*(each for each in results if each not in summed), total]
            results = [*results, *before.values(), total]
        for reference, dtype in results:
            add_output(definition, reference, dtype)
        # A control input on a call waits for its side effects, but not for its outputs.
        ends = [call, *(add_node(definition, "Identity", [reference], T=dtype) for reference, dtype in awaited)]
        staging.empty(definition, f"^{add_node(definition, 'NoOp', [f'^{each.name}' for each in ends]).name}")
        must_run(definition, call.name)
        self._keep_alive.append(private.register(definition))
        return len(results)

    def call(self, args: list[Any]) -> list[Any]:
        with self._lock:
            self._is_shared |= self._running > 0
            self._running += 1
        try:
            return private.call_as(self.function.atomic, self._name, args, self._outputs)
        finally:
            with self._lock:
                self._running -= 1

    def take_staged(self) -> dict[Hashable, list[list[Any]]] | None:
        """Take what a failed call has put aside, or return None if that could be another thread's."""
        with self._lock:
            return None if self._is_shared or self._running else self.staging.take()


def written_variables(function: Function, args: Sequence[Any]) -> dict[int, int]:
    """Return the dtype of each variable that the function may write, by its position among the arguments."""
    read_only = set(private.read_only_arguments(function.graph))
    dtypes = ((place, _variable_dtype(each)) for place, each in enumerate(args) if place not in read_only)
    return {place: dtype for place, dtype in dtypes if dtype is not None}


def _variable_dtype(argument: Any) -> int | None:
    dtype = private.variable_dtype(argument) if argument.dtype == tf.resource else None
    return None if dtype == tf.variant.as_datatype_enum else dtype


def _past_the_budget(args: Sequence[Any], written: dict[int, int]) -> dict[int, int]:
    """Return the size of each variable whose copy finds no room on its accelerator. The smallest are given room."""
    on_devices = (place for place in written if devices.is_accelerator(args[place].device))
    sizes = {place: devices.bytes_of(read_variable(args[place], written[place])) for place in on_devices}
    used: Counter[str] = Counter()
    past = {}
    for place in sorted(sizes, key=sizes.__getitem__):
        used[args[place].device] += sizes[place]
        if used[args[place].device] > devices.VARIABLE_BYTES:
            past[place] = sizes[place]
    return past
