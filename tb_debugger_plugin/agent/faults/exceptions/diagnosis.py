"""An exception that nothing caught, as a fault: its line, its layer, and the tensors that went in."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ....schema.origin import Operand, Origin, Phase
from ....tensors.summary import describe
from ...contract import Batch, CompletesBatches, ExplainsExceptions, FailedStep
from ...program import Program
from ...values import Value
from ..diagnosis import Fault, link_at
from . import tracebacks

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


def fault_of(error: Exception, raised: tracebacks.Raised, inputs: Inputs, program: Program) -> Fault:
    steps = (each.failed_step(error) for each in ExplainsExceptions.among(program.adapters))
    step = next(filter(None, steps), FailedStep())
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
    files = " ".join(line.file.replace("\\", "/") for line in stack)
    phase: Phase = next((each for each, pattern in _PHASES.items() if pattern.search(files)), "forward")
    origin = Origin(
        born="",
        chain=(link_at(raised.name, op.phase if op else phase, stack, layer),),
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
        traceback=tracebacks.printed(error),
    )
    return Fault(origin, values, step.tensors, batch, raised.frames)
