"""A call may hold many steps, as a `scan` over an epoch does. This runs its loops in Python, one step at a time."""

from collections.abc import Callable
from typing import Any

from ....agent.contract import Agent
from .. import lines, private
from ..analysis.dataflow import LOOPS, Dataflow
from ..analysis.names import Signature
from ..analysis.passes import passes_among
from ..analysis.program import Compilation, Program
from ..paths import numbered
from ..tracing.backend import described
from ..tracing.taps import Point
from ..values import device_of, value_of_array
from .call import placed
from .walker import Values, Walker


def body_of(outer: Program, equation: Any, jaxpr: Any) -> Program:
    """A loop's carry has the same path as an argument and as a result, so it is taken for state."""
    if id(jaxpr) not in outer.bodies:
        params = equation.params
        fixed = params.get("num_consts", params.get("body_nconsts", 0))
        carried = params.get("num_carry", len(jaxpr.out_avals)) if equation.primitive.name != "cond" else 0
        carry = [("carry", str(place)) for place in range(carried)]
        given = numbered("argument", len(jaxpr.in_avals))
        results = numbered("result", len(jaxpr.out_avals) - carried)
        signature = Signature([*given[:fixed], *carry, *given[fixed + carried :]], [*carry, *results])
        outer.bodies[id(jaxpr)] = Program(outer.name, jaxpr, signature, Compilation())
    return outer.bodies[id(jaxpr)]


def first_body(outer: Program) -> tuple[Program, int]:
    """Gives the outermost loop's body that has the first step in it, and how often it runs."""
    site = next(each.weights for each in outer.layout.passes if each.is_for_the_host)
    equation = next(each for each in site.enclosing if not private.body_of(each))
    params = equation.params
    bodies = params.get("branches") or [params.get("body_jaxpr") or params["jaxpr"]]
    jaxpr = next(each for each in bodies if passes_among(Dataflow(each).sites))
    return body_of(outer, equation, jaxpr), params.get("length", 1)


class StepByStep(Walker):
    """The ops around the steps run eagerly, and each step is a compiled call of its own."""

    def __init__(self, agent: Agent, program: Program, run_body: Callable[[Program, Values], Values]) -> None:
        steps = [each.weights for each in program.layout.passes if each.is_for_the_host]
        requests = [each for each in program.sites if each.point.is_a_request and not each.inside(*LOOPS, "cond")]
        super().__init__([*steps, *requests])
        self._agent, self._program, self._run_body = agent, program, run_body

    def meet(self, point: Point, values: Values) -> Values:
        """Around the steps only `tbdbg`'s own calls are reported."""
        agent, traced = self._agent, lines.beyond_here(point.stack)
        if point.role == "breakpoint":
            agent.break_here(traced)
        elif point.role == "step":
            agent.request_step()
        else:
            agent.before_watch(point.info.name)
            agent.listing.declare(described(point.info, values[0], device_of(values[0])))
            agent.tensor_computed(point.info.name, value_of_array(values[0]), traced=traced)
        return values

    def body(self, equation: Any, jaxpr: Any, inputs: Values) -> Values:
        return self._run_body(body_of(self._program, equation, jaxpr), inputs)

    def outputs(self, arguments: Values) -> Values:
        return placed(self._program, self.run(self._program.jaxpr, arguments))
