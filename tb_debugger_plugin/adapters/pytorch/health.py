"""This looks between PyTorch's modules for what the Health view needs."""

import weakref
from typing import Any

import torch

from ...agent.contract import Agent
from ...agent.stacks import user_stack
from ...schema.catalog import user_line
from ..layers import Nesting
from . import private
from .values import TorchValue, is_readable, lasting_key

_ACTIVATIONS = frozenset({"relu", "tanh", "sigmoid"})
_COMPARISONS = frozenset({"sub", "mul", "mse_loss", "smooth_l1_loss", "huber_loss"})
_GRAPHS_ALIVE = 3
_NODES_TAGGED = 64


class _Tag:
    """It lives exactly as long as the autograd node that it is stored in."""


class HealthProbe:
    """It notices activations, broadcast losses and growing graphs in a sampled step."""

    def __init__(self, agent: Agent, nesting: Nesting) -> None:
        self._agent, self._nesting = agent, nesting
        self._graphs: weakref.WeakKeyDictionary[_Tag, int] = weakref.WeakKeyDictionary()

    def observe(self, op: str, args: Any, result: Any) -> None:
        op = op.removesuffix("_")
        if op in _ACTIVATIONS and not private.in_backward() and is_readable(result) and result.layout == torch.strided:
            keys = lasting_key(args[0]), lasting_key(result)
            self._agent.health.activation(op, *keys, TorchValue(result))
        elif op in _COMPARISONS and not private.in_backward() and not self._nesting.in_model:
            pair = [each for each in args[:2] if isinstance(each, torch.Tensor)]
            if len(pair) == 2 and pair[0].requires_grad != pair[1].requires_grad:
                shapes = [_before_expanding(each) for each in pair]
                self._agent.health.check_broadcast(op, shapes, self._agent.moment.step, user_line(user_stack()))

    def note_loss(self, loss: Any) -> None:
        if loss.grad_fn is None:
            return
        step = self._agent.moment.step
        alive = {each for each in self._graphs.values() if each != step}
        if len(alive) >= _GRAPHS_ALIVE:
            text = (
                f"The autograd graph grows at every step: those of {len(alive)} earlier steps are still alive. "
                "Something keeps the loss or a hidden state without .detach() or .item()."
            )
            self._agent.health.find("growing_graph", step, text, user_line(user_stack()))
        for node in _nodes_behind(loss.grad_fn):
            self._graphs.setdefault(node.metadata.setdefault("tb_debugger", _Tag()), step)


def _nodes_behind(root: Any) -> list[Any]:
    """Without the weights' own nodes, which outlive a step."""
    nodes = [root]
    for node in nodes:
        if len(nodes) < _NODES_TAGGED:
            nodes += [each for each, _ in node.next_functions if each and each.next_functions and each not in nodes]
    return nodes


def _before_expanding(tensor: Any) -> tuple[int, ...]:
    """A loss function expands its arguments before its op sees them."""
    if tensor.dim() != 2 or tensor.layout != torch.strided:
        return tuple(tensor.shape)
    rows, columns = tensor.shape
    return (columns,) if rows > 1 and not tensor.stride(0) else (rows, columns if tensor.stride(1) else 1)
