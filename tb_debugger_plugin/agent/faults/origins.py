"""Following non-finite values back to the op that computed the first of them."""

import itertools
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import structs

from ...schema.catalog import Line, user_line
from ...schema.origin import ChainOp, Operand, Origin, Phase
from ...tensors.queries import locate
from ...tensors.summary import describe
from ..values import Flaws, Value
from . import causes

ARMED_LATE = "Run until NaN was armed in the middle of this step, so its earlier ops were not seen."

_ORDER = itertools.count()
_LONGEST_CHAIN = 2_000
# A tensor from outside that holds only -Inf is a mask, not bad data, if it goes through one of these.
_MASKING = re.compile(r"^add(_|v2)?$|baddbmm|where|select(v2)?$|masked|attention|softmax|logsumexp", re.IGNORECASE)


@dataclass(eq=False)
class Flow:
    """One input of an op, as it was when the op ran."""

    flaws: Flaws
    value: Value | None = None
    source: "TracedOp | None" = None
    overwritten: bool = False


@dataclass(eq=False)
class TracedOp:
    """An op whose output holds a NaN or an Inf. `entered` stands for such a value coming from outside."""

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
    entered: str = ""  # What it is, such as "the weight fc.bias".
    is_data: bool = False  # It entered as a weight, so it is never a mask.
    received: bool = False  # It entered through a collective op.
    output_overwritten: bool = False
    order: int = field(default_factory=lambda: next(_ORDER))

    @property
    def computed(self) -> bool:
        if self.only_moves or self.entered:
            return False
        if self.flaws.nan and not any(flow.flaws.nan for flow in self.inputs):
            return True
        return not any(flow.flaws for flow in self.inputs)

    def causes(self) -> list["TracedOp"]:
        """A NaN that came in explains a NaN that goes out, whatever Infs came in beside it."""
        with_nan = [flow for flow in self.inputs if flow.flaws.nan]
        flows = with_nan if self.flaws.nan and with_nan else self.inputs
        return [flow.source for flow in flows if flow.flaws and flow.source]

    def shorten(self) -> None:
        """Keeps of the chain that leads here only its origin."""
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


@dataclass
class Fault:
    """An origin, with the values that its operands name."""

    origin: Origin
    values: dict[str, Value]

    def forbid_skip(self) -> None:
        self.origin = structs.replace(self.origin, can_skip=False)


def relabel_after(end: TracedOp, order: int, phase: Phase) -> None:
    """For a program's own ops on its gradients, such as clipping, or on its weights."""
    for op in chain_to(end):
        if op.phase == "forward" and op.order > order:
            op.phase = phase


def chain_to(end: TracedOp) -> list[TracedOp]:
    """From the origin to `end`."""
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


def diagnose(
    end: TracedOp,
    reached: str,
    wired_at: Mapping[str, tuple[Line, ...]],
    *,
    has_updated: bool = False,
    can_undo: bool = False,
    caveat: str = "",
) -> Fault:
    """`has_updated` says that it was found in a weight. With `can_undo`, an update that only passed it on is undone."""
    chain = chain_to(end)
    first = chain[0]
    weights_changed = has_updated and (first.phase == "optimizer" or not can_undo)
    stacks = [op.stack + wired_at.get(op.layer, ()) for op in chain]
    stack = stacks[0] = next(filter(None, stacks), ())
    values: dict[str, Value] = {}

    def operand(name: str, value: Value | None, overwritten: bool, at: tuple[int, ...] | None) -> Operand:
        if value is None or overwritten:
            return Operand(
                name, "overwritten by an in-place op" if overwritten else "not kept", None, overwritten, False
            )
        values[name] = value
        return Operand(name, describe(value.dtype, value.shape, value.summary()), at)

    output = None if first.output_overwritten else first.output
    summary = output.summary() if output else None
    at = locate(output.numpy(), "nan" if first.flaws.nan else "nonfinite") if output else None
    flows = [Flow(first.flaws, first.output, overwritten=first.output_overwritten)] if first.entered else first.inputs
    inputs = tuple(
        operand(f"origin.input{place}", flow.value, flow.overwritten, _place_in(flow, output, at))
        for place, flow in enumerate(flows)
    )
    links = list(map(_link, chain, stacks))
    # One forward op's gradient is often several kernels.
    links = [link for link, _ in itertools.groupby(links)]
    origin = Origin(
        born="NaN" if first.flaws.nan else "+Inf" if first.flaws.pos_inf else "-Inf",
        chain=tuple(links if len(links) <= _LONGEST_CHAIN else [*links[: _LONGEST_CHAIN - 1], links[-1]]),
        reached=reached,
        cause=_cause(first, output) + (f" The op is in {first.layer}." if first.layer not in ("", "output") else ""),
        bad=(summary.nan or summary.inf) if summary else 0,
        size=summary.size if summary else 0,
        inputs=inputs,
        output=operand("origin.output", first.output, first.output_overwritten, at),
        stack=stack,
        weights_changed=weights_changed,
        can_skip=not weights_changed,
        received=first.received,
        caveat=caveat,
    )
    return Fault(origin, values)


def _link(op: TracedOp, stack: tuple[Line, ...]) -> ChainOp:
    line = user_line(stack)
    return ChainOp(op.op, op.phase, line.file if line else None, line.line if line else None)


def _place_in(flow: Flow, output: Value | None, at: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """The element of an input behind the output's first bad one."""
    if flow.value is None or flow.overwritten or flow.value.dtype == "string":
        return None
    if output and flow.value.shape == output.shape:
        return at
    return locate(flow.value.numpy(), "nonfinite")


def _cause(op: TracedOp, output: Value | None) -> str:
    if op.cause:
        return op.cause
    if op.received:
        return "It was born on another rank, and came here through a collective op."
    if op.entered:
        return causes.of_entry(op.entered, output.summary() if output else None)
    arrays = [
        None if flow.value is None or flow.overwritten or flow.value.dtype == "string" else flow.value.numpy()
        for flow in op.inputs
    ]
    facts = causes.Facts(op.op, op.kernel, op.phase, arrays, output.dtype if output else "", op.flaws.nan)
    return causes.of_op(facts) if op.computed else f"{op.op} was given this value to fill in; no op computed it."
