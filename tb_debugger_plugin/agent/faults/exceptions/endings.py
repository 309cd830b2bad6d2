"""The fault behind the error that has ended a program: a non-finite value that it died of, or the error itself."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from ....schema.origin import Origin
from ...contract import ExplainsExceptions, OriginTrace, Suspect
from ...program import Program
from ...stacks import current_stack
from ..diagnosis import NOT_EXPLAINED, Fault, link_at
from ..nonfinite.unused import UnusedValues
from . import tracebacks


def nonfinite_behind(
    error: BaseException,
    program: Program,
    unused: UnusedValues,
    diagnose: Callable[[Callable[[Suspect], OriginTrace], Suspect], Fault],
) -> Fault | None:
    """Return the fault of the non-finite value that the program died of, whoever raised the error."""
    latest: Callable[[], Fault | None] = unused.latest or (lambda: None)
    if not tracebacks.is_about_numbers(error):
        has_just_seen_one = any(moment.batch is None for _, moment in unused.waiting)
        return latest() if has_just_seen_one and tracebacks.is_giving_up(error) else None
    fault = latest() if unused.waiting else None
    for adapter in ExplainsExceptions.among(program.adapters):
        with program.error_boundary.attempt("explain an exception"):
            if fault is None and (trace := adapter.trace_failure(error)):
                fault = diagnose(lambda _: trace, Suspect("value", type(error).__name__, None))
    return fault or latest()


def ended_by(error: BaseException, fault: Fault) -> Fault:
    origin = structs.replace(fault.origin, can_skip=False, ended_in=type(error).__name__)
    return replace(fault, origin=origin, frames=tracebacks.read(error).frames)


def as_fault(error: Exception, program: Program, diagnose: Callable[[Exception], Fault]) -> Fault:
    """Explain an exception. If that fails, it is a fault all the same."""
    with program.error_boundary.attempt("explain an exception") as attempt:
        fault = diagnose(error)
    if not attempt.failure:
        return fault
    name, stack, rank = type(error).__name__, current_stack(), program.rank
    cause, chain = NOT_EXPLAINED.format(attempt.failure), (link_at(name, "forward", stack, ""),)
    return Fault(Origin("", chain, "", cause, 0, 0, can_skip=False, rank=rank, ended_in=name, kind="exception"), {})
