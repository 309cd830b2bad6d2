"""Following non-finite values back to the op that computed the first of them."""

import itertools
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ....schema.catalog import Line
from ....schema.origin import Phase
from ....tensors.dtypes import Array, real
from ...values import Flaws, Value
from ...variables.frames import Kept

ARMED_LATE = "Run until NaN was armed in the middle of this step, so its earlier ops were not seen."
HELD_SINCE = "That was in step {}, and the model's state has held it since."

UNKNOWN_OP = "an unknown op"

_LISTED = 4
_ORDER = itertools.count()
# A tensor from outside that holds only -Inf is a mask, not bad data, if it goes through one of these.
_MASKING = re.compile(r"^add(_|v2)?$|baddbmm|where|select(v2)?$|masked|attention|softmax|logsumexp", re.IGNORECASE)


@dataclass(eq=False)
class Flow:
    """One input of an op, as it was when the op ran."""

    flaws: Flaws
    value: Value | None = None
    source: "TracedOp | None" = None
    overwritten: bool = False
    label: str = ""  # What the user knows it as: `bn.running_var`, "the output of fc" or "the model's input".


@dataclass(eq=False)
class TracedOp:
    """An op whose output holds a NaN or an Inf. With `entered`, it stands for such a value coming from outside."""

    op: str  # In the backward phase, the forward op.
    kernel: str  # The op that really ran.
    phase: Phase
    stack: tuple[Line, ...]
    flaws: Flaws
    output: Value | None
    inputs: list[Flow] = field(default_factory=list)
    only_moves: bool = False  # It fills, copies or selects.
    layer: str = ""
    cause: str = ""  # In place of the one worked out from its inputs.
    remark: str = ""  # It follows the origin's cause, if this op is on the chain.
    entered: str = ""  # What it is, such as "the weight fc.bias".
    is_data: bool = False  # It entered as a weight, so it is never a mask.
    received: bool = False  # It entered through a collective op.
    ignored_labels: int = 0  # The loss function before it, or it itself, had this many labels and ignored them all.
    is_unseen: bool = False  # It stands for ops that nobody watched, so the true origin may lie further back.
    output_overwritten: bool = False
    frames: Kept = ()  # These have the variables of the functions that were running it.
    order: int = field(default_factory=lambda: next(_ORDER))

    @property
    def computed(self) -> bool:
        if self.only_moves or self.entered:
            return False
        if self.flaws.nan and not any(flow.flaws.nan for flow in self.inputs):
            return True
        return not any(flow.flaws for flow in self.inputs)

    def causes(self) -> list["TracedOp"]:
        """Return the ops behind its bad inputs. A NaN that came in explains one going out, whatever Infs came too."""
        with_nan = [flow for flow in self.inputs if flow.flaws.nan]
        flows = with_nan if self.flaws.nan and with_nan else self.inputs
        return [flow.source for flow in flows if flow.flaws and flow.source]

    def shorten(self) -> None:
        """Keep of the chain that leads here only its origin."""
        origin = chain_to(self)[0]
        if origin is not self:
            self.inputs, self.only_moves = [Flow(self.flaws, source=origin)], True


def next_order() -> int:
    return next(_ORDER)


def entering(
    value: Value | None, flaws: Flaws, stack: tuple[Line, ...], what: str = "", received: bool = False
) -> TracedOp:
    op = TracedOp("input", "input", "input", stack, flaws, value, entered=what or "the tensor that came in")
    op.is_data, op.received = bool(what), received
    return op


def unseen(op: str, phase: Phase, stack: tuple[Line, ...], value: Value | None, flaws: Flaws, cause: str) -> TracedOp:
    return TracedOp(op, op, phase, stack, flaws, value, cause=cause, is_unseen=True)


def bad_rows(array: Array) -> list[int]:
    """Return the places along the first axis that hold a NaN or an Inf."""
    numbers = np.atleast_1d(real(array))
    return np.flatnonzero(~np.isfinite(numbers).all(tuple(range(1, numbers.ndim)))).tolist()


def listed(noun: str, items: Sequence[object]) -> str:
    """Return "row 3", or "rows 3, 5, 8, 9 and 12 more"."""
    rest = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return f"{noun}{'s' * (len(items) != 1)} {', '.join(map(str, items[:_LISTED]))}{rest}"


def tensor_of(layer: str, part: str) -> str:
    """Return "the model's output", "the input of fc" or "the output of layer 0"."""
    if layer in ("", "output"):
        return f"the model's {part}"
    return f"the {part} of {'layer ' * layer[0].isdigit()}{layer}"


def came_through(entry: TracedOp, loader: str, source: TracedOp) -> None:
    """Link what seemed to come from outside to its `source` in a loader. That chain was traced last, but ran first."""
    for op in chain_to(source):
        op.phase, op.order = "input", op.order - (1 << 62)
    entry.op = entry.kernel = loader
    entry.entered, entry.only_moves, entry.inputs = "", True, [Flow(entry.flaws, source=source)]


def relabel_after(end: TracedOp, order: int, phase: Phase) -> None:
    """Give this phase to the ops after `order`: the program's own on its gradients, as in clipping, or weights."""
    for op in chain_to(end):
        if op.phase == "forward" and op.order > order:
            op.phase = phase


def chain_to(end: TracedOp) -> list[TracedOp]:
    """Return the ops from the origin to `end`."""
    consumers: dict[TracedOp, TracedOp | None] = {end: None}
    pending = deque([end])
    while pending:
        op = pending.popleft()
        for cause in op.causes():
            if cause not in consumers:
                consumers[cause] = op
                pending.append(cause)

    def onward(op: TracedOp | None) -> list[TracedOp]:
        chain = []
        while op:
            chain.append(op)
            op = consumers[op]
        return chain

    def is_mask(op: TracedOp) -> bool:
        if op.is_data or op.flaws.nan:
            return False
        if op.output and op.output.shape == ():  # A constant.
            return True
        later = onward(op)[1:]
        way = later[: next((place for place, each in enumerate(later) if each.computed), len(later)) + 1]
        is_masking = any(_MASKING.search(each.kernel) for each in way)
        return is_masking and not any(each.flaws.pos_inf for each in (op, *way[:-1]))

    suspects = [op for op in consumers if op.computed or (op.entered and not is_mask(op))]
    # With no suspect, a filled-in Inf or NaN went all the way: the fill is all there is to show.
    return onward(min(suspects or consumers, key=lambda op: (op.received, op.order)))
