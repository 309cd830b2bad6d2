"""This lists PyTorch's tensors as the program computes them, and reports those that are asked for."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from msgspec import structs

from ...agent.contract import Agent
from ...agent.values import Value
from ...schema.catalog import TensorInfo
from ...tensors.dtypes import Array
from ..identity import IdentityMap
from . import private
from .dataflow import Dataflow
from .values import TorchValue, is_readable, lasting_key, overwrite


def is_plain_tensor(item: object) -> bool:
    return isinstance(item, torch.Tensor) and is_readable(item)


class Tensors:
    """It taps a tensor as it is computed, and its gradient through a hook."""

    def __init__(self, agent: Agent, weight_names: IdentityMap[str], on_edit: Callable[[], None]) -> None:
        self.dataflow = Dataflow(weight_names)
        self._agent, self._on_edit = agent, on_edit

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any], can_replay: bool) -> Any:
        """Gives the tensor to go on with, which is another if the user has edited it."""
        listing, demand = self._agent.listing, self._agent.demand
        known = listing.known(info.name)
        is_described = known is not None and known.shape is not None
        if demand.only_keeps and is_described:
            self._agent.tensor_computed(info.name, TorchValue(tensor))
            self.tap_gradient(known, tensor, can_replay)
            return tensor
        if demand.lists or not is_described:
            value = TorchValue(tensor)
            inputs = self.dataflow.add(info.name, tensor, arguments)
            stack, device = info.stack or (known.stack if known else ()), str(tensor.device)
            known = structs.replace(
                info, dtype=value.dtype, shape=value.shape, inputs=inputs, stack=stack, device=device
            )
            listing.declare(known)
            if tensor.grad_fn and info.kind != "loss":
                listing.declare(structs.replace(known, name=f"{info.name}.grad", kind="gradient", inputs=()))
        if demand.wants(info.name, can_replay):
            is_measured = demand.samples_health and info.kind == "activation" and tensor.layout == torch.strided
            key = lasting_key(tensor) if is_measured else None
            tensor = self._tap(info.name, tensor, key, editable=info.kind in ("input", "activation"))
        self.tap_gradient(known, tensor, can_replay)
        return tensor

    def describe(self, info: TensorInfo, tensor: Any) -> None:
        """Lists a tensor that only a replay has met, such as one inside compiled code."""
        known = self._agent.listing.known(info.name)
        if known is None or known.shape is None:
            value, stack = TorchValue(tensor), known.stack if known else ()
            described = structs.replace(info, dtype=value.dtype, shape=value.shape, stack=stack)
            self._agent.listing.declare(structs.replace(described, device=str(tensor.device)))

    def tap_gradient(self, info: TensorInfo | None, tensor: Any, can_replay: bool = True) -> None:
        agent = self._agent
        if info is None or tensor.grad_fn is None or info.kind == "loss":
            return
        name = f"{info.name}.grad"
        # While a stop is possible, a breakpoint may yet be set on it.
        if not (agent.demand.may_pause or name in agent.demand.live or (agent.demand.keeps and not can_replay)):
            return
        if agent.listing.known(name) is None:
            agent.listing.declare(structs.replace(info, name=name, kind="gradient", inputs=()))

        def hook(gradient: Any) -> Any:
            demand = agent.demand
            with agent.error_boundary:
                if demand.taps and not private.is_transformed() and is_plain_tensor(gradient) and demand.wants(name):
                    return self._tap(name, gradient, None, editable=True)
            return None

        tensor.register_hook(hook)

    def _tap(self, name: str, tensor: Any, key: Hashable, editable: bool) -> Any:
        result = [tensor]

        def write(array: Array) -> Value:
            edited = tensor.clone()  # Gradients flow through it, and what the tensor aliases stays as it is.
            overwrite(edited, array)
            result[0] = edited
            self._on_edit()
            return TorchValue(edited).snapshot()

        self._agent.tensor_computed(name, TorchValue(tensor), key, write if editable else None)
        return result[0]
