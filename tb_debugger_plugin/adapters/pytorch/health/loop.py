"""This notices two slips of a training loop in a sampled step: gradients that are never zeroed, and eval mode."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ....agent.contract import Agent
from ....agent.stacks import is_users, user_stack
from ....schema.catalog import user_line
from ...common.identity import IdentityMap
from ...common.op_graph import describe_eval_mode
from .. import private
from ..models import Models
from ..values import TorchValue, is_readable

_STALE = (
    "The gradients that {} applies still hold those of its last update, so they add up without end. "
    "Call zero_grad() between updates."
)


class LoopRules:
    """It looks as each backward pass begins, and judges at the update."""

    def __init__(self, agent: Agent, models: Models) -> None:
        self._agent, self._models = agent, models
        self._step = -1
        # A weight's gradient has been there and not zero at every backward pass of the step, if this has its id.
        self._carried: IdentityMap[int | None] = IdentityMap()
        self._always_in_eval_mode: IdentityMap[bool] = IdentityMap()

    def backward_began(self, optimizers: Iterable[Any], writes_gradients: bool) -> None:
        if self._models.threads.are_several:  # Another thread may be writing its gradients.
            return
        if self._step != self._agent.moment.step:
            self._step, self._carried, self._always_in_eval_mode = self._agent.moment.step, IdentityMap(), IdentityMap()
        for weight in (each for optimizer in optimizers for each in _probes(optimizer)) if writes_gradients else ():
            gradient = weight.grad
            is_carried = is_readable(gradient) and TorchValue(gradient).norm() > 0
            is_as_before = id(weight) not in self._carried.entries or self._carried.get(weight) == id(gradient)
            self._carried[weight] = id(gradient) if is_carried and is_as_before else None
        for model, _ in self._models.roots():
            if self._always_in_eval_mode.get(model) is not False:
                self._always_in_eval_mode[model] = not any(map(private.is_training, model.modules()))

    def update_began(self, optimizer: Any) -> None:
        if self._step != self._agent.moment.step or self._models.threads.are_several:
            return
        health, graded = self._agent.health, [each for each in _probes(optimizer) if each.grad is not None]
        if graded and all(self._carried.get(each) == id(each.grad) for each in graded):
            health.symptom("stale_gradients", _STALE.format(type(optimizer).__name__), user_line(user_stack()))
        updated = {id(each) for group in optimizer.param_groups for each in group["params"] if each.grad is not None}
        for model, is_in_eval_mode in self._always_in_eval_mode.items():
            if is_in_eval_mode and not updated.isdisjoint(map(id, model.parameters())) and _has_modes(model):
                text = describe_eval_mode(type(model).__name__, "Call train() after loading or evaluating it.")
                health.symptom("eval_mode", text, user_line(user_stack()))


def _probes(optimizer: Any) -> list[Any]:
    """A few weights stand for all, since `zero_grad` treats them alike."""
    weights = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    return weights[:: len(weights) // 4 or 1]


def _has_modes(model: Any) -> bool:
    """Says whether it would compute something else in training mode."""
    for module in model.modules():
        if isinstance(module, private.DropoutModule):
            is_modal = module.p > 0
        elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            is_modal = module.dropout > 0
        elif isinstance(module, torch.jit.ScriptModule):
            is_modal = False
        else:
            code = getattr(type(module).forward, "__code__", None)
            asks = code is not None and "training" in code.co_names and is_users(code.co_filename)
            is_modal = asks or bool(vars(module).get("track_running_stats"))
        if is_modal:
            return True
    return False
