"""Variants: a traced function compiled again, with its summary and some of its tensors as further outputs."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax

from ....tensors.limits import MIB
from ...common.heap import trim_heap
from .. import private
from ..analysis.dataflow import Tap
from ..analysis.function import TracedFunction
from ..tracing.taps import TapSpec
from ..values import bytes_of
from .interpreter import Interpreter, Values, read
from .summary import FLAGS, NO_FLAGS, flags_of, summarize, term_of

# While no more than this is donated, keeping the old state beside the new costs less than a second compiled call.
_SMALL_STATE_BYTES = 16 * MIB
_SHORT_STEP_SECONDS = 0.003
_SAMPLED_ELEMENTS = 1 << 16


class Selection(NamedTuple):
    """What a variant returns besides the function's own outputs and its summary."""

    specs: frozenset[TapSpec] = frozenset()
    skips_effects: bool = False
    is_sample: bool = False  # Nothing is wanted but the first rows of those taps' tensors.


@jax.tree_util.register_dataclass
@dataclass
class Tapped:
    """The tensors that one tap has seen."""

    values: Values
    spec: TapSpec = field(metadata={"static": True})

    def of_iteration(self, at: tuple[int, ...]) -> Values:
        return [each[at] for each in self.values] if at else self.values


@jax.tree_util.register_dataclass
@dataclass
class Iterations:
    """What the taps in a `scan` have seen, with the iterations as a first axis."""

    tapped: list[Any]
    order: range = field(metadata={"static": True})


class Result(NamedTuple):
    """A call that has been started, and whose arguments are still whole."""

    summary: Any
    outputs: Callable[[bool], Values]  # If it is told that it may, it donates what the user's function does.
    tapped: Sequence[Tapped | Iterations]
    wait: Callable[[Any], object] = jax.block_until_ready  # It is given the summary.


def unrolled(tapped: Sequence[Tapped | Iterations], at: tuple[int, ...] = ()) -> Iterator[tuple[Tapped, Any]]:
    """Yield the tensors in the order in which they were computed, each with its index into the loops around it."""
    for each in tapped:
        if isinstance(each, Tapped):
            yield each, at
        else:
            for iteration in each.order:
                yield from unrolled(each.tapped, (*at, iteration))


class Gatherer(Interpreter):
    """An interpreter that gathers what a variant returns. By itself it serves code that is not to be compiled."""

    def __init__(self, function: TracedFunction, taps: Iterable[Tap], selection: Selection) -> None:
        super().__init__([*taps, *(function.outputs.probes if function.outputs else ())], selection.skips_effects)
        self._function = function
        self._selection = selection
        self._tapped: list[Tapped | Iterations] = []
        self._totals: dict[TapSpec, Any] = {}  # They add up over the passes of a call.

    def _add(self, spec: TapSpec, term: Any) -> None:
        self._totals[spec] = self._totals[spec] + term if spec in self._totals else term

    def visit(self, spec: TapSpec, values: Values) -> Values:
        if spec.role in ("output", "operands"):
            self._add(FLAGS, flags_of(spec, values))
        elif spec in self._function.checked_specs:
            self._add(spec, term_of(spec, values))
        if spec in self._selection.specs:
            kept = [] if spec.role == "weights" else values
            self._tapped.append(Tapped(list(map(_first_rows, kept)) if self._selection.is_sample else kept, spec))
        return values

    def result(self, arguments: Values, outputs: Values) -> Result:
        return Result(summarize(self._function, self._totals, arguments, outputs), lambda _: outputs, self._tapped)

    def interpret(self, arguments: Values) -> Result:
        return self.result(arguments, placed(self._function, self.run(self._function.jaxpr, arguments)))


