"""Finding a classifier's scores in the autograd graph of its loss."""

import itertools
import re
from typing import Any

from ...agent.contract import Agent
from . import private
from .dataflow import nodes_behind
from .values import TorchValue, is_readable, unobserved

# Each op has what the agent calls its scores, and the name that it saves them under.
_SCORES = {
    "LogSoftmax": ("logits", "result"),
    "Logsumexp": ("logits", "self"),
    "Softmax": ("softmax", "result"),
    "BinaryCrossEntropyWithLogits": ("binary_logits", "self"),
}
_PRODUCT = re.compile(r"(Addm|Baddbm|Bm|M)m|Convolution|Linear|Matmul")
_MOST_NODES = 200


@unobserved
def report_scores(agent: Agent, loss: Any) -> None:
    """Report the scores that no layer follows, as one does an attention's."""
    nodes = nodes_behind(loss.grad_fn, is_followed=lambda node: not _PRODUCT.match(node.name()))
    for node in itertools.islice(nodes, _MOST_NODES):
        kind, name = _SCORES.get(node.name().partition("Backward")[0], ("", ""))
        if kind and is_readable(scores := private.saved_tensor(node, name)) and private.is_dense(scores):
            axis = private.saved_axis(node)
            agent.health.data.scores(kind, TorchValue(scores.movedim(axis, -1) if scores.ndim else scores))
