"""This is one call of a program, from its arguments to what it returns."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from ....schema.catalog import Line
from .. import private
from ..analysis.dataflow import Site
from ..analysis.program import Program
from ..tracing.taps import Point
from ..values import array_like, is_inexact, zeros_like
from .numbers import NO_TOTALS, gather, wait_for
from .variants import Met, Result, Selection, Turns, sites_of, variant_of
from .walker import Values, Walker

_T = TypeVar("_T")
_ONLY_NUMBERS = Selection()


class ProgramsOwnError(BaseException):
    """It carries an error of the program's past the error boundary. Its one argument is that error."""


class Call:
    """It is also the `contract.Rollback` of its update, which is easy: nothing is applied until the call returns."""

    def __init__(
        self, program: Program, arguments: Values, untouched: Callable[[], Any], structure: Any = None
    ) -> None:
        """`untouched` makes the call as the program asked for it, and gives a list or a pytree of `structure`."""
        self.program, self.arguments = program, arguments
        self.outputs: Values | None = None
        self.is_edited = False
        self.is_stale = False  # It has been edited since it was last computed.
        self.is_kept = True
        self.has_begun = False  # The agent has been told of its pass already.
        self.first_part = 0  # This is the number, within the step, of its first pass.
        self.stack: tuple[Line, ...] = ()  # It was made from here, if it has been kept for later.
        self.loss: float | None = None  # The check has read this.
        self._untouched, self._structure = untouched, structure
        self._returned: Any = None

    def keep_for_later(self, stack: tuple[Line, ...]) -> None:
        """It may be run again after it has returned, by when the program may have refilled its own arrays."""
        self.stack = stack
        self.arguments = [each.copy() if isinstance(each, np.ndarray) else each for each in self.arguments]

    def take_back(self) -> None:
        """The state is still read from the arguments."""

    def finish(self, keep_update: bool) -> None:
        self.is_kept = keep_update

    def set_argument(self, place: int, numbers: Any) -> None:
        self.arguments[place] = array_like(self.arguments[place], numbers)
        self.is_edited = self.is_stale = True

    def set_output(self, place: int, numbers: Any) -> None:
        assert self.outputs is not None
        self.outputs[place], self._returned = array_like(self.outputs[place], numbers), None

    def run_untouched(self, waits: bool = False) -> None:
        try:
            returned = self._untouched()
            if waits:
                jax.block_until_ready(returned)
        except Exception as error:
            raise ProgramsOwnError(error) from None
        self.has_returned(returned)

    def has_returned(self, returned: Any) -> None:
        self._returned, self.outputs = returned, jax.tree.leaves(returned)

    def returned(self) -> Any:
        """This works whatever has become of the debugger."""
        if self.outputs is None:
            return self._untouched()
        if self._returned is not None:
            return self._returned
        return self.outputs if self._structure is None else self._structure.unflatten(self.outputs)

    def start(self, selection: Selection) -> Result:
        self.is_stale = False
        return self._guarded(lambda: variant_of(self.program, selection).run(self.arguments))

    def start_checked(self) -> Result:
        """Eager code has run already, and its loss and gradients are among its results."""
        program = self.program
        if program.compilation:
            return self.start(_ONLY_NUMBERS)
        outputs, totals = self._untouched(), NO_TOTALS
        values = dict(zip(program.flow.outputs, outputs, strict=True))
        for site in program.layout.passes[-1][1:]:
            totals = totals.plus(program, site.point, [values[node] for node in site.nodes])
        return Result(gather(program, totals, self.arguments, outputs), lambda _: outputs)

    def wait_for(self, result: Result) -> None:
        self.program.wait_seconds = self._guarded(lambda: wait_for(result.numbers, self.program.wait_seconds))

    def sample(self, selection: Selection) -> Sequence[Met | Turns]:
        if self.program.compilation:
            return self._guarded(lambda: jax.block_until_ready(self.start(selection).events))  # type: ignore[no-any-return]
        return self.run_again(selection.points).events

    def _guarded(self, run: Callable[[], _T]) -> _T:
        """If a variant fails, the program's own function shows whose error it is."""
        try:
            return run()
        except Exception:
            if self.outputs is None:
                self.run_untouched(waits=True)
            raise

    def run_again(self, points: frozenset[Point] = frozenset(), arguments: Values | None = None) -> Result:
        """It leaves no trace, and may be given other arguments."""
        program, arguments = self.program, self.arguments if arguments is None else arguments
        if program.compilation:
            return variant_of(program, Selection(points, bool(program.jaxpr.effects))).run(arguments)
        return Gatherer(program, sites_of(program, points), is_silent=True, points=points).result(arguments)

    def without_update(self, outputs: Values) -> Values:
        """Counters and keys move on, so the next batch is not drawn or dropped out as this one was."""
        program, outputs = self.program, list(outputs)
        for result in program.gradient_results:
            outputs[result] = zeros_like(outputs[result])
        for place, result in program.layout.pairs.items():
            if is_inexact(outputs[result].dtype):
                outputs[result] = array_like(outputs[result], self.arguments[place])
        return outputs


class Gatherer(Walker):
    """It gives what a variant would, for code that is not to be compiled."""

    def __init__(
        self, program: Program, sites: Sequence[Site], is_silent: bool, points: frozenset[Point] = frozenset()
    ) -> None:
        super().__init__(sites, is_silent)
        self._program, self._wanted = program, points
        self._totals, self._events = NO_TOTALS, list[Met]()

    def meet(self, point: Point, values: Values) -> Values:
        self._totals = self._totals.plus(self._program, point, values)
        if point in self._wanted:
            self._events.append(Met(values, point))
        return values

    def result(self, arguments: Values) -> Result:
        outputs = placed(self._program, self.run(self._program.jaxpr, arguments))
        return Result(gather(self._program, self._totals, arguments, outputs), lambda _: outputs, self._events)


def placed(program: Program, outputs: Values) -> Values:
    """Gives a walker's results as the compiled function would have returned them."""
    shardings = program.compilation.out_shardings if program.compilation else None
    shardings = shardings if isinstance(shardings, list) else [private.UNSPECIFIED] * len(outputs)
    pairs = zip(outputs, shardings, strict=True)
    return [
        jax.device_put(each, to) if isinstance(to, jax.sharding.Sharding) else jax.numpy.asarray(each)
        for each, to in pairs
    ]