class _Stager(Gatherer):
    """The gatherer that runs while a variant is traced. It keeps loops and branches as they are."""

    def __init__(self, function: TracedFunction, selection: Selection) -> None:
        taps = (each for each in taps_of(function, selection.specs) if not each.inside("while", "cond"))
        super().__init__(function, taps, selection)

    def stage(self, arguments: Values, cut: int | None, live: list[Any]) -> Any:
        """Return the outputs, or else the values that are `live` at the `cut`, with the summary and the tensors."""
        jaxpr, known = self.opened(self._function.jaxpr, arguments)
        if cut is not None:
            self.run_equations(jaxpr.eqns[:cut], known, [*live, *jaxpr.invars, *jaxpr.constvars])
            self._skips_effects = True  # The second call runs the remaining equations again.
        handed_on = read(known, live)
        outputs = self.run_equations(jaxpr.eqns[cut:], known, jaxpr.outvars)
        if self._selection.is_sample:  # XLA drops whatever does not lead to these: the backward pass and the update.
            return [], (None, self._tapped)
        return outputs if cut is None else handed_on, (self.result(arguments, outputs).summary, self._tapped)

    def scan(self, equation: Any, loop: private.Loop, inputs: Values) -> Values:
        outer_tapped, outer_totals = self._tapped, self._totals
        fixed, start, sequences = loop.split(inputs)

        def body(carry: Values, rows: Values) -> Any:
            self._tapped = []
            self._totals = {}
            outputs = self.run(loop.body, [*fixed, *carry, *rows])
            return outputs[: len(carry)], (outputs[len(carry) :], self._tapped, list(self._totals.values()))

        carry, (results, tapped, totals) = jax.lax.scan(body, start, sequences, loop.length, loop.reverse, loop.unroll)
        self._tapped = [*outer_tapped, Iterations(tapped, loop.order)]
        specs, self._totals = self._totals.keys(), outer_totals
        for spec, terms in zip(specs, totals, strict=True):
            self._add(spec, terms.sum(0))
        return [*carry, *results]

    def while_loop(self, equation: Any, loop: private.Loop, inputs: Values) -> Values:
        """Keep it as a loop, from which only the flags get out. One under `vmap` computes garbage for finished rows."""
        if id(equation) not in self._entered or loop.test.out_avals[0].shape:
            return self.bind(equation, inputs)
        fixed, start, _ = loop.split(inputs)
        carry, flags = jax.lax.while_loop(
            lambda state: self.run(loop.test, [*inputs[: loop.tested], *state[0]])[0],
            lambda state: self._flagged(loop.body, [*fixed, *state[0]], state[1]),
            (start, NO_FLAGS),
        )
        self._add(FLAGS, flags)
        return list(carry)

    def cond(self, equation: Any, inputs: Values) -> Values:
        if id(equation) not in self._entered or equation.params.get("branches_platforms"):
            return self.bind(equation, inputs)
        branches = [partial(self._flagged, each, inputs[1:], NO_FLAGS) for each in equation.params["branches"]]
        outputs, flags = jax.lax.switch(inputs[0], branches)
        self._add(FLAGS, flags)
        return list(outputs)

    def _flagged(self, body: Any, inputs: Values, flags: Any) -> tuple[Values, Any]:
        outer = self._tapped, self._totals
        self._tapped, self._totals = [], {FLAGS: flags}
        outputs, flags = self.run(body, inputs), self._totals[FLAGS]
        self._tapped, self._totals = outer
        return outputs, flags


