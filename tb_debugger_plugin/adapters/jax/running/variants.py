"""A variant is a program compiled again, with its check and some of its tensors as further results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from ....tensors.limits import MIB
from ...common.heap import trim_heap
from .. import private
from ..analysis.dataflow import Site
from ..analysis.program import Compilation, Program
from ..tracing.taps import Point
from ..values import bytes_of
from .numbers import NO_TOTALS, gather
from .walker import Values, Walker, read, split_scan

# While no more than this is donated, keeping the old state beside the new costs less than a second compiled call.
SMALL_STATE_BYTES = 16 * MIB
_SAMPLED_ELEMENTS = 1 << 16
_MOST_VARIANTS = 8


class Selection(NamedTuple):
    """This is what a variant returns besides the program's own results and its numbers."""

    points: frozenset[Point] = frozenset()
    is_silent: bool = False
    is_sample: bool = False  # Nothing is wanted but the first rows of those points' tensors.


@jax.tree_util.register_dataclass
@dataclass
class Met:
    """A point's tensors have been computed."""

    values: Values
    point: Point = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass
class Turns:
    """These were met at each turn of a loop. Their tensors have the turns as a first axis."""

    events: list[Any]
    order: range = field(metadata={"static": True})


class Result(NamedTuple):
    """A call has been computed, and its arguments are still whole."""

    numbers: Any
    # It gives the call's results. If it is told that it may, it donates what the user's function does.
    outputs: Callable[[bool], Values]
    events: Sequence[Met | Turns] = ()


def unrolled(events: Sequence[Met | Turns], turns: tuple[int, ...] = ()) -> Iterator[tuple[Met, tuple[int, ...]]]:
    for event in events:
        if isinstance(event, Met):
            yield event, turns
        else:
            for turn in event.order:
                yield from unrolled(event.events, (*turns, turn))


class _Stager(Walker):
    """It runs while a variant is traced, and gathers what the variant is to return."""

    def __init__(self, program: Program, selection: Selection) -> None:
        sites = (each for each in sites_of(program, selection.points) if not each.inside("while", "cond"))
        super().__init__(sites, selection.is_silent)
        self.events: list[Met | Turns] = []
        self.totals = NO_TOTALS
        self._program, self._selection = program, selection

    def meet(self, point: Point, values: Values) -> Values:
        self.totals = self.totals.plus(self._program, point, values)
        if point in self._selection.points:
            kept = [] if point.role == "weights" else values
            self.events.append(Met(list(map(_first_rows, kept)) if self._selection.is_sample else kept, point))
        return values

    def scan(self, equation: Any, inputs: Values) -> Values:
        params, outer = equation.params, (self.events, self.totals)
        fixed, start, sequences = split_scan(equation, inputs)

        def turn(carry: Values, rows: Values) -> Any:
            self.events, self.totals = [], NO_TOTALS
            outputs = self.run(params["jaxpr"], [*fixed, *carry, *rows])
            return outputs[: len(carry)], (outputs[len(carry) :], self.events, self.totals)

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, (results, events, totals) = jax.lax.scan(turn, start, sequences, **options)
        self.events = [*outer[0], Turns(events, range(params["length"])[:: -1 if params["reverse"] else 1])]
        self.totals = outer[1].joined(jax.tree.map(lambda each: each.sum(0), totals))
        return [*carry, *results]

    def while_loop(self, equation: Any, inputs: Values) -> Values:
        """Nothing can be returned from inside this or a branch, so they are entered only to be made silent."""
        return self.bind(equation, inputs)

    cond = while_loop


