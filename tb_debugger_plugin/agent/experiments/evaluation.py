"""The experiment on evaluation: `random-in-eval`."""

from collections.abc import Callable, Sequence

from ...tensors.dtypes import Array
from ..contract import ForwardPass
from . import blocks
from .dataflow import Dataflow, makers
from .results import Found, NotFound, percent
from .runs import Run

_OF_CODE = "Let it follow the mode: use a dropout layer that the model owns, or pass on its `training` flag."
_OF_CALLER = "Put the model into evaluation mode for this call, and back afterwards."


def random_in_eval(evaluations: Sequence[ForwardPass], trained: Callable[[], Dataflow]) -> Found | NotFound:
    """Look for dropout on the way to an evaluation's outputs. Other noise, such as a VAE's, is meant."""
    for forward in evaluations:
        flow = Dataflow(forward)
        if dropout := next((each for each in makers(flow.used) if each.is_dropout), None):
            one, other = (
                Run[Array](forward, flow, flow.ends, lambda _, value: blocks.thinned(value, ()), located=[dropout])
                for _ in range(2)
            )
            pairs = [(each, other.values.get(tensor, each)) for tensor, each in one.values.items()]
            size = max((blocks.relative_change(*it) for it in pairs if it[0].shape == it[1].shape), default=0)
            if not size:  # Its rate is 0, or a flag has turned it off.
                continue
            line = forward.left_in_training_at
            evidence = "Dropout is on in this evaluation" if line else "Dropout stays on in evaluation"
            evidence += f": two runs on the same batch differ by {percent(size)}."
            return Found(evidence, _OF_CALLER if line else _OF_CODE, dropout, one.stacks.get(dropout, ()), line=line)
    if evaluations:
        return NotFound("passed", "no dropout reaches the outputs in evaluation")
    if not any(each.is_dropout for each in makers(trained().used)):
        return NotFound("not_applicable", "the model has no dropout")
    return NotFound("not_examined", "no evaluation that can be run again has been seen yet")
