"""This runs a bad call again, one op at a time, and notes where each NaN or Inf in it comes from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ....agent.faults.origins import Flow, TracedOp, entering, unseen
from ....agent.stacks import current_stack
from ....agent.values import Flaws, Value
from ....schema.catalog import Line
from ....schema.origin import Phase
from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from .. import lines, private
from ..analysis.dataflow import layer_of
from ..analysis.listing import Namer
from ..running.call import Call
from ..running.walker import Values, Walker
from ..tracing.taps import Point
from ..values import bytes_of, is_inexact, value_of_array
from .op_names import ONLY_MOVE, ForwardOps, function_of

_KEPT_BYTES = 512 * MIB
_OUTSIDE = "{} came into this call non-finite. It was computed after the gradients, in code that was not watched."
_OPAQUE = "It was computed inside {}, whose ops cannot be run one at a time."


class _Context(NamedTuple):
    """This is what the equations inside a body take over from the equation that holds it."""

    stack: tuple[Line, ...]
    layer: str = ""
    function: str = ""
    is_recomputed: bool = False


class Seen(NamedTuple):
    """A point's tensors were computed in this pass of the call. Each has the op that made it, if it is not finite."""

    point: Point
    part: int
    sources: Sequence[TracedOp | None]


def flaws_of(array: Any) -> Flaws:
    return value_of_array(array).flaws() if is_inexact(jax.typeof(array).dtype) else Flaws()


