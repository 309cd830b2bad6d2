"""What an experiment answers with."""

from typing import Literal, NamedTuple

from ...schema.catalog import Line
from ...schema.health import LeakMap
from .dataflow import Node


class Found(NamedTuple):
    """An op whose result should not have changed."""

    evidence: str  # A sentence, which the one that names the op follows.
    remedy: str
    origin: Node
    stack: tuple[Line, ...]
    leak: LeakMap | None = None
    line: Line | None = None  # The mistake is here, and not at the op.


class NotFound(NamedTuple):
    """Any other outcome, as `Examined` has it."""

    outcome: Literal["passed", "not_applicable", "not_examined"]
    text: str


RESHAPE_REMEDY = "Swap axes with a transpose: a reshape only cuts the same memory anew."
COMPETING = NotFound("not_applicable", "tokens compete for experts, so each depends on the others by design")


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"
