"""This gives Health what it needs of a sampled PyTorch step.

It reads the autograd graph, and watches no op as it runs: under a dispatch mode some ops would round in another way.
"""

import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ....agent.contract import Agent
from ....agent.stacks import resolved, user_stack
from ....schema.catalog import Line, TensorInfo, user_line
from ...common.op_graph import OpGraph, describe_double_softmax
from .. import private
from ..recording.calls import Call
from ..values import TorchValue, is_readable

_ACTIVATIONS = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_ACTIVATION_MODULES = ("ReLU", "Tanh", "Sigmoid")
_COMPARISON = re.compile(r"(__r?)?(sub|mul)(__)?|(mse|l1|smooth_l1|huber)_loss")
# Each of these takes logits or their logarithms, and is wrong after any of the ops that it is listed with.
_TAKING_LOGITS = {
    "LogSoftmax": ("Softmax", "Sigmoid"),
    "NllLoss": ("Softmax",),
    "NllLoss2D": ("Softmax",),
    "BinaryCrossEntropyWithLogits": ("Sigmoid", "Softmax"),
}
_LAYERS, _TAG = "tb_debugger_layers", "tb_debugger"
_GRAPHS_ALIVE = 3
_NODES_TAGGED = 64
_MOST_NODES = 100_000


class _Tag:
    """It lives exactly as long as the autograd node that it is stored in."""


def _type_of(node: Any) -> str:
    return str(node.name().partition("Backward")[0])


def _inputs_of(node: Any) -> list[Any]:
    """Leaves out the weights' own nodes, which outlive a step."""
    return [each for each, _ in node.next_functions if each is not None and each.next_functions]


_GRAPH = OpGraph(_type_of, _inputs_of, lambda node: node.metadata.get(_LAYERS, ()))


class GraphRules:
    """It notices activations, probabilities in the place of logits, broadcast losses and growing graphs."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._graphs: weakref.WeakKeyDictionary[_Tag, int] = weakref.WeakKeyDictionary()

    def tensor_named(self, info: TensorInfo, tensor: Any) -> None:
        if info.kind not in ("input", "activation") or not private.is_dense(tensor):
            return
        self._agent.health.output(info.name, value := TorchValue(tensor))
        if (node := tensor.grad_fn) is not None and info.kind == "activation":
            node.metadata.setdefault(_LAYERS, []).append(info.name)
            if info.op in _ACTIVATION_MODULES:  # Its result is at hand now, even if the graph will not keep that.
                self._agent.health.activation(info.op.lower(), _GRAPH.layers_behind(node), value)

    def call_recorded(self, call: Call, args: Any, result: Any) -> None:
        """An op or a loss module has run outside any model."""
        with private.unobserved():
            self._check_broadcast(call, args, result)

    def _check_broadcast(self, call: Call, args: Any, result: Any) -> None:
        pair = [each for each in args[:2] if isinstance(each, torch.Tensor) and private.is_dense(each)]
        is_comparison = _COMPARISON.fullmatch(call.name) if call.role == "op" else not call.input_name
        if not (is_comparison and len(pair) == 2 and pair[0].requires_grad != pair[1].requires_grad):
            return
        square, root = (pair[0].numel(),) * 2, getattr(result, "grad_fn", None)
        is_broadcast = root and sorted(each.ndim for each in pair) == [1, 2]
        if is_broadcast and any(square in private.output_shapes(each) for each in _nodes_behind(root, call.first_node)):
            shapes, line = [tuple(each.shape) for each in pair], user_line(resolved(call.stack))
            self._agent.health.check_broadcast(call.name.strip("_"), shapes, self._agent.moment.step, line)

    def note_loss(self, loss: Any, calls: list[Call]) -> None:
        if loss.grad_fn is None:
            return
        health, nodes = self._agent.health, list(_nodes_behind(loss.grad_fn))
        for node in nodes:
            kind = _type_of(node)
            if (
                kind in _ACTIVATIONS
                and is_readable(result := private.saved_tensor(node, "result"))
                and private.is_dense(result)
            ):
                health.activation(_ACTIVATIONS[kind], _GRAPH.layers_behind(node), TorchValue(result))
            logits = node.next_functions[0][0] if kind in _TAKING_LOGITS else None
            if logits and (source := _GRAPH.source_of(logits)) in _TAKING_LOGITS[kind]:
                health.symptom("double_softmax", describe_double_softmax(source), _line_of(node, calls))
        self._check_growth(nodes[:_NODES_TAGGED])

    def _check_growth(self, nodes: list[Any]) -> None:
        step = self._agent.moment.step
        alive = {each for each in self._graphs.values() if each != step}
        if len(alive) >= _GRAPHS_ALIVE:
            text = (
                f"The autograd graph grows at every step: those of {len(alive)} earlier steps are still alive. "
                "Something keeps the loss or a hidden state without .detach() or .item()."
            )
            self._agent.health.find("growing_graph", step, text, user_line(user_stack()))
        for node in nodes:
            self._graphs.setdefault(node.metadata.setdefault(_TAG, _Tag()), step)


def _nodes_behind(root: Any, first: int = 0) -> Iterator[Any]:
    """Gives the nodes from number `first` on, the nearest first."""
    nodes, seen = [root], {root}
    for node in nodes:
        yield node
        new = [each for each in _inputs_of(node) if each not in seen and private.sequence_number(each) >= first]
        if len(nodes) < _MOST_NODES:
            seen.update(new)
            nodes += dict.fromkeys(new)


def _line_of(node: Any, calls: list[Call]) -> Line | None:
    """Gives the line of the top-level call that made the node."""
    number = private.sequence_number(node)
    call = next((each for each in reversed(calls) if each.first_node <= number < (each.end_node or 0)), None)
    return user_line(resolved(call.stack) if call else user_stack())
