"""Running a bad call again, one op at a time, to note where each NaN or Inf in it comes from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ....agent.faults.nonfinite.origins import Flow, TracedOp, entering, unseen
from ....agent.faults.nonfinite.replays import SHOWN_BYTES
from ....agent.spill import Spill
from ....agent.stacks import current_stack
from ....agent.values import Flaws, Value
from ....schema.catalog import Line
from ....schema.origin import Phase
from ...common.identity import IdentityMap
from .. import private, stacks
from ..analysis.dataflow import layer_of
from ..analysis.descriptions import TapNames
from ..analysis.outputs import CHOICE
from ..paths import is_numbered
from ..running.call import Call
from ..running.interpreter import Interpreter, Values
from ..tracing.taps import TapSpec
from ..values import bytes_of, flaws_of, value_of_array
from .live_values import LiveValues
from .op_names import ONLY_MOVE, ForwardOps, op_name_of

_SHARE_OF_MEMORY = 0.75  # Of what the compiled step takes. The rest is for the op that is running.
_OUTSIDE = (
    "What the weights are updated with came into this call non-finite. "
    "It was computed after the gradients, in code that was not watched."
)
_FROM = "computed from "
_OPAQUE = "It was computed inside {}, whose ops cannot be run one at a time."


class _Context(NamedTuple):
    """What the equations inside a body take over from the equation that holds it."""

    stack: tuple[Line, ...]
    layer: str = ""
    op_name: str = ""
    is_recomputed: bool = False


class _Reached(Exception):
    """The replay has come to the bad output that it was made for."""


class Replay(Interpreter):
    """An interpreter that notes each op whose output is not finite. Only a possible origin keeps its tensors."""

    def __init__(self, call: Call, spill: Spill, keeps_tensors: bool, spoiled: Mapping[str, TracedOp] = {}) -> None:
        """`spoiled` has the ops of earlier calls that have left buffers non-finite."""
        outputs = call.function.outputs
        super().__init__([*call.function.taps, *(outputs.probes if outputs else ())], skips_effects=True)
        # Each loss's and gradients' tap, with its pass, and for each tensor that is not finite the op that made it.
        self.seen: list[tuple[TapSpec, int, list[TracedOp | None]]] = []
        self.tensors: list[tuple[str, Value, int]] = []  # Each comes with its pass.
        self.loss = 0.0
        self.has_overflowed = False  # Some tensors were wanted and found no room.
        self._spill = spill
        self._spoiled = spoiled
        self._memory = call.working_bytes() * _SHARE_OF_MEMORY
        self._given = call.arguments
        self._function = call.function
        self._stack = call.stack or current_stack()
        self._sources: IdentityMap[TracedOp] = IdentityMap()
        self._labels = IdentityMap[str]()  # What the user knows an array as.
        self._stops_at_output = False
        self._rows = IdentityMap[list[TracedOp | None]]()  # A loop has stacked these, one in each iteration.
        self._context = _Context(self._stack if call.function.jit_options else ())
        self._forward_ops = ForwardOps(call.function)
        self._keeps_tensors = keeps_tensors
        self._room = SHOWN_BYTES
        self._tap_names = TapNames()
        self._part = 0
        self._stage: Phase = "optimizer" if call.function.role == "update" else "forward"
        self._is_differentiating = self._is_past_loss = False

    def sources_of_results(self) -> list[TracedOp | None]:
        return list(map(self._source, self.run(self._function.jaxpr, self._arguments())))

    def source_of_bad_output(self) -> TracedOp | None:
        """Run as far as the first output with a NaN or +Inf, since a sampler's loop may go on for long."""
        self._stops_at_output = True
        try:
            sources = self.sources_of_results()
        except _Reached as reached:
            sources = list(reached.args)
        else:
            sources = [sources[at] for at in self._function.outputs.results] if self._function.outputs else []
        return next(filter(_is_bad_output, sources), None)

    def run_passes(self) -> None:
        """Fill in `seen`, `tensors` and `loss`. The update is left out: each op would be compiled for each shape."""
        jaxpr, known = self.opened(self._function.jaxpr, self._arguments())
        wanted = self._specs.keys() | self._entered
        count = max((at for at, each in enumerate(jaxpr.eqns, 1) if id(each) in wanted), default=0)
        self.run_equations(jaxpr.eqns[:count], known, ())

    def _arguments(self) -> Values:
        arguments = list(map(_as_array, self._given))
        slots = {each.place: each for each in (*self._function.roles.data, *self._function.roles.state)}
        for place, array in enumerate(arguments):
            if (slot := slots.get(place)) and isinstance(array, jax.Array) and not is_numbered(slot.name):
                self._labels[array] = slot.name
            if flaws := flaws_of(array):
                self._sources[array] = (slot and self._spoiled.get(slot.name)) or self._entering(array, flaws, slot)
        return arguments

    def _entering(self, array: Any, flaws: Flaws, slot: Any) -> TracedOp:
        function = self._function
        value = value_of_array(array)
        stack = self._stack
        if function.passes and function.jit_options:
            stack = (*stack, *stacks.beyond_here(function.roles.passes[0].weights.spec.stack))
        if slot and slot.kind not in ("input", "labels"):
            kind = "state" if slot.kind == "optimizer" else slot.kind
            return entering(value, flaws, stack, f"the {kind} {slot.name}")
        if slot and slot.place in function.roles.given:
            return entering(value, flaws, stack, f"the weight {slot.name}")
        if function.role == "update":
            return unseen("input", "optimizer", stack, value, flaws, _OUTSIDE)
        op = entering(value, flaws, stack)
        op.entered = f"the argument {slot.name}" if slot and function.jit_options else op.entered
        return op

    def opened(self, closed: Any, inputs: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
        jaxpr, known = super().opened(closed, inputs)
        return jaxpr, LiveValues(known, self._spill, self._memory, self._sources)

    def keep(self, known: Any, variables: Sequence[Any], values: Values) -> None:
        known.make_room()
        for variable, value in zip(variables, values, strict=True):
            known[variable] = value

    def constant(self, value: Any) -> Any:
        if flaws := flaws_of(array := _as_array(value)):
            self._sources[array] = entering(value_of_array(array), flaws, self._context.stack)
        return array

    def _source(self, array: Any) -> TracedOp | None:
        if isinstance(array, jax.Array):
            return self._sources.get(array)
        flaws = flaws_of(array)
        return entering(value_of_array(array), flaws, self._context.stack) if flaws else None

    def visit(self, spec: TapSpec, values: Values) -> Values:
        if self._stops_at_output and (spec.role == "output" or spec is CHOICE):
            sources = [each for each in map(self._source, values) if each and _is_bad_output(each)]
            if any(each.flaws.nan or spec is not CHOICE for each in sources):
                raise _Reached(*sources)
        elif spec.role == "tensor" and isinstance(values[0], jax.Array):
            is_input = spec.info.kind == "input"
            self._labels[values[0]] = "the model's input" if is_input else f"the output of {spec.info.name}"
        elif spec.role == "weights":
            self._is_differentiating = True
        elif spec.role == "gradients" or spec.info.kind == "loss":
            self.seen.append((spec, self._part, list(map(self._source, values))))
            self._is_past_loss = spec.role == "loss"
            self.loss += float(np.real(values[0]).astype(float).mean()) if spec.info.kind == "loss" else 0
        if self._keeps_tensors:
            self._keep(spec, values)
        if spec.role == "gradients":
            self._is_differentiating = False
            self._stage = "optimizer"
            if self._part + 1 < self._function.passes:
                self._tap_names = TapNames()
                self._part += 1
        return values

    def _keep(self, spec: TapSpec, values: Values) -> None:
        if spec.role == "gradients":
            names = [f"{each}.grad" for each in self._function.roles.weight_names[spec]]
        else:
            names = [self._tap_names.take(spec)] if spec.info.name and not spec.derive else []
        for name, array in zip(names, values, strict=False):
            if not name:
                continue
            size = bytes_of(jax.typeof(array))
            if size <= self._room and (value := self._spill.try_keep(value_of_array(array))):
                self._room -= size
                self.tensors.append((name, value, self._part))
            else:
                self.has_overflowed = True

    def enters(self, equation: Any) -> bool:
        return True

    def equation(self, equation: Any, inputs: Values) -> Values:
        outer = self._context
        if private.inner_jaxprs(equation):
            self._context = _Context(
                stacks.stack_of(equation, outer.stack),
                layer_of(equation, outer.layer),
                outer.op_name or (op_name_of(equation) if private.is_library_call(equation) else ""),
                outer.is_recomputed or private.is_recomputed(equation),
            )
        try:
            return super().equation(equation, inputs)
        finally:
            self._context = outer

    def bind(self, equation: Any, inputs: Values) -> Values:
        self._spill.trim()
        outputs = super().bind(equation, inputs)
        self._pass_label_on(equation.primitive.name, inputs, outputs)
        for array in outputs:
            if isinstance(array, jax.Array) and not self._sources.get(array) and (flaws := flaws_of(array)):
                self._sources[array] = self._traced(equation, inputs, array, flaws)
        return outputs

    def _pass_label_on(self, kernel: str, inputs: Values, outputs: Values) -> None:
        """Label what is computed from one labelled array and some numbers, as a variance plus epsilon is."""
        labels = [self._labels.get(each) for each in inputs if np.ndim(each) or self._labels.get(each)]
        if len(labels) == 1 and (label := labels[0]) and outputs and isinstance(outputs[0], jax.Array):
            is_same = kernel in ONLY_MOVE or label.startswith(_FROM) or outputs[0] is inputs[0]
            self._labels[outputs[0]] = label if is_same else _FROM + label

    def _phase(self, equation: Any) -> Phase:
        """Return the op's phase. A derivative is computed beside its op, and differs only in not reaching the loss."""
        is_repeat = self._context.is_recomputed or private.is_recomputed(equation)
        leads_to_loss = id(equation) in self._function.forward and not self._is_past_loss
        if leads_to_loss or (is_repeat and self._forward_ops.is_repeated_by(equation)):
            return "forward"
        return "backward" if self._is_differentiating else self._stage

    def _traced(self, equation: Any, inputs: Values, output: Any, flaws: Flaws) -> TracedOp:
        context = self._context
        kernel = equation.primitive.name
        phase = self._phase(equation)
        name = context.op_name or op_name_of(equation)
        if phase == "backward" and not context.op_name:
            name = self._forward_ops.name_behind(equation) or name
        stack = stacks.stack_of(equation, context.stack)
        layer = layer_of(equation, context.layer)
        sources = list(map(self._source, inputs))
        reaches = _reaching(kernel, inputs) if any(sources) else []
        flows = [
            Flow(each.flaws, None, each) if each and reaches[at] else Flow(Flaws()) for at, each in enumerate(sources)
        ]
        op = TracedOp(name or kernel, kernel, phase, stack, flaws, None, flows, kernel in ONLY_MOVE, layer)
        if op.computed or not np.ndim(output):
            op.output = self._spill.keep(value_of_array(output))
            for flow, array in zip(flows, inputs, strict=True):
                flow.value = self._spill.keep(value_of_array(array))
                flow.label = self._labels.get(array) or ""
            if kernel == "integer_pow":
                flows.append(Flow(Flaws(), Value(np.asarray(equation.params["y"]))))
        if op.computed and kernel in ("shard_map", "pallas_call", "custom_linear_solve"):
            op.is_unseen = True
            op.cause = _OPAQUE.format(kernel)
        return op

    def row(self, stacked: Any, iteration: int) -> Any:
        row = super().row(stacked, iteration)
        rows = self._rows.get(stacked)
        if (source := rows[iteration] if rows else self._source(stacked)) and flaws_of(row):
            self._sources[row] = source
        return row

    def stacked(self, rows: Values) -> Any:
        stacked = super().stacked(rows)
        sources = list(map(self._source, rows))
        self._rows[stacked] = sources
        return self._moved(stacked, sources)

    def chosen(self, goes_on: Any, new: Values, old: Values) -> Values:
        results = super().chosen(goes_on, new, old)
        return [self._moved(each, list(map(self._source, pair))) for each, *pair in zip(results, new, old, strict=True)]

    def _moved(self, array: Any, sources: Sequence[TracedOp | None]) -> Any:
        if (found := [each for each in sources if each]) and (flaws := flaws_of(array)):
            flows = [Flow(each.flaws, None, each) for each in found]
            op = found[-1]
            self._sources[array] = TracedOp("loop", "loop", op.phase, op.stack, flaws, None, flows, True, op.layer)
        return array


def _is_bad_output(source: TracedOp | None) -> bool:
    return source is not None and (source.flaws.nan or source.flaws.pos_inf)


def _as_array(value: Any) -> Any:
    """Return the value as an array, since only an array can be followed by its identity."""
    return value if isinstance(value, jax.Array) or value.__class__ is int else jnp.asarray(value)


def _reaching(kernel: str, inputs: Values) -> list[bool]:
    """Return for each input whether its bad elements can be behind the output's. Those that `where` drops cannot."""
    if kernel != "select_n":
        return [True] * len(inputs)
    which = np.asarray(inputs[0]).astype(int)
    cases = (~np.isfinite(np.asarray(each, complex)) for each in inputs[1:])
    return [False, *(bool((is_bad & (which == at)).any()) for at, is_bad in enumerate(cases))]
