"""This tells the agent of a call's tensors, in the order in which the call computes them."""

from collections import Counter
from functools import partial

import numpy as np
from msgspec import structs

from ....agent.contract import Agent, ModelCall, Write
from ....agent.values import Value
from ....schema.catalog import TensorInfo
from ....tensors.dtypes import Array
from ...common.layers import report_derived
from .. import lines
from ..analysis.listing import Namer
from ..tracing.taps import Point
from ..values import array_like, value_of_array
from .call import Call
from .walker import Values

# A function does not say which model it runs, so to the agent they are all one.
TRAINING = ModelCall("jax", records_gradients=True)

_Turn = tuple[Point, int]
_PINNED = ("tensor", "gradient", "loss", "gradients")
_OF_A_FORWARD_PASS = ("tensor", "derived", "weights")


class Teller:
    """A jaxpr has no side effects, so a stop at a tensor that is computed already is as good as one made in time.

    After an edit the call is run again. Up to the place where it had got to, it then has the values that were shown.
    """

    def __init__(self, agent: Agent, call: Call) -> None:
        self._agent, self._call, self._program = agent, call, call.program
        self._pins: dict[_Turn, Values] = {}
        self._latest: _Turn | None = None
        self._resumes_at: _Turn | None = None
        self.start_over()

    @property
    def is_catching_up(self) -> bool:
        return self._resumes_at is not None

    def start_over(self) -> None:
        self._resumes_at = self._latest
        self._counts, self._namer = Counter[Point](), Namer()
        self._passes_left, self._is_pass_over = self._program.passes, False

    def tell_data(self) -> None:
        call, agent = self._call, self._agent
        for slot in self._program.layout.data:
            if slot.name in self._program.listing.of_arguments and agent.demand.wants(slot.name):
                write = partial(self._write_argument, slot.place) if call.program.compilation else None
                agent.tensor_computed(slot.name, self._argument(slot.place), write)

    def _argument(self, place: int) -> Value:
        return value_of_array(self._call.arguments[place])

    def _write_argument(self, place: int, array: Array) -> Value:
        self._call.set_argument(place, array)
        return self._argument(place)

    def meet(self, point: Point, values: Values) -> Values:
        """Gives the values to go on with, which are others if the user has edited them."""
        self._counts[point] += 1
        turn = point, self._counts[point]
        begins_pass = self._is_pass_over and self._passes_left > 0 and point.role in _OF_A_FORWARD_PASS
        if begins_pass:
            self._namer, self._is_pass_over = Namer(), False
        if point.role == "gradients":
            self._passes_left, self._is_pass_over = self._passes_left - 1, True
        name = self._namer.name(point) if point.info.name else ""
        if self._resumes_at:
            self._resumes_at = None if turn == self._resumes_at else self._resumes_at
            return self._pins.get(turn, values)
        if begins_pass:
            self._agent.model_called(TRAINING)
        values = list(values)
        if point.role in _PINNED and self._agent.demand.may_pause:
            self._pins[turn] = values
        self._latest = turn
        self._tell(point, name, values)
        return values

    def _tell(self, point: Point, name: str, values: Values) -> None:
        agent = self._agent
        if point.role == "breakpoint":
            agent.break_here(lines.beyond_here(point.stack))
        elif point.role == "line":
            agent.lines.traced_line_ran(
                lines.beyond_here(point.stack), dict(zip(point.names, map(value_of_array, values), strict=False))
            )
        elif point.role == "gradients":
            self._tell_gradients(point, values)
        elif point.derive and agent.demand.wants_derived(name):
            value = point.derive(dict(zip(point.names, map(value_of_array, values), strict=True)))
            report_derived(agent, structs.replace(point.info, name=name), value, lines.beyond_here(point.stack))
        elif name and not point.derive:
            if point.role == "loss":
                agent.backward_began()
            if agent.demand.wants(name):
                self._tell_tensor(point, name, values)

    def _tell_tensor(self, point: Point, name: str, values: Values) -> None:
        value = value_of_array(values[0])
        if point.role == "loss" and (place := self._program.books.scale) is not None:
            value = Value(np.asarray(value.numpy() / float(self._call.arguments[place])))
        self._describe(structs.replace(point.info, name=name), value)
        write = partial(self._write, values, 0) if point.role in ("tensor", "gradient") else None
        self._agent.tensor_computed(name, value, write, lines.beyond_here(point.stack))

    def _describe(self, info: TensorInfo, value: Value) -> None:
        """The last batch of an epoch is smaller, and a `while` loop's calls are not known beforehand."""
        listing = self._agent.listing
        known = listing.known(info.name)
        if known is None or (known.shape != value.shape and self._agent.moment.batch is None):
            listing.declare(structs.replace(known or info, dtype=value.dtype, shape=value.shape))

    def _write(self, values: Values, place: int, array: Array) -> Value:
        values[place] = array_like(values[place], array)
        self._call.is_edited = self._call.is_stale = True
        return value_of_array(values[place])

    def _tell_gradients(self, point: Point, values: Values) -> None:
        agent, traced = self._agent, lines.beyond_here(point.stack)
        names = [f"{each}.grad" for each in self._program.layout.weight_names[point]]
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
            agent.update_began(self._program.model)
            agent.gradients_ready(gradients, traced)
