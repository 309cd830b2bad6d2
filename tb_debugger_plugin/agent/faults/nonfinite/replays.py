"""What the user is told after a replay, and the limits that every framework's replay shares."""

from ....schema.catalog import Line
from ....schema.origin import Phase
from ....tensors.limits import MIB
from ...contract import Agent, Suspect
from ...values import Flaws, Value
from .origins import UNKNOWN_OP, TracedOp, unseen

SHOWN_BYTES = 512 * MIB  # A replay keeps this much of the step's tensors for the stop.
TOLERANCE = 0.05  # Its numbers may differ by this share, since fused kernels and sums in any order round differently.

DIFFERS = "Running the step again gave the fault but other numbers, so this may not be the first run's origin."
NOT_REPRODUCED = "Running the step again did not reproduce the fault, so its origin is unknown."

_NOT_ALL_SHOWN = (
    f"Some of the step's tensors were left out: the limit is {SHOWN_BYTES // MIB} MiB, or less on a full disk. "
    "Set a breakpoint on one to see its value."
)
_PHASES: dict[str, Phase] = {"gradient": "backward", "weight": "optimizer"}


def could_not_run(reason: object, was_tried: bool = True) -> str:
    """Return the caveat for a replay that has failed, or that was out of the question."""
    return f"The step {'could not' if was_tried else 'cannot'} be run again to find the origin: {reason}."


def phase_of(bad: Suspect) -> Phase:
    """Return the phase that a suspect's kind suggests, for when its origin is not known."""
    return _PHASES.get(bad.kind, "forward")


def unknown_origin(
    bad: Suspect, value: Value | None, stack: tuple[Line, ...], cause: str = "", phase: Phase | None = None
) -> TracedOp:
    """Return what stands for the origin where a replay has not shown it. The suspect's kind suggests the phase."""
    flaws = value.flaws() if value else Flaws(nan=True)
    phase = phase or phase_of(bad)
    return unseen(UNKNOWN_OP, phase, stack, value, flaws, cause or f"It reached {bad.name}.")


def tell_overflow(agent: Agent, has_overflowed: bool) -> None:
    """Say in the tab that not all of the replay's tensors found room, or withdraw that."""
    agent.listing.notice("replayed", _NOT_ALL_SHOWN if has_overflowed else "")
