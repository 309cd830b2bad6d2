"""Health's rules that need PyTorch's own objects. They run only in a sampled step.

They read the autograd graph, and watch no op as it runs: under a dispatch mode some ops would round in another way.
"""

import itertools
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ...agent.contract import Agent
from ...agent.stacks import is_users, resolved, user_stack
from ...schema.catalog import Line, TensorInfo, user_line
from ..common.identity import IdentityMap, Reference
from ..common.measuring import looked_at_loss, measures
from ..common.op_graph import OpGraph, describe_double_softmax, describe_eval_mode
from . import private
from .dataflow import nodes_behind
from .models import Models
from .recording.calls import Call, maker_of
from .scores import report_scores
from .updates import Passes, placements
from .values import TorchValue, is_readable, unobserved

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
_STALE = "The gradients that {} applies still hold those of its last update, so they add up without end."
_GRAPHS_ALIVE = 3
_PLACED_UPDATES = 4  # Of a step. Each weight may have an optimizer of its own.
_NODES_TAGGED = 64
_MOST_NODES = 100_000


class _Tag:
    """An object that lives exactly as long as the autograd node that it is stored in."""


def _type_of(node: Any) -> str:
    return str(node.name().partition("Backward")[0])


def _inputs_of(node: Any) -> list[Any]:
    """Leave out the weights' own nodes, which outlive a step."""
    return [each for each, _ in node.next_functions if each is not None and each.next_functions]


_GRAPH = OpGraph(_type_of, _inputs_of, lambda node: node.metadata.get(_LAYERS, ()))