def _first_rows(tensor: Any) -> Any:
    rows = max(1, _SAMPLED_ELEMENTS // max(1, math.prod(tensor.shape[1:])))
    is_explicitly_sharded = any(jax.typeof(tensor).sharding.spec[:1])
    return tensor[:rows] if tensor.shape and not is_explicitly_sharded else tensor


class Variant:
    """It never donates before the check has been read.

    A large donated state cannot be held twice. So a first call gives the gradients, and tries the update without
    keeping its results. A second call then makes that update in place.
    """

    def __init__(self, program: Program, selection: Selection) -> None:
        self._program, self._selection = program, selection
        self._compilation = compilation = program.compilation or Compilation()
        self._jaxpr, self._constants = private.opened(program.jaxpr)
        donated = (each.aval for each, flag in zip(self._jaxpr.invars, compilation.donated, strict=False) if flag)
        self._cut = self._after_gradients() if sum(map(bytes_of, donated)) > SMALL_STATE_BYTES else None
        self._is_compiled = False
        self._finishers: dict[bool, Any] = {}
        if selection.is_sample:
            self._first = self._jit(self._sample, private.UNSPECIFIED)
        elif self._cut is None:
            self._first = self._jit(self._whole, (compilation.out_shardings, private.UNSPECIFIED))
        else:
            self._live = self._live_at(self._cut)
            self._first = self._jit(self._trial, private.UNSPECIFIED)

    def run(self, arguments: Values) -> Result:
        if not self._is_compiled:  # The compiler's memory is given back before the step needs its own.
            self._is_compiled = bool(self._first.lower(*arguments).compile())
            trim_heap()
        elif self._cut is not None and jax.default_backend() == "cpu":  # So are the last step's gradients.
            trim_heap()
        made, (numbers, events) = self._first(*arguments)
        if self._cut is None:
            return Result(numbers, lambda _: made, events)
        return Result(numbers, lambda donates: self._finisher(donates)(made, *arguments), events)

    def _jit(self, function: Callable[..., Any], out_shardings: Any, ahead: int = 0, donates: bool = False) -> Any:
        """`ahead` counts the function's arguments before the program's own."""

        def named(*arguments: Any) -> Any:
            return function(*arguments)

        named.__name__, compilation = self._program.name, self._compilation
        shardings = compilation.in_shardings
        return jax.jit(
            named,
            in_shardings=(*[private.UNSPECIFIED] * ahead, *shardings) if isinstance(shardings, tuple) else shardings,
            out_shardings=out_shardings,
            donate_argnums=[ahead + place for place, flag in enumerate(compilation.donated) if flag and donates],
            compiler_options=compilation.options,
        )

    def _after_gradients(self) -> int:
        holders = {id((*each.gradients.enclosing, each.gradients.equation)[0]) for each in self._program.layout.passes}
        if self._program.role == "evaluation":
            return len(self._jaxpr.eqns)
        return max((place + 1 for place, each in enumerate(self._jaxpr.eqns) if id(each) in holders), default=0)

    def _live_at(self, cut: int) -> list[Any]:
        later = {id(atom) for each in self._jaxpr.eqns[cut:] for atom in each.invars} | set(
            map(id, self._jaxpr.outvars)
        )
        return [variable for each in self._jaxpr.eqns[:cut] for variable in each.outvars if id(variable) in later]

    def _given(self, arguments: Sequence[Any]) -> dict[Any, Any]:
        return dict(zip([*self._jaxpr.constvars, *self._jaxpr.invars], [*self._constants, *arguments], strict=True))

    def _whole(self, *arguments: Any) -> Any:
        stager = _Stager(self._program, self._selection)
        outputs = stager.run(self._program.jaxpr, arguments)
        return outputs, (gather(self._program, stager.totals, arguments, outputs), stager.events)

    def _sample(self, *arguments: Any) -> Any:
        """XLA drops whatever does not lead to these, which is the backward pass and the update."""
        return [], (None, self._whole(*arguments)[1][1])

    def _trial(self, *arguments: Any) -> Any:
        stager, known, jaxpr = _Stager(self._program, self._selection), self._given(arguments), self._jaxpr
        stager.run_equations(jaxpr.eqns[: self._cut], known, [*self._live, *jaxpr.invars, *jaxpr.constvars])
        live, stager.is_silent = read(known, self._live), True
        stager.run_equations(jaxpr.eqns[self._cut :], known, jaxpr.outvars)
        return live, (gather(self._program, stager.totals, arguments, read(known, jaxpr.outvars)), stager.events)

    def _finish(self, live: Values, *arguments: Any) -> Values:
        known = self._given(arguments) | dict(zip(self._live, live, strict=True))
        Walker((), self._selection.is_silent).run_equations(self._jaxpr.eqns[self._cut :], known, self._jaxpr.outvars)
        return read(known, self._jaxpr.outvars)

    def _finisher(self, donates: bool) -> Any:
        if donates not in self._finishers:
            self._finishers[donates] = self._jit(self._finish, self._compilation.out_shardings, 1, donates)
        return self._finishers[donates]


def sites_of(program: Program, wanted: frozenset[Point]) -> list[Site]:
    """Gives the sites of these points, and those that the check reads."""
    probes = program.habits.activations if any(each.role == "activation" for each in wanted) else []
    return [*(each for each in program.sites if each.point in wanted or each.point in program.checked_points), *probes]


def variant_of(program: Program, selection: Selection) -> Variant:
    variants: dict[Selection, Variant] = program.variants
    if (variant := variants.get(selection)) is None:
        if len(variants) == _MOST_VARIANTS:
            del variants[next(iter(variants))]
        variant = variants[selection] = Variant(program, selection)
    return variant
