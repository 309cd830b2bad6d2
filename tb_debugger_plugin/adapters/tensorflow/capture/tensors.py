"""Tapping a named tensor: at once in eager code, or through a tap point in a graph that is being traced."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf
from msgspec import structs

from ....agent.contract import Agent, Derive, Write
from ....agent.stacks import current_stack
from ....agent.values import Value
from ....schema.catalog import Line, TensorInfo
from ....tensors.dtypes import Array
from ...common.layers import report_derived, watch_info
from .. import private, values
from ..graphs.annotations import Symbol, TapPoint, annotations_of, nearest_names
from ..recording.recorder import Recorder
from ..values import TensorValue, has_numbers, inside_function, parts_of, traced_stack, value_of_tensor

_NOT_IN_GRAPH = (
    "tbdbg.watch({!r}) was given this inside a tf.function: {}. There it can show only variables, and the dense "
    "tensors that the function computes."
)


def is_plain_tensor(item: object) -> bool:
    return isinstance(item, tf.Tensor) and not isinstance(item, tf.Variable) and has_numbers(item.dtype)


def device_of(tensor: Any) -> str:
    """Return the tensor's device. In a graph most have none until it is placed, so the default one stands in."""
    kind, _, number = (tensor.device or "").rpartition("device:")[2].partition(":")
    return f"{kind or ('GPU' if tf.config.get_visible_devices('GPU') else 'CPU')}:{number or 0}"


def described(info: TensorInfo, tensor: Any) -> TensorInfo:
    shape = None if tensor.shape.rank is None else tuple(-1 if size is None else size for size in tensor.shape)
    return structs.replace(info, dtype=tensor.dtype.name, shape=shape, device=device_of(tensor))