class HealthRules:
    """The rules on activations, logits, broadcast losses, growing graphs, stale gradients and eval mode."""

    def __init__(self, agent: Agent, models: Models) -> None:
        self._agent = agent
        self._models = models
        self._step = -1
        # A weight's gradient has been there and not zero at every backward pass of the step, if this has its id.
        self._carried: IdentityMap[int | None] = IdentityMap()
        self._always_in_eval_mode: IdentityMap[bool] = IdentityMap()
        self._probed: IdentityMap[list[Reference]] = IdentityMap()  # By optimizer, for the step.
        self._passes, self._writes_gradients = Passes(agent), False
        self._met: IdentityMap[int] = IdentityMap()  # A loss has first depended on each weight in this step.
        self._new_norms: dict[tuple[Line, tuple[int, ...]], float] = {}  # Of the latest weight that a line has made.
        self._updates = 0
        self._graphs: weakref.WeakKeyDictionary[_Tag, int] = weakref.WeakKeyDictionary()

    @measures
    def tensor_named(self, info: TensorInfo, tensor: Any) -> None:
        if info.kind not in ("input", "activation") or not private.is_dense(tensor):
            return
        self._agent.health.output(info.name, value := TorchValue(tensor))
        if (node := tensor.grad_fn) is not None and info.kind == "activation":
            node.metadata.setdefault(_LAYERS, []).append(info.name)
            if info.op in _ACTIVATION_MODULES:  # Its result is at hand now, even if the graph will not keep that.
                self._agent.health.activation(info.op.lower(), _GRAPH.layers_behind(node), value)

    @unobserved
    @measures
    def call_recorded(self, call: Call, args: Any, result: Any) -> None:
        """Look for a broadcast loss in an op or a module that has run outside any model."""
        self._passes.call_recorded(call, result)
        pair = [each for each in args[:2] if isinstance(each, torch.Tensor) and private.is_dense(each)]
        is_comparison = _COMPARISON.fullmatch(call.name) if call.role == "op" else not call.input_name
        if not (is_comparison and len(pair) == 2 and pair[0].requires_grad != pair[1].requires_grad):
            return
        square, root = (pair[0].numel(),) * 2, getattr(result, "grad_fn", None)
        nodes = _nodes_behind(root, call.first_node) if sorted(each.ndim for each in pair) == [1, 2] else ()
        if any(square in private.output_shapes(each) for each in nodes):
            shapes, line = [tuple(each.shape) for each in pair], user_line(resolved(call.stack))
            self._agent.health.check_broadcast(call.name.strip("_"), shapes, self._agent.moment.step, line)

    @measures
    def note_loss(self, loss: Any, calls: list[Call]) -> None:
        if loss.grad_fn is None:
            return
        health, nodes = self._agent.health, list(_nodes_behind(loss.grad_fn))
        for node in nodes:
            kind = _type_of(node)
            self._passes.is_overheard |= node.name().startswith("BackwardHook")
            result = private.saved_tensor(node, "result") if kind in _ACTIVATIONS else None
            if is_readable(result) and private.is_dense(result):
                health.activation(_ACTIVATIONS[kind], _GRAPH.layers_behind(node), TorchValue(result))
            logits = node.next_functions[0][0] if kind in _TAKING_LOGITS else None
            if logits and (source := _GRAPH.source_of(logits)) in _TAKING_LOGITS[kind]:
                health.symptom("double_softmax", describe_double_softmax(source), _line_of(node, calls))
        report_scores(self._agent, loss)
        self._check_growth(nodes[:_NODES_TAGGED])
        health.loss_seen(_line_of(loss.grad_fn, calls))
        health.looked("growing_graph")
        looked_at_loss(self._agent)
        if self._is_plain:
            leaves = (getattr(each, "variable", None) for node in nodes for each, _ in node.next_functions)
            self._note_weights([each for each in leaves if isinstance(each, nn.Parameter)])

    @property
    def _is_plain(self) -> bool:
        """Whether the gradients stay with the weights, on this thread, until an optimizer takes them."""
        models = self._models
        return not (models.is_sharded or models.gradient_takers.entries or models.threads.are_several)

    def _note_weights(self, weights: list[Any]) -> None:
        """Note those that a loss depends on. One that no model lists is named if it outlives a step."""
        step = self._agent.moment.step
        for weight in weights if self._models.optimizers.entries else ():
            name, first_step = self._models.weight_names.get(weight), self._met.get(weight)
            if first_step is None:
                self._met[weight] = step
                self._check_remade(weight, self._agent.listing.known(name or ""))
            elif not name and first_step != step:
                self._models.adopt(weight)
        if self._writes_gradients and self._agent.has_optimizer:
            self._passes.wrote(weights)

    def _check_remade(self, weight: Any, info: TensorInfo | None) -> None:
        """Find a layer that each forward pass makes with other weights. A fixed filter has the same every time."""
        if info and (line := user_line(info.stack)) and line.function == "forward" and weight.ndim > 1:
            key, norm = (line, tuple(weight.shape)), TorchValue(weight).norm()
            if self._new_norms.get(key, norm) != norm:
                text = f"This {info.op} is made anew at every call, with random weights that no optimizer has."
                self._agent.health.symptom("never_changes", text, line, "Make the layer once, in __init__.")
            self._new_norms[key] = norm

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

    @measures
    def backward_began(self, optimizers: Iterable[Any], writes_gradients: bool) -> None:
        if self._models.threads.are_several:  # Another thread may be writing its gradients.
            return
        if self._step != self._agent.moment.step:
            self._step = self._agent.moment.step
            self._carried, self._always_in_eval_mode, self._probed = IdentityMap(), IdentityMap(), IdentityMap()
            self._updates = 0
            self._passes.forget()
        self._writes_gradients = writes_gradients
        self._passes.began(writes_gradients)
        for weight in (
            (each for optimizer in optimizers for each in self._probes(optimizer)) if writes_gradients else ()
        ):
            gradient = weight.grad
            is_carried = is_readable(gradient) and TorchValue(gradient).norm() > 0
            is_as_before = id(weight) not in self._carried.entries or self._carried.get(weight) == id(gradient)
            self._carried[weight] = id(gradient) if is_carried and is_as_before else None
        for model, _ in self._models.roots():
            if self._always_in_eval_mode.get(model) is not False:
                self._always_in_eval_mode[model] = not any(map(private.is_training, model.modules()))

    @measures
    def update_began(self, optimizer: Any, every: Iterable[Any]) -> None:
        if self._step != self._agent.moment.step or self._models.threads.are_several:
            return
        health, graded = self._agent.health, [each for each in self._probes(optimizer) if each.grad is not None]
        self._passes.settle()
        self._passes.forget()
        self._updates += 1
        if self._is_plain and self._updates <= _PLACED_UPDATES:
            health.weights_placed(placements(self._models, [optimizer, *every]))
            health.looked("discarded_gradients")
        health.looked("stale_gradients")
        health.looked("eval_mode")
        if graded and all(self._carried.get(each) == id(each.grad) for each in graded):
            health.symptom("stale_gradients", _STALE.format(type(optimizer).__name__), user_line(user_stack()))
        updated = {id(each) for group in optimizer.param_groups for each in group["params"] if each.grad is not None}
        for model, is_in_eval_mode in self._always_in_eval_mode.items():
            if is_in_eval_mode and not updated.isdisjoint(map(id, model.parameters())) and _has_modes(model):
                text, remedy = describe_eval_mode(type(model).__name__), "Call train() after loading or evaluating it."
                health.symptom("eval_mode", text, user_line(user_stack()), remedy)

    def _probes(self, optimizer: Any) -> list[Any]:
        """Return a few weights that stand for all, since `zero_grad` treats them alike."""
        if not (probes := self._probed.get(optimizer)):
            weights = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
            probes = self._probed[optimizer] = list(map(Reference, weights[:: len(weights) // 4 or 1]))
        return [weight for each in probes if (weight := each()) is not None]


def _nodes_behind(root: Any, first: int = 0) -> Iterator[Any]:
    """Return the nodes from number `first` on, the nearest first."""
    nodes = nodes_behind(root, is_followed=lambda each: each.next_functions and private.sequence_number(each) >= first)
    return itertools.islice(nodes, _MOST_NODES)


def _line_of(node: Any, calls: list[Call]) -> Line | None:
    """Return the line of the top-level call that made the node."""
    call = maker_of(private.sequence_number(node), calls)
    return user_line(resolved(call.stack) if call else user_stack())


def _has_modes(model: Any) -> bool:
    """Return whether it would compute something else in training mode."""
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
