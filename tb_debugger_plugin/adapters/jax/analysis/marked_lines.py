"""No Python line runs when a jaxpr does. So a breakpoint on one is met after the last op that the line made."""

from ....agent.contract import MarkedLines
from ....schema.catalog import Line
from ...common.breakpoint_lines import hits_of
from .. import private
from ..tracing.taps import Point
from .dataflow import Site, Step
from .habits import stack_of
from .program import Program


def line_sites(program: Program, marked: MarkedLines) -> list[Site]:
    if program.marked_lines[0] != marked:
        program.marked_lines = marked, _find(program, marked)
    return program.marked_lines[1]


def _find(program: Program, marked: MarkedLines) -> list[Site]:
    """Ops that follow each other and were made beneath the same calls are one run of the line."""
    hits_in = hits_of(marked)
    sites: list[Site] = []
    running: dict[tuple[Line, ...], Step] = {}
    for step in program.flow.steps:
        if _is_of_a_derivative(program, step):
            continue
        hits = hits_in(stack_of(step))
        sites += [_site(each, running.pop(each)) for each in sorted(running.keys() - set(hits), key=len, reverse=True)]
        running |= dict.fromkeys(hits, step)
    return [*sites, *map(_site, running, running.values())]


def _is_of_a_derivative(program: Program, step: Step) -> bool:
    scopes = (scope for each in (*step.enclosing, step.equation) for scope in private.scopes_of(each))
    return id(step.equation) not in program.forward and "jvp" in scopes


def _site(stack: tuple[Line, ...], last: Step) -> Site:
    """The op of a function that JAX has traced once for all its callers is met where that function is called."""
    equation, enclosing = last.outermost(private.is_library_call)
    # A watch may name an op that the source does not mention only if it begins with a capital.
    name = str(equation.params.get("name") or equation.primitive.name).title().replace("_", "")
    return Site(Point("line", stack=stack, names=(name,)), last.outputs, equation, enclosing)
