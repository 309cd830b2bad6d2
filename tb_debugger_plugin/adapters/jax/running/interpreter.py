"""Running a jaxpr one equation at a time. Only the bodies in which something is to be seen are entered."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from .. import private
from ..analysis.dataflow import Tap
from ..tracing.taps import TapSpec, passed_on, tap_p

Values = list[Any]


class Interpreter:
    """An eager run of a jaxpr, with Python's loops and branches for JAX's. A subclass gives it a purpose."""

    def __init__(self, taps: Iterable[Tap] = (), skips_effects: bool = False) -> None:
        self._skips_effects = skips_effects  # The call has run before, so `jax.debug.print` and its like are left out.
        self._specs: dict[int, dict[TapSpec, None]] = defaultdict(dict)
        self._entered: set[int] = set()
        for tap in taps:
            self._specs[id(tap.equation)][tap.spec] = None
            self._entered.update(map(id, tap.enclosing))

    def visit(self, spec: TapSpec, values: Values) -> Values:
        """Return the values to go on with."""
        return values

    def enters(self, equation: Any) -> bool:
        return id(equation) in self._entered or (self._skips_effects and bool(equation.effects))

    def bind(self, equation: Any, inputs: Values) -> Values:
        return private.bind(equation, inputs)

    def constant(self, value: Any) -> Any:
        return value

    def run(self, closed: Any, inputs: Sequence[Any]) -> Values:
        jaxpr, known = self.opened(closed, inputs)
        return self.run_equations(jaxpr.eqns, known, jaxpr.outvars)

    def opened(self, closed: Any, inputs: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
        jaxpr, constants = private.opened(closed)
        values = [*map(self.constant, constants), *inputs]
        return jaxpr, dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def run_equations(self, equations: Sequence[Any], known: dict[Any, Any], kept: Sequence[Any]) -> Values:
        """Add their results to `known`, and return the `kept` values. Any other is let go after its last use."""
        last = {id(atom): equation for equation in equations for atom in (*equation.outvars, *equation.invars)}
        last.update(dict.fromkeys(map(id, kept)))
        for equation in equations:
            self.keep(known, equation.outvars, self._step(equation, read(known, equation.invars)))
            for atom in (*equation.invars, *equation.outvars):
                if last[id(atom)] is equation and not isinstance(atom, Literal) and atom in known:
                    del known[atom]
        return read(known, kept)

    def keep(self, known: dict[Any, Any], variables: Sequence[Any], values: Values) -> None:
        known.update(zip(variables, values, strict=True))

    def _step(self, equation: Any, inputs: Values) -> Values:
        is_tap = equation.primitive is tap_p
        values = inputs if is_tap else self.equation(equation, inputs)
        for spec in self._specs.get(id(equation), ()):
            if spec.role == "operands":
                self.visit(spec, inputs)
            else:
                values = self.visit(spec, values)
        return passed_on(equation.params["spec"], values) if is_tap else values

    def equation(self, equation: Any, inputs: Values) -> Values:
        if self.enters(equation):
            if body := private.body_of(equation):
                return self.run(body, inputs)
            if (loop := private.loop_of(equation)) and loop.length != 0:
                return (self.while_loop if loop.length is None else self.scan)(equation, loop, inputs)
            if equation.primitive.name == "cond":
                return self.cond(equation, inputs)
        if self._skips_effects and equation.effects and not equation.outvars:
            return []
        return self.bind(equation, inputs)

    def body(self, equation: Any, jaxpr: Any, inputs: Values) -> Values:
        """Run one iteration of a loop, or the branch that is taken."""
        return self.run(jaxpr, inputs)

    def row(self, stacked: Any, iteration: int) -> Any:
        return jax.lax.dynamic_index_in_dim(stacked, iteration, keepdims=False)

    def stacked(self, rows: Values) -> Any:
        return jnp.stack(rows)

    def scan(self, equation: Any, loop: private.Loop, inputs: Values) -> Values:
        fixed, carry, sequences = loop.split(inputs)
        results: list[Values] = [[]] * len(loop.order)
        for iteration in loop.order:
            rows = [self.row(each, iteration) for each in sequences]
            outputs = self.body(equation, loop.body, [*fixed, *carry, *rows])
            carry, results[iteration] = outputs[: len(carry)], outputs[len(carry) :]
        return [*carry, *(self.stacked(list(each)) for each in zip(*results, strict=True))]

    def while_loop(self, equation: Any, loop: private.Loop, inputs: Values) -> Values:
        """Run a `while`. Under `vmap` its test has an answer for each example, and a finished one keeps its values."""
        fixed, carry, _ = loop.split(inputs)
        while jnp.any(goes_on := self.run(loop.test, [*inputs[: loop.tested], *carry])[0]):
            outputs = self.body(equation, loop.body, [*fixed, *carry])
            carry = self.chosen(goes_on, outputs, carry) if jnp.ndim(goes_on) else outputs
        return carry

    def chosen(self, goes_on: Any, new: Values, old: Values) -> Values:
        masks = (jax.lax.broadcast_in_dim(goes_on, jnp.shape(each), range(goes_on.ndim)) for each in new)
        return list(map(jax.lax.select, masks, new, old))

    def cond(self, equation: Any, inputs: Values) -> Values:
        branches = equation.params["branches"]
        return self.body(equation, branches[min(int(inputs[0]), len(branches) - 1)], inputs[1:])


def read(known: dict[Any, Any], atoms: Iterable[Any]) -> Values:
    return [each.val if isinstance(each, Literal) else known[each] for each in atoms]