def _first_rows(tensor: Any) -> Any:
    rows = max(1, _SAMPLED_ELEMENTS // max(1, math.prod(tensor.shape[1:])))
    is_explicitly_sharded = any(jax.typeof(tensor).sharding.spec[:1])
    return tensor[:rows] if tensor.shape and not is_explicitly_sharded else tensor


class Variant:
    """The compiled form of one selection. It never donates before the summary has been read.

    A large donated state cannot be held twice. So a first call gives the gradients, and tries the update without
    keeping its results. A second call then makes that update in place.
    """

    def __init__(self, function: TracedFunction, selection: Selection) -> None:
        self.can_start_early = False  # It has no effects, and its latest run was short.
        self.working_bytes = math.inf  # A run takes so much besides its arguments, if the compiler has said so.
        self._function = function
        self._selection = selection
        self._options = function.jit_options or private.JitOptions()
        self._jaxpr = private.opened(function.jaxpr)[0]
        donated = (each.aval for each, flag in zip(self._jaxpr.invars, self._options.donated, strict=False) if flag)
        is_split = sum(map(bytes_of, donated)) > _SMALL_STATE_BYTES
        self._donates = is_split and selection == Selection() and self._renews_a_cache()
        is_split &= not self._donates
        self._cut = self._after_gradients() if is_split else None
        self._live = [] if self._cut is None else self._live_at(self._cut)
        out_shardings = list(self._options.out_shardings) or private.UNSPECIFIED
        made_shardings = private.UNSPECIFIED if is_split or selection.is_sample else out_shardings
        self._first = self._jit(self._stage, (made_shardings, private.UNSPECIFIED), 0, self._donates)
        self._second = [self._jit(self._stage_update, out_shardings, 1, each) for each in (False, True) if is_split]
        self._is_compiled = False
        self._is_short = True

    def run(self, arguments: Values) -> Result:
        if not self._is_compiled:  # The compiler's memory is given back before the step needs its own.
            if memory := self._first.lower(*arguments).compile().memory_analysis():
                self.working_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
            self._is_compiled = True
            trim_heap()
        elif self._cut is not None and jax.default_backend() == "cpu":  # So are the last step's gradients.
            trim_heap()
        made, (summary, tapped) = self._first(*arguments)
        if self._cut is None:
            return Result(summary, lambda _: made, tapped, self._wait)
        return Result(summary, lambda donates: self._second[donates](made, *arguments), tapped, self._wait)

    def _wait(self, summary: Any) -> None:
        """Wait for a run. A short one is polled, since waking this thread again can take as long as the step."""
        deadline = time.perf_counter() + _SHORT_STEP_SECONDS
        while self._is_short and not summary.is_ready() and time.perf_counter() < deadline:
            pass
        summary.block_until_ready()
        self._is_short = time.perf_counter() < deadline
        self.can_start_early = self._is_short and not (self._jaxpr.effects or self._donates)

    def _jit(self, fun: Callable[..., Any], out_shardings: Any, leading: int = 0, donates: bool = False) -> Any:
        """Jit `fun` as the user did the function. It has `leading` arguments ahead of that one's."""

        def named(*arguments: Any) -> Any:
            return fun(*arguments)

        named.__name__ = self._function.name
        options = self._options
        unspecified = private.UNSPECIFIED
        return jax.jit(
            named,
            in_shardings=(unspecified,) * leading + options.in_shardings if options.in_shardings else unspecified,
            out_shardings=out_shardings,
            donate_argnums=[leading + place for place, flag in enumerate(options.donated) if flag and donates],
            compiler_options=dict(options.compiler_options) or None,
        )

    def _renews_a_cache(self) -> bool:
        """Return whether it is an inference with large results, such as a decoder's cache. Those are made in place."""
        function = self._function
        made = (each.aval for each in function.flow.outputs if each.source().place is None)
        is_inference = function.role == "evaluation" and not (function.checked_specs or function.metrics)
        return is_inference and sum(map(bytes_of, made)) > _SMALL_STATE_BYTES

    def _after_gradients(self) -> int:
        if self._function.role == "evaluation":
            return len(self._jaxpr.eqns)
        holders = {id((*each.gradients.enclosing, each.gradients.equation)[0]) for each in self._function.roles.passes}
        return max((place + 1 for place, each in enumerate(self._jaxpr.eqns) if id(each) in holders), default=0)

    def _live_at(self, cut: int) -> list[Any]:
        later = {id(atom) for each in self._jaxpr.eqns[cut:] for atom in each.invars}
        later.update(map(id, self._jaxpr.outvars))
        return [variable for each in self._jaxpr.eqns[:cut] for variable in each.outvars if id(variable) in later]

    def _stage(self, *arguments: Any) -> Any:
        return _Stager(self._function, self._selection).stage(list(arguments), self._cut, self._live)

    def _stage_update(self, live: Values, *arguments: Any) -> Values:
        interpreter = Interpreter((), self._selection.skips_effects)
        jaxpr, known = interpreter.opened(self._function.jaxpr, arguments)
        known.update(zip(self._live, live, strict=True))
        return interpreter.run_equations(jaxpr.eqns[self._cut :], known, jaxpr.outvars)


def taps_of(function: TracedFunction, wanted: frozenset[TapSpec]) -> list[Tap]:
    """Return the wanted taps, and those that the summary reads."""
    taps = [each for each in function.taps if each.spec in wanted or each.spec in function.checked_specs]
    return taps + function.health.activations if any(each.role == "activation" for each in wanted) else taps


def placed(function: TracedFunction, outputs: Values) -> Values:
    """Return an interpreter's outputs on the devices on which the compiled function would have put them."""
    shardings = (function.jit_options and function.jit_options.out_shardings) or [None] * len(outputs)
    return [
        jax.device_put(each, to) if isinstance(to, jax.sharding.Sharding) else jax.numpy.asarray(each)
        for each, to in zip(outputs, shardings, strict=True)
    ]
