"""This lists PyTorch's tensors as the program computes them, and reports those that are asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec import structs

from ...agent.contract import Agent
from ...agent.values import Value
from ...schema.catalog import TensorInfo
from ...tensors.dtypes import Array
from ..common.identity import IdentityMap
from . import private
from .dataflow import Dataflow
from .values import TorchValue, is_readable, overwrite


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
        # A compiled model shows that it is a container only once Live or Health has it run eagerly.
        if demand.lists or not is_described or (known and info.is_container and not known.is_container):
            value = TorchValue(tensor)
            inputs, transposed, same_as = self.dataflow.add(info.name, tensor, arguments)
            stack, device = info.stack or (known.stack if known else ()), str(tensor.device)
            known = structs.replace(
                info,
                dtype=value.dtype,
                shape=value.shape,
                inputs=inputs,
                stack=stack,
                device=device,
                transposed=transposed,
                same_as=same_as if info.is_container else "",
            )
            listing.declare(known)
            if tensor.grad_fn and info.kind != "loss":
                listing.declare(known.of_gradient())
        if demand.wants(info.name, can_replay):
            tensor = self._tap(info.name, tensor, editable=info.kind in ("input", "activation"))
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
            agent.listing.declare(info.of_gradient())
        live_at = agent.moment if name in agent.demand.live else None

        def hook(gradient: Any) -> Any:
            demand, tapped = agent.demand, None
            is_tapped, is_late = demand.taps and demand.wants(name), live_at and live_at.step != agent.moment.step
            with agent.error_boundary:
                if (is_tapped or is_late) and not private.is_transformed() and is_plain_tensor(gradient):
                    tapped = self._tap(name, gradient, editable=True) if is_tapped else None
                    if live_at and is_late:
                        agent.live.capture_late(name, TorchValue(gradient if tapped is None else tapped), live_at)
            return tapped

        tensor.register_hook(hook)

    def _tap(self, name: str, tensor: Any, editable: bool) -> Any:
        result = [tensor]

        def write(array: Array) -> Value:
            edited = tensor.clone()  # Gradients flow through it, and what the tensor aliases stays as it is.
            overwrite(edited, array)
            result[0] = edited
            self._on_edit()
            return TorchValue(edited).snapshot()

        value = TorchValue(tensor)
        value.is_tracked = tensor.grad_fn is not None
        self._agent.tensor_computed(name, value, write if editable else None)
        return result[0]