class Tensors:
    """The reporter of named tensors. It describes each with the named ones that it was computed from."""

    def __init__(self, agent: Agent, recorder: Recorder) -> None:
        self._agent, self._recorder = agent, recorder

    def is_tapping(self) -> bool:
        return self._agent.demand.taps or not tf.executing_eagerly()

    def stack(self) -> tuple[Line, ...]:
        if not tf.executing_eagerly():
            return traced_stack()
        return current_stack() if self._agent.demand.lists else ()

    def name_call(self, layer: str) -> str:
        graph = private.tracing_graph()
        return annotations_of(graph).calls.name(layer) if graph else self._agent.name_call(layer)

    def watch(self, name: str, tensor: Any) -> bool:
        if private.tracing_graph():
            self._watch_in_graph(name, tensor)
            return True
        if not (isinstance(tensor, private.EagerTensor) and is_plain_tensor(tensor)) or private.is_in_v1_graph():
            return False
        self._agent.before_watch(name)
        self.emit(watch_info(self._agent, name, current_stack), tensor)
        return True

    def _watch_in_graph(self, name: str, tensor: Any) -> None:
        handle = getattr(values.components_of(values.variable_of(tensor))[0], "handle", None)
        # Reading a variable of a TensorFlow 1 graph would spoil the function that is being traced.
        if handle is not None and (not tf.is_symbolic_tensor(handle) or private.is_in_scope(handle)):
            tensor = tf.convert_to_tensor(tensor)
        if tf.is_symbolic_tensor(tensor) and is_plain_tensor(tensor) and private.is_in_scope(tensor):
            self.emit(watch_info(self._agent, name, self.stack), tensor)
        else:
            kind = f"{tensor.dtype.name} tensor" if isinstance(tensor, tf.Tensor) else type(tensor).__name__
            self._agent.listing.notice(f"watch {name}", _NOT_IN_GRAPH.format(name, kind))

    def emit(self, info: TensorInfo, tensor: Any) -> Any:
        """Report the tensor, and return the one to go on with."""
        if tf.is_symbolic_tensor(tensor):
            self._add_point(info, tensor)
            return tensor
        if not tf.executing_eagerly():
            return tensor
        agent = self._agent
        known = agent.listing.known(info.name)
        if agent.demand.lists or known is None or known.shape is None:
            stack = info.stack or (known.stack if known else ())
            known = structs.replace(self._linked(info, tensor, self._recorder.ops.inputs_of), stack=stack)
            agent.listing.declare(known)
            if info.kind == "activation" and tensor.dtype.is_floating and private.is_recording():
                agent.listing.declare(known.of_gradient())
        result = [tensor]
        if agent.demand.wants(info.name):
            write = _writer(result, 0) if info.kind not in ("labels", "loss", "watch") else None
            agent.tensor_computed(info.name, TensorValue(tensor), write)
        if self._recorder.journal.is_on:
            self._recorder.name(tensor, known)
        return result[0]

    def emit_derived(self, info: TensorInfo, tensors: Mapping[str, Any], derive: Derive) -> None:
        """Report a derived value. A graph's tap can take only the graph's own tensors, so any other is left out."""
        if graph := private.tracing_graph():
            if all(tf.is_symbolic_tensor(each) and each.graph is graph for each in tensors.values()):
                names = tuple(tensors)
                symbol = Symbol(info, tuple(tensors.values()), lambda own: derive(dict(zip(names, own, strict=True))))
                annotations_of(graph).add(TapPoint("tensor", graph.version, (symbol,), inside_function(info.stack)))
        elif tf.executing_eagerly() and self._agent.demand.inspects:
            report_derived(self._agent, info, derive({name: TensorValue(each) for name, each in tensors.items()}))

    def _add_point(self, info: TensorInfo, tensor: Any) -> None:
        info = structs.replace(self._linked(info, tensor, _data_inputs), node=tensor.name)
        stack = inside_function(traced_stack() if info.kind == "gradient" else info.stack)
        annotations_of(tensor.graph).add(TapPoint("tensor", tensor.graph.version, (Symbol(info, (tensor,)),), stack))

    def _linked(self, info: TensorInfo, tensor: Any, inputs_of: Callable[[Any], Iterable[Any]]) -> TensorInfo:
        """Describe the tensor, with the named ones that it was computed from and the one that it merely repeats."""

        def names_of(each: Any) -> list[str]:
            return [known.name for known in self.infos_of(each)]

        inputs = () if info.kind == "gradient" else (*nearest_names(tensor, names_of, inputs_of), *info.inputs)
        distinct = tuple(dict.fromkeys(name for name in inputs if name != info.name))
        if info.is_container and info.kind == "activation":
            info = structs.replace(info, same_as=(names_of(tensor) or [""])[-1])
        return structs.replace(described(info, tensor), inputs=distinct)

    def infos_of(self, tensor: Any) -> list[TensorInfo]:
        if tf.is_symbolic_tensor(tensor):
            return annotations_of(tensor.graph).infos.get(tensor.name, [])
        return self._recorder.infos_of(tensor)

    def tap_gradients(self, names: list[str], gradients: list[Any]) -> dict[str, tuple[Value, Write | None]]:
        """Return the wanted ones among weights' eager gradients. An edit replaces the one in `gradients`."""
        taps: dict[str, tuple[Value, Write | None]] = {}
        for place, (name, gradient) in enumerate(zip(names, gradients, strict=True)):
            if gradient is None:
                continue
            if self._agent.listing.known(name) is None:
                self._agent.listing.declare(self._gradient_info(name, gradient))
            if self._agent.demand.wants(name):
                taps[name] = value_of_tensor(gradient), _writer(gradients, place)
        return taps

    def symbol_of(self, name: str, gradient: Any) -> Symbol:
        """Return a weight's gradient as a symbol of the graph being traced, which captures a part from outside it."""
        graph = private.tracing_graph()
        parts = (each if getattr(each, "graph", None) is graph else graph.capture(each) for each in parts_of(gradient))
        return Symbol(self._gradient_info(name, gradient), tuple(parts))

    def _gradient_info(self, name: str, gradient: Any) -> TensorInfo:
        weight = self._agent.listing.known(name.removesuffix(".grad"))
        info = TensorInfo(name, "weight_gradient", "gradient", layout="kernel_out_last")
        return described(structs.replace(info, stack=weight.stack) if weight else info, gradient)


def _writer(tensors: list[Any], place: int) -> Write:
    def write(array: Array) -> Value:
        with private.unobserved():
            edited = tf.constant(array)
        if is_plain_tensor(tensors[place]):
            private.pass_gradient_through(tensors[place], edited)
        tensors[place] = edited
        return TensorValue(edited)

    return write


def _data_inputs(tensor: Any) -> list[Any]:
    return [] if tensor.op.type in ("Shape", "ShapeN", "Size") else list(tensor.op.inputs)
