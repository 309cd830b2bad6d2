"""Running a forward pass one op at a time, under the eyes of a watcher."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....agent.contract import CannotRun, ForwardPass, Op, Operand, OpWatcher
from ....agent.stacks import current_stack
from ....agent.values import Value
from ....schema.catalog import Line
from ....tensors.dtypes import Array
from ...common.heap import trim_heap
from .. import private, stacks
from ..analysis.dataflow import Dataflow, layer_of
from ..origins.op_names import op_name_of
from ..origins.reruns import RecordedCall
from ..running.interpreter import Interpreter, Values
from ..values import DeviceValue, array_like, device_of, is_key
from . import forward

Route = tuple[Any, ...]  # An equation after those that enclose it. A function's body is shared by all its calls.


class _Unread(Value):
    """An array in the host's memory, which may still be being computed."""

    def snapshot(self) -> Value:
        return self


class JaxprPass(ForwardPass):
    """The forward part of a call, on that call's arguments."""

    def __init__(self, recorded: RecordedCall) -> None:
        call = recorded.call
        function = call.function
        self.jaxpr = forward.forward_part(function.jaxpr, forward.ends_of(function))
        flow = Dataflow(self.jaxpr)
        forward.refuse_effects(flow)
        weights, batch = forward.weights_and_batch(flow, function.weight_places, (it.place for it in recorded.slots))
        sources = dict.fromkeys(weights, "weight") | dict.fromkeys(batch, "batch")
        self.sources = [sources.get(each, "") for each in flow.inputs]
        self.closed_over = {id(array): sources.get(node, "") for node, array in flow.constants.items()}
        self.value = _Unread if device_of(call.arguments[0]).startswith("CPU") else DeviceValue
        self.dropouts = forward.dropouts(flow, weights, batch)
        self._recorded = recorded
        self._caller = (call.stack or current_stack()) if function.jit_options else ()
        self._draws = itertools.repeat(0) if function.passes else itertools.count()
        self._ops: dict[tuple[int, ...], Op] = {}

    def run_ops(self, watcher: OpWatcher, batch: Sequence[Array] | None = None) -> Sequence[Hashable]:
        if not (self.dropouts or self._recorded.call.function.passes):
            return []  # An evaluation is run only for its dropout, and its batch may be a whole test set.
        arguments = self._recorded.call.arguments if batch is None else self._recorded.arguments_with(batch)
        if arguments is None:
            raise CannotRun("a traced function takes batches of only one shape")
        run = _Run(self, watcher, next(self._draws))
        outputs = run.run(self.jaxpr, list(map(run.operand, arguments, self.sources)))
        trim_heap()
        return [each.key for each in outputs if isinstance(each, Operand)]

    def op_at(self, route: Route) -> Op:
        """Describe an equation, but for its inputs. One inside a function of JAX's has that function's name."""
        if (key := tuple(map(id, route))) not in self._ops:
            equation = route[-1]
            layer = ""
            for each in route:
                layer = layer_of(each, layer)
            name = op_name_of(next(filter(private.is_library_call, route), equation)) or equation.primitive.name
            axes = tuple(each for each in equation.params.get("axes", ()) if isinstance(each, int))
            is_dropout = key in self.dropouts
            self._ops[key] = Op(name, (), partial(self._stack, route), layer, bool(layer), axes, is_dropout)
        return self._ops[key]

    def _stack(self, route: Route) -> tuple[Line, ...]:
        stack = self._caller
        for each in route:
            stack = stacks.stack_of(each, stack)
        return stack


class _Run(Interpreter):
    """One run. Its values are `Operand`s, except for literals and random keys, which the watcher is not shown."""

    def __init__(self, whole: JaxprPass, watcher: OpWatcher, draw: int) -> None:
        """Each `draw` has other dropout masks, and 0 has the program's own."""
        super().__init__(skips_effects=True)
        self._pass = whole
        self._watcher = watcher
        self._draw = draw
        self._keys = itertools.count()
        self._fixed: set[Hashable] = set()  # These come from neither a weight nor the batch.
        self._route: Route = ()

    def operand(self, array: Any, source: Any = "", is_fixed: bool = True) -> Any:
        if not isinstance(array, jax.Array | np.ndarray) or is_key(array.dtype):
            return array
        array = jnp.asarray(array) if isinstance(array, np.ndarray) else array
        operand = Operand(next(self._keys), self._pass.value(array), source)
        if is_fixed and not source:
            self._fixed.add(operand.key)
        return operand

    def constant(self, value: Any) -> Any:
        return self.operand(value, self._pass.closed_over.get(id(value), ""))

    def _are_fixed(self, inputs: Values) -> bool:
        return all(each.key in self._fixed for each in inputs if isinstance(each, Operand))

    def equation(self, equation: Any, inputs: Values) -> Values:
        self._route = (*self._route, equation)
        try:
            if equation.effects or not (self._are_fixed(inputs) and private.is_library_call(equation)):
                return super().equation(equation, inputs)
            if self._draw and op_name_of(equation) in ("bernoulli", "uniform"):
                inputs = [_other_key(each, self._draw) if _is_key(each) else each for each in inputs]
            return self.bind(equation, inputs)
        finally:
            self._route = self._route[:-1]

    def enters(self, equation: Any) -> bool:
        return bool(equation.primitive.name != "while")

    def bind(self, equation: Any, inputs: Values) -> Values:
        return self._watched(partial(private.bind, equation), inputs)

    def cond(self, equation: Any, inputs: Values) -> Values:
        return super().cond(equation, [_array_of(inputs[0]), *inputs[1:]])

    def row(self, stacked: Any, iteration: int) -> Any:
        return self._watched(lambda arrays: [Interpreter.row(self, arrays[0], iteration)], [stacked])[0]

    def stacked(self, rows: Values) -> Any:
        return self._watched(lambda arrays: [Interpreter.stacked(self, arrays)], rows)[0]

    def _watched(self, compute: Callable[[Values], Values], inputs: Values) -> Values:
        op = self._pass.op_at(self._route)._replace(inputs=[each for each in inputs if isinstance(each, Operand)])
        arrays = list(map(_array_of, self._replaced(inputs, self._watcher.before(op))))
        try:
            results = compute(arrays)
        except Exception as error:
            raise CannotRun(f"its {op.name} cannot be run by itself ({type(error).__name__})") from error
        is_fixed = self._are_fixed(inputs)
        outputs = [self.operand(each, "", is_fixed) for each in results]
        return self._replaced(outputs, self._watcher.after(op, [each for each in outputs if isinstance(each, Operand)]))

    def _replaced(self, values: Values, numbers: Mapping[int, Array]) -> Values:
        places = [place for place, each in enumerate(values) if isinstance(each, Operand)] if numbers else []
        values = list(values)
        for number, new in numbers.items():
            old = values[places[number]]
            values[places[number]] = old._replace(value=self._pass.value(array_like(old.value.raw, new)))
        return values


def _array_of(value: Any) -> Any:
    return value.value.raw if isinstance(value, Operand) else value


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and is_key(value.dtype)


def _other_key(key: Any, draw: int) -> Any:
    return array_like(key, jax.random.key_data(key) + draw)
