"""Reporting a call's tensors to the agent, in the order in which the call computes them."""

from collections import Counter
from functools import partial

import numpy as np
from msgspec import structs

from ....agent.contract import Agent, ModelCall, Write
from ....agent.values import Value
from ....schema.catalog import TensorInfo
from ....tensors.dtypes import Array
from ...common.layers import report_derived
from .. import stacks
from ..analysis.descriptions import TapNames
from ..tracing.taps import TapSpec
from ..values import array_like, value_of_array
from .call import Call
from .interpreter import Values

# A function does not say which model it runs, so to the agent they are all one.
TRAINING = ModelCall("jax", records_gradients=True)

_Visit = tuple[TapSpec, int]
_PINNED = ("tensor", "gradient", "loss", "gradients")
_OF_A_FORWARD_PASS = ("tensor", "derived", "weights")


class Reporter:
    """The reports of one call. A jaxpr is pure, so a stop at a tensor that is computed already is as good as any.

    After an edit the call is run again. Up to the place where it had got to, it then has the values that were shown.
    """

    def __init__(self, agent: Agent, call: Call) -> None:
        self._agent = agent
        self._call = call
        self._function = call.function
        self._pins: dict[_Visit, Values] = {}
        self._latest: _Visit | None = None
        self._resumes_at: _Visit | None = None
        self.start_over()

    @property
    def is_catching_up(self) -> bool:
        return self._resumes_at is not None

    def start_over(self) -> None:
        self._resumes_at = self._latest
        self._counts = Counter[TapSpec]()
        self._tap_names = TapNames()
        self._passes_left = self._function.passes
        self._is_pass_over = False

    def report_data(self) -> None:
        for slot in self._function.roles.data:
            if slot.name in self._function.descriptions.of_arguments and self._agent.demand.wants(slot.name):
                write = partial(self._write_argument, slot.place) if self._function.jit_options else None
                self._agent.tensor_computed(slot.name, value_of_array(self._call.arguments[slot.place]), write)

    def _write_argument(self, place: int, array: Array) -> Value:
        self._call.edit_argument(place, array)
        return value_of_array(self._call.arguments[place])

    def visit(self, spec: TapSpec, values: Values) -> Values:
        """Return the values to go on with, which are others if the user has edited them."""
        self._counts[spec] += 1
        visit = spec, self._counts[spec]
        begins_pass = self._is_pass_over and self._passes_left > 0 and spec.role in _OF_A_FORWARD_PASS
        if begins_pass:
            self._tap_names = TapNames()
            self._is_pass_over = False
        if spec.role == "gradients":
            self._passes_left -= 1
            self._is_pass_over = True
        name = self._tap_names.take(spec) if spec.info.name else ""
        if self._resumes_at:
            self._resumes_at = None if visit == self._resumes_at else self._resumes_at
            return self._pins.get(visit, values)
        if begins_pass:
            self._agent.model_called(TRAINING)
        values = list(values)
        if spec.role in _PINNED and self._agent.demand.may_pause:
            self._pins[visit] = values
        self._latest = visit
        self._report(spec, name, values)
        return values

    def _report(self, spec: TapSpec, name: str, values: Values) -> None:
        agent = self._agent
        if spec.role == "breakpoint":
            agent.break_here(stacks.beyond_here(spec.stack))
        elif spec.role == "line":
            results = dict(zip(spec.names, map(value_of_array, values), strict=False))
            agent.lines.traced_line_ran(stacks.beyond_here(spec.stack), results)
        elif spec.role == "gradients":
            self._report_gradients(spec, values)
        elif spec.derive and agent.demand.wants_derived(name):
            value = spec.derive(dict(zip(spec.names, map(value_of_array, values), strict=True)))
            report_derived(agent, structs.replace(spec.info, name=name), value, stacks.beyond_here(spec.stack))
        elif name and not spec.derive:
            if spec.role == "loss":
                agent.backward_began()
            if agent.demand.wants(name):
                self._report_tensor(spec, name, values)

    def _report_tensor(self, spec: TapSpec, name: str, values: Values) -> None:
        value = value_of_array(values[0])
        if spec.role == "loss" and (place := self._function.optimizer.scale) is not None:
            value = Value(np.asarray(value.numpy() / float(self._call.arguments[place])))
        self._describe(structs.replace(spec.info, name=name), value)
        write = partial(self._write, values, 0) if spec.role in ("tensor", "gradient") else None
        self._agent.tensor_computed(name, value, write, stacks.beyond_here(spec.stack))

    def _describe(self, info: TensorInfo, value: Value) -> None:
        """List the tensor anew if need be: an epoch's last batch is smaller, and a `while`'s calls are not foreseen."""
        listing = self._agent.listing
        known = listing.known(info.name)
        if known is None or (known.shape != value.shape and self._agent.moment.batch is None):
            listing.declare(structs.replace(known or info, dtype=value.dtype, shape=value.shape))

    def _write(self, values: Values, place: int, array: Array) -> Value:
        values[place] = array_like(values[place], array)
        self._call.note_edit()
        return value_of_array(values[place])

    def _report_gradients(self, spec: TapSpec, values: Values) -> None:
        agent = self._agent
        traced = stacks.beyond_here(spec.stack)
        names = [f"{each}.grad" for each in self._function.roles.weight_names[spec]]
        gradients: dict[str, tuple[Value, Write | None]] = {
            name: (value_of_array(values[place]), partial(self._write, values, place))
            for place, name in enumerate(names)
            if agent.demand.wants(name)
        }
        if self._passes_left:
            for name, (value, write) in gradients.items():
                agent.tensor_computed(name, value, write, traced)
        agent.backward_ended()
        if not self._passes_left:
            agent.update_began(self._function.model)
            agent.gradients_ready(gradients, traced)
