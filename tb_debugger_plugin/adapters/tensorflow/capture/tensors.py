"""This taps a named tensor at once in eager code, and gives it a tap point in a graph that is being traced."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from msgspec import structs

from ....agent.contract import Agent, Derive, Write
from ....agent.values import Value
from ....schema.catalog import TensorInfo
from ....tensors.dtypes import Array
from ...common.layers import report_derived
from .. import private
from ..graphs.annotations import Slot, TapPoint, annotations_of, named_inputs
from ..origins.journal import Journal
from ..values import TensorValue, has_numbers, inside_function, parts_of, traced_stack, value_of_tensor


def is_plain_tensor(item: object) -> bool:
    return isinstance(item, tf.Tensor) and not isinstance(item, tf.Variable) and has_numbers(item.dtype)


def device_of(tensor: Any) -> str:
    """In a graph most tensors have none until it is placed, so the default one stands in."""
    kind, _, number = (tensor.device or "").rpartition("device:")[2].partition(":")
    return f"{kind or ('GPU' if tf.config.get_visible_devices('GPU') else 'CPU')}:{number or 0}"


def described(info: TensorInfo, tensor: Any) -> TensorInfo:
    sizes = tensor.shape if tensor.shape.rank is not None else None
    shape = None if sizes is None else tuple(-1 if size is None else size for size in sizes)
    return structs.replace(info, dtype=tensor.dtype.name, shape=shape, device=device_of(tensor))


def slot_of(info: TensorInfo, gradient: Any) -> Slot:
    """In the graph that is being traced, which captures a part from outside it."""
    graph = private.tracing_graph()
    parts = tuple(each if getattr(each, "graph", None) is graph else graph.capture(each) for each in parts_of(gradient))
    return Slot(described(info, gradient), parts)


class Tensors:
    """It describes each named tensor, with the named tensors that it was computed from."""

    def __init__(self, agent: Agent, journal: Journal) -> None:
        self._agent, self._journal = agent, journal

    def emit(self, info: TensorInfo, tensor: Any) -> Any:
        """Gives the tensor to go on with."""
        if tf.is_symbolic_tensor(tensor):
            self._add_point(info, tensor)
            return tensor
        if not tf.executing_eagerly():
            return tensor
        agent, known = self._agent, self._agent.listing.known(info.name)
        if agent.demand.lists or known is None or known.shape is None:
            inputs = (*self._journal.inputs_of(tensor), *info.inputs) if info.kind != "gradient" else ()
            stack = info.stack or (known.stack if known else ())
            known = structs.replace(described(info, tensor), inputs=_distinct(inputs, info.name), stack=stack)
            if info.is_container and info.kind == "activation":
                known = structs.replace(known, same_as=_latest_name(self._journal.infos_of(tensor)))
            agent.listing.declare(known)
            if info.kind == "activation" and tensor.dtype.is_floating and private.is_recording():
                agent.listing.declare(known.of_gradient())
        result = [tensor]
        if agent.demand.wants(info.name):
            write = writer(result, 0) if info.kind not in ("labels", "loss", "watch") else None
            agent.tensor_computed(info.name, TensorValue(tensor), write)
        if self._journal.is_on:
            self._journal.name(tensor, known)
        return result[0]

    def emit_derived(self, info: TensorInfo, tensors: Mapping[str, Any], derive: Derive) -> None:
        """A graph's tap can take only the graph's own tensors, so one that comes from outside it is left out."""
        if graph := private.tracing_graph():
            if all(tf.is_symbolic_tensor(each) and each.graph is graph for each in tensors.values()):
                names = tuple(tensors)
                slot = Slot(info, tuple(tensors.values()), lambda values: derive(dict(zip(names, values, strict=True))))
                annotations_of(graph).points.append(
                    TapPoint("tensor", graph.version, (slot,), inside_function(info.stack))
                )
        elif tf.executing_eagerly() and self._agent.demand.inspects:
            report_derived(self._agent, info, derive({name: TensorValue(each) for name, each in tensors.items()}))

    def _add_point(self, info: TensorInfo, tensor: Any) -> None:
        annotations = annotations_of(tensor.graph)

        def name_of(each: Any) -> str:
            return _latest_name(annotations.infos.get(each.name, []))

        inputs = (*named_inputs(tensor, name_of, _data_inputs), *info.inputs) if info.kind != "gradient" else ()
        info = structs.replace(described(info, tensor), inputs=_distinct(inputs, info.name), node=tensor.name)
        if info.is_container and info.kind == "activation":
            info = structs.replace(info, same_as=_latest_name(annotations.infos.get(tensor.name, [])))
        annotations.infos.setdefault(tensor.name, []).append(info)
        stack = inside_function(traced_stack() if info.kind == "gradient" else info.stack)
        annotations.points.append(TapPoint("tensor", tensor.graph.version, (Slot(info, (tensor,)),), stack))

    def infos_of(self, tensor: Any) -> list[TensorInfo]:
        if tf.is_symbolic_tensor(tensor):
            return annotations_of(tensor.graph).infos.get(tensor.name, [])
        return self._journal.infos_of(tensor)

    def tap_gradients(self, names: list[str], gradients: list[Any]) -> dict[str, tuple[Value, Write | None]]:
        """For eager gradients of weights. An edit replaces the one in `gradients`."""
        taps: dict[str, tuple[Value, Write | None]] = {}
        for place, (name, gradient) in enumerate(zip(names, gradients, strict=True)):
            if gradient is None:
                continue
            if self._agent.listing.known(name) is None:
                self._agent.listing.declare(described(self.weight_gradient_info(name), gradient))
            if self._agent.demand.wants(name):
                taps[name] = value_of_tensor(gradient), writer(gradients, place)
        return taps

    def weight_gradient_info(self, name: str) -> TensorInfo:
        weight = self._agent.listing.known(name.removesuffix(".grad"))
        stack = weight.stack if weight else ()
        return TensorInfo(name, "weight_gradient", "gradient", stack=stack, layout="kernel_out_last")


def writer(tensors: list[Any], place: int) -> Write:
    def write(array: Array) -> Value:
        with private.unobserved():
            edited = tf.constant(array)
        if is_plain_tensor(tensors[place]):
            private.pass_gradient_through(tensors[place], edited)
        tensors[place] = edited
        return TensorValue(edited)

    return write


def _latest_name(infos: list[TensorInfo]) -> str:
    return infos[-1].name if infos else ""


def _data_inputs(tensor: Any) -> list[Any]:
    return [] if tensor.op.type in ("Shape", "ShapeN", "Size") else list(tensor.op.inputs)


def _distinct(names: tuple[str, ...], own: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in names if name != own))
