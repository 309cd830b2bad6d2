"""Calls that hold many steps, as a `scan` over an epoch does. Their loops are run in Python, one step at a time."""

from collections.abc import Callable
from typing import Any

from ....agent.contract import Agent
from .. import stacks
from ..analysis.dataflow import LOOPS
from ..analysis.function import TracedFunction
from ..tracing.backend import described
from ..tracing.taps import TapSpec
from ..values import device_of, value_of_array
from .interpreter import Interpreter, Values
from .variants import placed


class StepByStep(Interpreter):
    """An interpreter that runs the ops around the steps eagerly, and each step as a compiled call of its own."""

    def __init__(self, agent: Agent, function: TracedFunction, run_body: Callable[[Any, Values], Values]) -> None:
        requests = [each for each in function.taps if each.spec.is_a_request and not each.inside(*LOOPS, "cond")]
        super().__init__([*function.roles.looped, *requests])
        self._agent = agent
        self._function = function
        self._run_body = run_body

    def visit(self, spec: TapSpec, values: Values) -> Values:
        """Report one of `tbdbg`'s own calls, which is all that is seen around the steps."""
        agent = self._agent
        traced = stacks.beyond_here(spec.stack)
        if spec.role == "breakpoint":
            agent.break_here(traced)
        elif spec.role == "step":
            agent.request_step()
        else:
            agent.before_watch(spec.info.name)
            agent.listing.declare(described(spec.info, values[0], device_of(values[0])))
            agent.tensor_computed(spec.info.name, value_of_array(values[0]), traced=traced)
        return values

    def body(self, equation: Any, jaxpr: Any, inputs: Values) -> Values:
        return self._run_body(self._function.body(equation, jaxpr), inputs)

    def outputs(self, arguments: Values) -> Values:
        return placed(self._function, self.run(self._function.jaxpr, arguments))
