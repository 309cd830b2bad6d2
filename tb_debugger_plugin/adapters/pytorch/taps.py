"""Listing tensors as the program computes them, and reporting those that are asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import structs

from ...agent.contract import Agent, Derive, Gradient, LayerInfo, Layers, Suspect, Write
from ...agent.values import Value
from ...schema.catalog import Line, TensorInfo
from ...tensors.dtypes import Array
from ..common.layers import emit_labels, report_derived
from . import private
from .dataflow import Dataflow, target_of
from .health import HealthRules
from .mode import Mode
from .models import Models
from .origins.tracer import Tracer
from .values import TorchValue, is_readable, overwrite


@dataclass(eq=False)
class Taps:
    """The places at which a tensor is handed to the agent, or to the replay that is running."""

    _agent: Agent
    _backend: Layers
    _mode: Mode
    _models: Models
    _tracer: Tracer
    _health: HealthRules

    def __post_init__(self) -> None:
        self.dataflow = Dataflow(self._models.weight_names)

    def is_tapping(self) -> bool:
        """Return whether layers are to report their tensors. Where a replay can supply them at a fault, they wait."""
        demand, replay = self._agent.demand, self._mode.replay
        return replay.shows if replay else demand.inspects or (demand.taps and self._tracer.is_tracing)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        """Report a tensor, and return the one to go on with, which is another if the user has edited it."""
        if (replay := self._mode.replay) is None:
            tensor = self._report(info, tensor, arguments, can_replay=not self._tracer.is_tracing)
            if self._agent.demand.samples_health:
                self._health.tensor_named(info, tensor)
            return tensor
        self._describe(info, tensor)
        replay.show(info.name, TorchValue(tensor), info.kind in ("loss", "labels") or replay.was_given(tensor))
        if tensor.grad_fn is not None and info.kind != "loss":
            of_gradient = structs.replace(info, name=f"{info.name}.grad", kind="gradient", inputs=())
            tensor.register_hook(partial(self._show_replayed_gradient, of_gradient))
        return tensor

    def _show_replayed_gradient(self, info: TensorInfo, gradient: Any) -> None:
        if (replay := self._mode.replay) and is_readable(gradient) and not private.is_transformed():
            self._describe(info, gradient)
            replay.show(info.name, TorchValue(gradient))

    def emit_derived(self, info: TensorInfo, tensors: Mapping[str, Any], derive: Derive) -> None:
        replay = self._mode.replay
        if replay or info.kind == "attention" or self._agent.demand.wants_derived(info.name):
            value = derive({name: TorchValue(each) for name, each in tensors.items()})
            replay.show(info.name, value, is_derived=True) if replay else report_derived(self._agent, info, value)

    def report_loss(self, loss: Any, with_graph: Any) -> None:
        """Report a loss, and the labels that are found in the graph of it or of its replayed twin."""
        backend = self._backend
        if self.is_tapping():
            if (target := target_of(with_graph)) is not None:
                emit_labels(self._agent, backend, target, only_first=True)
            self.emit(TensorInfo(backend.name_call("loss"), "loss", "loss", stack=backend.stack()), loss, ())

    def report_gradients(self, named: Callable[[], list[Gradient]], scale: Callable[[], float] | None) -> None:
        """Show an update's gradients to breakpoints and views. `scale` reads the loss scale that they still carry."""
        demand = self._agent.demand
        self._mode.gradients_computed()
        if not demand.inspects:
            return
        gradients = named()
        taps: dict[str, tuple[Value, Write | None]] = {}
        for _, name, gradient, _ in as_suspects(gradients):
            self._models.declare(name, "weight_gradient", gradient, LayerInfo("", "gradient", ""))
            # A stop at a fault reads a gradient where it lives, so there is no need to keep a copy for one.
            if demand.may_pause or demand.wants(name, can_replay=True):
                taps[name] = TorchValue(gradient), partial(self._write, gradient)
        if demand.samples_health:
            values = {name: TorchValue(gradient) for _, name, gradient, _ in as_suspects(gradients)}
            self._agent.health.updating([each.name for each in gradients], values, scale)
        self._agent.gradients_ready(taps)

    def _write(self, tensor: Any, array: Array) -> Value:
        overwrite(tensor, array)
        self._mode.value_edited()
        return TorchValue(tensor).snapshot()

    def _report(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any], can_replay: bool) -> Any:
        listing, demand = self._agent.listing, self._agent.demand
        known = listing.known(info.name)
        is_described = known is not None and known.shape is not None
        if demand.only_keeps and is_described:
            self._agent.tensor_computed(info.name, TorchValue(tensor))
            self.tap_gradient(known, tensor, can_replay)
            return tensor
        # A compiled model shows that it is a container only once Live or Health has it run eagerly.
        if demand.lists or not is_described or (known and info.is_container and not known.is_container):
            inputs, transposed, same_as = self.dataflow.add(info.name, tensor, arguments)
            known = _described(info, tensor, info.stack or (known.stack if known else ()))
            known = structs.replace(known, inputs=inputs, transposed=transposed, same_as=same_as * info.is_container)
            listing.declare(known)
            if tensor.grad_fn and info.kind != "loss":
                listing.declare(known.of_gradient())
        if demand.wants(info.name, can_replay):
            tensor = self._tap(info.name, tensor, editable=info.kind in ("input", "activation"))
        self.tap_gradient(known, tensor, can_replay)
        return tensor

    def _describe(self, info: TensorInfo, tensor: Any) -> None:
        """List a tensor that only a replay has met, such as one inside compiled code."""
        known = self._agent.listing.known(info.name)
        if known is None or known.shape is None:
            self._agent.listing.declare(_described(info, tensor, known.stack if known else ()))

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
                if (is_tapped or is_late) and not private.is_transformed() and is_readable(gradient):
                    tapped = self._tap(name, gradient, editable=True) if is_tapped else None
                    if live_at and is_late:
                        agent.live.capture_late(name, TorchValue(gradient if tapped is None else tapped), live_at)
            return tapped

        tensor.register_hook(hook)

    def _tap(self, name: str, tensor: Any, editable: bool) -> Any:
        result = [tensor]

        def write(array: Array) -> Value:
            edited = tensor.clone()  # Gradients flow through it, and what the tensor aliases stays as it is.
            value = self._write(edited, array)
            result[0] = edited
            return value

        value = TorchValue(tensor)
        value.is_tracked = tensor.grad_fn is not None
        self._agent.tensor_computed(name, value, write if editable else None)
        return result[0]


def _described(info: TensorInfo, tensor: Any, stack: tuple[Line, ...]) -> TensorInfo:
    value = TorchValue(tensor)
    return structs.replace(info, dtype=value.dtype, shape=value.shape, stack=stack, device=str(tensor.device))


def as_suspects(gradients: list[Gradient]) -> list[Suspect]:
    present = (each for each in gradients if each.gradient is not None and is_readable(each.gradient))
    return [Suspect("gradient", f"{each.name}.grad", each.gradient) for each in present]
