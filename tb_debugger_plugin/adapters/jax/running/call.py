"""One call of a traced function, from its arguments to what it returns, and the ways in which it can be computed."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from ....schema.catalog import Line
from ..analysis.function import TracedFunction
from ..analysis.pairing import nearest_argument
from ..analysis.roles import Slot
from ..tracing.taps import TapSpec
from ..values import array_like, flaws_of, is_inexact
from .interpreter import Values
from .variants import Gatherer, Iterations, Result, Selection, Tapped, Variant, taps_of

_T = TypeVar("_T")
_ONLY_SUMMARY = Selection()


class ProgramsOwnError(BaseException):
    """A carrier that takes an error of the program's, which is its one argument, past the error boundary."""


class Call:
    """The flat arguments and outputs of one call. Nothing is applied until it returns, so any update can be dropped."""

    def __init__(self, function: TracedFunction, arguments: Values, original: Callable[[], Any], tree: Any = None):
        """`original` makes the call as the program asked for it, and gives a list, or a pytree of this `tree`."""
        self.function = function
        self.arguments = arguments
        self.outputs: Values | None = None
        self.is_edited = False
        self.is_stale = False  # It has been edited since it was last computed.
        self.stack: tuple[Line, ...] = ()  # It was made from here, if it has been kept for later.
        self._original = original
        self._tree = tree
        self._returned: Any = None
        self._early: Result | None = None
        self._with_effects: Result | None = None  # This run has had the effects, which must not come twice.

    def arrays_of(self, state: Sequence[Slot]) -> Values:
        """Return this state as it is now: as it was given, until the call has its outputs."""
        given, outputs = self.arguments, self.outputs
        return [given[each.place] if outputs is None or each.result is None else outputs[each.result] for each in state]

    def returned(self) -> Any:
        """Return what the program is to get, whatever has become of the debugger."""
        if self.outputs is None:
            if self._with_effects is None:
                return self._original()
            self.outputs = self._with_effects.outputs(True)
        if self._returned is not None:
            return self._returned
        return self.outputs if self._tree is None else self._tree.unflatten(self.outputs)

    def keep_for_later(self, stack: tuple[Line, ...]) -> None:
        """Prepare to be run again after returning, by when the program may have refilled its own arrays."""
        self.stack = stack
        self.arguments = [each.copy() if isinstance(each, np.ndarray) else each for each in self.arguments]

    def note_edit(self) -> None:
        self.is_edited = self.is_stale = True
        self._early = None

    def edit_argument(self, place: int, numbers: Any) -> None:
        self.arguments[place] = array_like(self.arguments[place], numbers)
        self.note_edit()

    def edit_output(self, place: int, numbers: Any) -> None:
        assert self.outputs is not None
        self.outputs[place] = array_like(self.outputs[place], numbers)
        self._returned = None

    def set_outputs(self, outputs: Values) -> None:
        self.outputs = outputs
        self._with_effects = None

    def set_returned(self, returned: Any) -> None:
        self._returned = returned
        self.outputs = jax.tree.leaves(returned)

    def run_original(self, waits: bool = False) -> None:
        self._early = None
        try:
            returned = self._original()
            if waits:
                jax.block_until_ready(returned)
        except Exception as error:
            raise ProgramsOwnError(error) from None
        self.set_returned(returned)

    def start_early(self) -> None:
        """Start a short checked step before it is reported, so that the device computes while Python does that.

        The variant donates nothing and has no effects, so its result is simply dropped if something else is needed.
        That is done before anything else is computed, since the result is as large as the state.
        """
        if self.function.jit_options and (variant := self.function.memoized(Variant, _ONLY_SUMMARY)).can_start_early:
            try:
                self._early = variant.run(self.arguments)
            except Exception:  # It comes again in `start`, within the step that it belongs to.
                return

    def start(self, selection: Selection) -> Result:
        self.is_stale = False
        self._early = None
        result = self._guarded(self.function.memoized(Variant, selection).run, self.arguments)
        if self.function.jaxpr.effects and not selection.skips_effects:
            self._with_effects = result
        return result

    def start_checked(self) -> Result:
        """Start computing the outputs and the summary. Eager code has run, and returned its loss and gradients."""
        function = self.function
        if function.jit_options:
            early, self._early = self._early, None  # A call that is kept for later must not hold its results.
            return early or self.start(_ONLY_SUMMARY)
        outputs = self._original()
        values = dict(zip(function.flow.outputs, outputs, strict=True))
        gatherer = Gatherer(function, (), _ONLY_SUMMARY)
        for tap in function.flow.passes()[-1][1:]:  # That of a saliency map is none of its own passes.
            gatherer.visit(tap.spec, [values[node] for node in tap.nodes])
        return gatherer.result(self.arguments, outputs)

    def wait_for(self, result: Result) -> None:
        self._guarded(result.wait, result.summary)

    def sample(self, specs: frozenset[TapSpec]) -> Sequence[Tapped | Iterations]:
        """Return these taps' tensors, or only their first rows, from a run without effects."""
        if not self.function.jit_options:
            return self.run_again(specs).tapped
        self._early = None
        variant = self.function.memoized(Variant, Selection(specs, skips_effects=True, is_sample=True))
        tapped = variant.run(self.arguments).tapped
        jax.block_until_ready(tapped)
        return tapped

    def _guarded(self, run: Callable[[Any], _T], argument: Any) -> _T:
        """Run a variant, or wait for one. If that fails, the program's own function shows whose error it is."""
        try:
            return run(argument)
        except Exception:
            if self.outputs is None:
                self.run_original(waits=True)
            raise

    def interpret(self, gatherer: Gatherer) -> Result:
        """Compute it one op at a time, with all edits so far."""
        self._early = None
        result = gatherer.interpret(list(self.arguments))
        self.is_stale = False
        return result

    def run_again(self, specs: frozenset[TapSpec] = frozenset(), arguments: Values | None = None) -> Result:
        """Compute it once more, without effects and perhaps on other arguments. The call itself stays as it is."""
        function = self.function
        arguments = self.arguments if arguments is None else arguments
        if function.jit_options:
            return function.memoized(Variant, Selection(specs, bool(function.jaxpr.effects))).run(arguments)
        return Gatherer(function, taps_of(function, specs), Selection(specs, True)).interpret(arguments)

    def working_bytes(self) -> float:
        """Return the memory that its check has taken. Eager code has kept all that a replay of it does."""
        return self.function.memoized(Variant, _ONLY_SUMMARY).working_bytes if self.function.jit_options else math.inf

    def without_update(self, outputs: Values) -> Values:
        """Return the outputs of a skipped update. Counters and keys move on, so the next batch is drawn anew."""
        outputs = list(outputs)
        for result in self.function.gradient_results():
            outputs[result] = array_like(outputs[result], np.zeros(outputs[result].shape, outputs[result].dtype))
        for place, result in self.function.roles.pairs.items():
            if is_inexact(outputs[result].dtype):
                outputs[result] = array_like(outputs[result], self.arguments[place])
        # A moving average whose argument and result share no name is not known for state, but must not stay NaN.
        for result, node in enumerate(self.function.flow.outputs if self.function.role == "gradient" else ()):
            if node.aval.shape and flaws_of(outputs[result]) and (source := nearest_argument(node)) is not None:
                outputs[result] = array_like(outputs[result], self.arguments[source])
        return outputs
