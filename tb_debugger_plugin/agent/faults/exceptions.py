"""An exception that nothing caught, as a fault: its line, its layer, and the tensors that went in."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...schema.catalog import Line, library_line, user_line
from ...schema.origin import ChainOp, Operand, Origin, Phase
from ...tensors.summary import describe
from ..contract import Batch, CompletesBatches, ExplainsExceptions, FailedStep
from ..program import Program
from ..values import Value
from . import raising
from .diagnosis import Fault

_MOST_OPERANDS = 8
# A rank gets one of these errors because another has failed, so that one's exception is the fault to show.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Socket closed|Broken pipe|remote process exited|ncclRemoteError"
    r"|Collective ops is aborted|gloo/transport",
    re.IGNORECASE,
)
_PHASES: dict[Phase, re.Pattern[str]] = {
    "input": re.compile(r"/(torch/utils/data|tensorflow/python/data)/"),
    "backward": re.compile(r"/torch/autograd/(graph|__init__)|/tensorflow/python/eager/(backprop|imperative_grad)"),
    "optimizer": re.compile(r"/(torch/optim|keras/src/optimizers)/"),
}


class Inputs(NamedTuple):
    """What the exception's frames hold."""

    layer: str
    # The keys are the program's own words for them. A tensor that has no numbers has a description in their place.
    operands: Mapping[str, Value | str]
    batch: Mapping[str, Value]


def fault_of(error: Exception, raised: raising.Raised, inputs: Inputs, program: Program) -> Fault:
    step = next(
        filter(None, (each.failed_step(error) for each in ExplainsExceptions.among(program.adapters))), FailedStep()
    )
    layer, stack, given = inputs.layer, raised.stack, dict(inputs.operands)
    if op := step.op:
        values = {f"input {place} of {op.kernel}": flow.value for place, flow in enumerate(op.inputs) if flow.value}
        layer, stack, given = op.layer or layer, op.stack or stack, {**values} if values else given
    stack += program.wired_at.get(layer, ())
    operands, values = [], {}
    for place, (label, value) in enumerate(list(given.items())[:_MOST_OPERANDS]):
        name = f"origin.input{place}"
        if isinstance(value, Value):
            values[name], value = value, describe(value.dtype, value.shape, value.summary())
        operands.append(Operand(name, value, has_value=name in values, label=label))
    batch, examples = step.batch or (Batch(inputs.batch, program.steps.moment) if inputs.batch else None), step.examples
    for adapter in CompletesBatches.among(program.adapters):
        batch, examples = adapter.complete_batch(batch, examples) if batch else (batch, examples)
    line = user_line(stack)
    file, number = (line.file, line.line) if line else (None, None)
    origin = Origin(
        born="",
        chain=(ChainOp(raised.name, op.phase if op else _phase(stack), file, number, layer, library_line(stack)),),
        reached="",
        cause=raised.message,
        bad=0,
        size=0,
        inputs=tuple(operands),
        stack=stack,
        can_skip=False,
        rank=program.rank,
        received=program.job is not None and bool(_LOST_PEER.search(str(error))),
        ended_in=raised.name,
        kind="exception",
        examples=examples,
        traceback=raising.printed(error),
    )
    return Fault(origin, values, step.tensors, batch, raised.frames)


def _phase(stack: Sequence[Line]) -> Phase:
    files = " ".join(line.file.replace("\\", "/") for line in stack)
    return next((phase for phase, pattern in _PHASES.items() if pattern.search(files)), "forward")