class Replay(Walker):
    """Only an op whose output is not finite is noted, and only one that may be the origin keeps its tensors."""

    def __init__(self, call: Call, keeps_tensors: bool) -> None:
        super().__init__(call.program.sites, is_silent=True)
        self.seen: list[Seen] = []
        self.tensors: list[tuple[str, Value, int]] = []  # Each comes with its pass.
        self.loss = 0.0
        self._call, self._program = call, call.program
        self._sources: IdentityMap[TracedOp] = IdentityMap()
        self._rows: IdentityMap[list[TracedOp | None]] = IdentityMap()  # A loop has stacked these, one a turn.
        self._context = _Context((call.stack or current_stack()) if call.program.compilation else ())
        self._forward_ops = ForwardOps(call.program)
        self._room = _KEPT_BYTES if keeps_tensors else 0
        self._namer, self._part = Namer(), 0
        self._stage: Phase = "optimizer" if call.program.role == "update" else "forward"
        self._is_differentiating = self._is_past_loss = False

    def sources_of_results(self) -> list[TracedOp | None]:
        return list(map(self._source, self.run(self._program.jaxpr, self._arguments())))

    def run_passes(self) -> None:
        """Fills in `seen`, `tensors` and `loss`, and leaves the call's results uncomputed."""
        self.run_to_last_point(self._program.jaxpr, self._arguments())

    def _arguments(self) -> Values:
        layout = self._program.layout
        arguments = list(map(_as_array, self._call.arguments))
        slots = {each.place: each for each in (*layout.data, *layout.state)}
        for place, array in enumerate(arguments):
            if flaws := flaws_of(array):
                self._sources[array] = self._entering(array, flaws, slots.get(place))
        return arguments

    def _entering(self, array: Any, flaws: Flaws, slot: Any) -> TracedOp:
        program, value = self._program, value_of_array(array)
        stack = self._call.stack or current_stack()
        if program.passes:
            stack = (
                (*stack, *lines.beyond_here(program.layout.passes[0].weights.point.stack))
                if program.compilation
                else stack
            )
        if slot and slot.kind not in ("input", "labels"):
            return entering(
                value, flaws, stack, f"the {'state' if slot.kind == 'optimizer' else slot.kind} {slot.name}"
            )
        if program.role == "update":
            return unseen(
                "input", "optimizer", stack, value, flaws, _OUTSIDE.format("What the weights are updated with")
            )
        op = entering(value, flaws, stack)
        op.entered = f"the argument {slot.name}" if slot and program.compilation else op.entered
        return op

    def constant(self, value: Any) -> Any:
        if flaws := flaws_of(array := _as_array(value)):
            self._sources[array] = entering(value_of_array(array), flaws, self._context.stack)
        return array

    def _source(self, array: Any) -> TracedOp | None:
        if isinstance(array, jax.Array):
            return self._sources.get(array)
        flaws = flaws_of(array)
        return entering(value_of_array(array), flaws, self._context.stack) if flaws else None

    def meet(self, point: Point, values: Values) -> Values:
        if point.role == "weights":
            self._is_differentiating = True
        elif point.role == "gradients" or point.info.kind == "loss":
            self.seen.append(Seen(point, self._part, list(map(self._source, values))))
            self._is_past_loss = point.role == "loss"
            self.loss += float(np.real(values[0]).astype(float).mean()) if point.info.kind == "loss" else 0
        self._keep(point, values)
        if point.role == "gradients":
            self._is_differentiating, self._stage = False, "optimizer"
            if self._part + 1 < self._program.passes:
                self._namer, self._part = Namer(), self._part + 1
        return values

    def _keep(self, point: Point, values: Values) -> None:
        if point.role == "gradients":
            names = [f"{each}.grad" for each in self._program.layout.weight_names[point]]
        else:
            names = [self._namer.name(point)] if point.info.name and not point.derive else []
        for name, array in zip(names, values, strict=False):
            if name and (size := bytes_of(jax.typeof(array))) <= self._room:
                self._room -= size
                self.tensors.append((name, value_of_array(array), self._part))

    def enters(self, equation: Any) -> bool:
        return True

    def equation(self, equation: Any, inputs: Values) -> Values:
        outer = self._context
        if any(True for _ in private.inner_jaxprs(equation)):
            self._context = _Context(
                lines.stack_of(equation, outer.stack),
                layer_of(equation, outer.layer),
                outer.function or (function_of(equation) if private.is_library_call(equation) else ""),
                outer.is_recomputed or private.is_recomputed(equation),
            )
        try:
            return super().equation(equation, inputs)
        finally:
            self._context = outer

    def bind(self, equation: Any, inputs: Values) -> Values:
        outputs = super().bind(equation, inputs)
        for array in outputs:
            if isinstance(array, jax.Array) and not self._sources.get(array) and (flaws := flaws_of(array)):
                self._sources[array] = self._traced(equation, inputs, array, flaws)
        return outputs

    def _phase(self, equation: Any) -> Phase:
        """A derivative is computed beside its op, so it is told from it only by not leading to the loss."""
        is_repeat = self._context.is_recomputed or private.is_recomputed(equation)
        if (id(equation) in self._program.forward and not self._is_past_loss) or (
            is_repeat and self._forward_ops.is_repeated_by(equation)
        ):
            return "forward"
        return "backward" if self._is_differentiating else self._stage

    def _traced(self, equation: Any, inputs: Values, output: Any, flaws: Flaws) -> TracedOp:
        context, kernel, phase = self._context, equation.primitive.name, self._phase(equation)
        name = context.function or function_of(equation)
        if phase == "backward" and not context.function:
            name = self._forward_ops.name_behind(equation) or name
        stack, layer = lines.stack_of(equation, context.stack), layer_of(equation, context.layer)
        sources = list(map(self._source, inputs))
        reaches = _reaching(kernel, inputs, output) if any(sources) else []
        flows = [
            Flow(each.flaws, None, each) if each and reaches[at] else Flow(Flaws()) for at, each in enumerate(sources)
        ]
        op = TracedOp(name or kernel, kernel, phase, stack, flaws, None, flows, kernel in ONLY_MOVE, layer)
        if op.computed or not np.ndim(output):
            op.output = value_of_array(output)
            for flow, array in zip(flows, inputs, strict=True):
                flow.value = value_of_array(array)
            if kernel == "integer_pow":
                flows.append(Flow(Flaws(), Value(np.asarray(equation.params["y"]))))
        if op.computed and kernel in ("shard_map", "pallas_call", "custom_linear_solve"):
            op.is_unseen, op.cause = True, _OPAQUE.format(kernel)
        return op

    def row(self, stacked: Any, turn: int) -> Any:
        row, rows = super().row(stacked, turn), self._rows.get(stacked)
        if (source := rows[turn] if rows else self._source(stacked)) and flaws_of(row):
            self._sources[row] = source
        return row

    def stacked(self, rows: Values) -> Any:
        stacked, sources = super().stacked(rows), list(map(self._source, rows))
        self._rows[stacked] = sources
        return self._moved(stacked, sources)

    def chosen(self, goes_on: Any, new: Values, old: Values) -> Values:
        results = super().chosen(goes_on, new, old)
        return [self._moved(each, list(map(self._source, pair))) for each, *pair in zip(results, new, old, strict=True)]

    def _moved(self, array: Any, sources: Sequence[TracedOp | None]) -> Any:
        if (found := [each for each in sources if each]) and (flaws := flaws_of(array)):
            last, flows = found[-1], [Flow(each.flaws, None, each) for each in found]
            self._sources[array] = TracedOp(
                "loop", "loop", last.phase, last.stack, flaws, None, flows, True, last.layer
            )
        return array


def _as_array(value: Any) -> Any:
    """Only an array can be followed by its identity."""
    return value if isinstance(value, jax.Array) or value.__class__ is int else jnp.asarray(value)


def _reaching(kernel: str, inputs: Values, output: Any) -> list[bool]:
    """Says of each input whether its bad elements can be behind the output's. Those that `where` drops are not."""
    if kernel != "select_n":
        return [True] * len(inputs)
    which = np.asarray(inputs[0]).astype(int)
    return [
        False,
        *(bool((~np.isfinite(np.asarray(each, complex)) & (which == at)).any()) for at, each in enumerate(inputs[1:])),
    ]
