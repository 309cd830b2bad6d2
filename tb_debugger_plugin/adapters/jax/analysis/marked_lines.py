"""Line breakpoints in a jaxpr. No Python line runs there, so one is met after the last op that the line made."""

from ....agent.contract import MarkedLines
from ....schema.catalog import Line
from ...common.breakpoint_lines import hits_of
from .. import private
from ..tracing.taps import TapSpec
from .dataflow import Operation, Tap
from .function import TracedFunction


def line_taps(function: TracedFunction, marked: MarkedLines) -> list[Tap]:
    """Return a tap for each run of a marked line: ops that follow each other and were made beneath the same calls."""
    hits_in = hits_of(marked)
    taps: list[Tap] = []
    running: dict[tuple[Line, ...], Operation] = {}
    for operation in function.flow.operations:
        if _is_of_a_derivative(function, operation):
            continue
        hits = hits_in(operation.stack())
        taps += [_tap(each, running.pop(each)) for each in sorted(running.keys() - set(hits), key=len, reverse=True)]
        running |= dict.fromkeys(hits, operation)
    return [*taps, *map(_tap, running, running.values())]


def _is_of_a_derivative(function: TracedFunction, operation: Operation) -> bool:
    scopes = (scope for each in (*operation.enclosing, operation.equation) for scope in private.scopes_of(each))
    return id(operation.equation) not in function.forward and private.DERIVATIVE in scopes


def _tap(stack: tuple[Line, ...], last: Operation) -> Tap:
    """Return the tap after this op. One in a function that JAX has traced once for all callers is met at the call."""
    equation, enclosing = last.outermost(private.is_library_call)
    # A watch may name an op that the source does not mention only if it begins with a capital.
    name = equation.params["name"] if equation.primitive.name == "jit" else equation.primitive.name
    return Tap(TapSpec("line", stack=stack, names=(name.title().replace("_", ""),)), last.outputs, equation, enclosing)
