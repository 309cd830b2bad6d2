"""Turning a chain of non-finite values into the origin that the user is shown."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FrameType

from msgspec import structs

from ...schema.catalog import Line, library_line, user_line
from ...schema.moment import Moment
from ...schema.origin import ChainOp, Examples, Operand, Origin, Phase
from ...tensors.queries import locate
from ...tensors.summary import describe
from ..contract import Adapter, Batch, CompletesBatches, OriginTrace, Suspect
from ..program import Program
from ..stacks import current_stack
from ..values import Value
from ..variables.frames import Kept
from . import examples
from .nonfinite import causes, remedies, replays
from .nonfinite.origins import UNKNOWN_OP, Flow, TracedOp, chain_to

_LONGEST_CHAIN = 2_000
_UNTRACED = "Some op could not be traced, so the true origin may lie further back: {}."
NOT_EXPLAINED = "The debugger could not explain it: {}."


@dataclass(frozen=True)
class Fault:
    """An origin, with the values that its operands name and any tensors that a replay gave."""

    origin: Origin
    values: dict[str, Value]
    tensors: Sequence[tuple[str, Value, Moment]] = ()
    batch: Batch | None = None
    frames: Sequence[tuple[FrameType, int]] = ()  # An exception keeps these alive. Each has its line, outermost first.
    kept_frames: Kept = ()  # A replay has kept these as they were at the origin.


def diagnose(trace: OriginTrace, bad: Suspect, program: Program, losses: Sequence[float], *, can_undo: bool) -> Fault:
    """Word a trace as a fault. With `can_undo` the update can be taken back."""
    chain = chain_to(trace.end)
    first = chain[0]
    is_written = bad.kind == "weight" and not (can_undo or first.is_data)
    weights_changed = is_written or (first.phase == "optimizer" and not (can_undo and trace.is_only_tried))
    stacks = [op.stack + program.wired_at.get(op.layer, ()) for op in chain]
    stack = stacks[0] = next(filter(None, stacks), ())
    values: dict[str, Value] = {}

    def operand(name: str, flow: Flow, at: tuple[int, ...] | None) -> Operand:
        if (value := flow.value) is None or flow.overwritten:
            why = "overwritten by an in-place op" if flow.overwritten else "not kept"
            return Operand(name, why, None, flow.overwritten, False, flow.label)
        values[name] = value
        return Operand(name, describe(value.dtype, value.shape, value.summary()), at, label=flow.label)

    output = None if first.output_overwritten else first.output
    summary = output.summary() if output else None
    at = locate(output.numpy(), "nan" if first.flaws.nan else "nonfinite") if output else None
    result = Flow(first.flaws, first.output, overwritten=first.output_overwritten)
    flows = [result] if first.entered else first.inputs
    inputs = tuple(operand(f"origin.input{place}", x, _place_in(x, output, at)) for place, x in enumerate(flows))
    links = [link_at(op.op, op.phase, each, op.layer) for op, each in zip(chain, stacks, strict=True)]
    # One forward op's gradient is often several kernels.
    links = [link for link, _ in itertools.groupby(links)]
    cause = _cause(first, output)
    mistake, remedy = remedies.advise(first, cause, bad, losses)
    remarks = [*(op.remark for op in chain), trace.remark]
    where = f"The op is in {first.layer}." if first.layer not in ("", "output") else ""
    untraced = program.error_boundary.live_tracing.failure
    origin = Origin(
        born="NaN" if first.flaws.nan else "+Inf" if first.flaws.pos_inf else "-Inf",
        chain=tuple(links if len(links) <= _LONGEST_CHAIN else [*links[: _LONGEST_CHAIN - 1], links[-1]]),
        reached=bad.name,
        cause=" ".join(filter(None, [cause, mistake, *remarks, where])),
        bad=(summary.nan or summary.inf) if summary else 0,
        size=summary.size if summary else 0,
        inputs=inputs,
        output=operand("origin.output", result, at),
        stack=stack,
        weights_changed=weights_changed,
        can_skip=not weights_changed,
        rank=program.rank,
        received=first.received,
        caveat=trace.caveat or (untraced and _UNTRACED.format(untraced)),
        remedy=remedy,
        examples=trace.examples or examples.unknown("the batch of this step was not seen"),
    )
    return Fault(origin, values, trace.tensors, trace.batch, kept_frames=first.frames)


def undiagnosed(bad: Suspect, failure: str, program: Program, *, can_undo: bool) -> Fault:
    """Return what is known of a non-finite value whose diagnosis has failed. It reads no tensor."""
    stack, weights_changed = current_stack(), bad.kind == "weight" and not can_undo
    origin = Origin(
        born="NaN or Inf",
        chain=(link_at(UNKNOWN_OP, replays.phase_of(bad), stack, ""),),
        reached=bad.name,
        cause=f"It reached {bad.name}.",
        bad=0,
        size=0,
        stack=stack,
        weights_changed=weights_changed,
        can_skip=not weights_changed,
        rank=program.rank,
        caveat=NOT_EXPLAINED.format(failure),
    )
    return Fault(origin, {})


def of_inference(fault: Fault) -> Fault:
    """Return the fault as one at which no update is at stake."""
    return replace(fault, origin=structs.replace(fault.origin, is_inference=True, can_skip=False))


def completed(batch: Batch, named: Examples | None, adapters: Sequence[Adapter]) -> tuple[Batch, Examples | None]:
    """Add what the libraries above the framework know of a batch and its examples."""
    for adapter in CompletesBatches.among(adapters):
        batch, named = adapter.complete_batch(batch, named)
    return batch, named


def link_at(op: str, phase: Phase, stack: tuple[Line, ...], layer: str) -> ChainOp:
    line = user_line(stack)
    return ChainOp(op, phase, line.file if line else None, line.line if line else None, layer, library_line(stack))


def _place_in(flow: Flow, output: Value | None, at: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """Return the element of an input that is behind the output's first bad one."""
    if (value := _readable(flow)) is None:
        return None
    return at if output and value.shape == output.shape else locate(value.numpy(), "nonfinite")


def _readable(flow: Flow) -> Value | None:
    return None if flow.value is None or flow.overwritten or flow.value.dtype == "string" else flow.value


def _cause(op: TracedOp, output: Value | None) -> str:
    if op.cause:
        return op.cause
    if op.received:
        return "It was born on another rank, and came here through a collective op."
    if op.entered:
        return causes.of_entry(op.entered, output.numpy() if output else None, op.is_data)
    arrays = [each.numpy() if each else None for each in map(_readable, op.inputs)]
    dtype = output.dtype if output else ""
    labels = [flow.label for flow in op.inputs]
    facts = causes.Facts(op.op, op.kernel, op.phase, arrays, dtype, op.flaws.nan, op.ignored_labels, labels)
    return causes.of_op(facts) if op.computed else f"{op.op} was given this value to fill in; no op computed it."
