"""This is the `KerasBackend` of Flax and of Keras on JAX. It taps a traced tensor, and reports an eager one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from msgspec import structs

from ....agent.contract import Agent, Derive, LayerInfo, ModelCall, Nesting, OptimizerCall
from ....agent.values import Value
from ....schema.catalog import Kind, Line, TensorInfo
from ....tensors.dtypes import Array
from ...common.layers import call_layer, report_derived
from .. import lines, private
from ..values import array_like, device_of, is_key, value_of_array
from .tape import Tape
from .taps import Point, tap

_EVALUATED = TensorInfo("loss", "loss", "loss")


class LayerScope(str):
    """Among the scopes in an equation's name stack, one of this type names a layer."""


def is_marking() -> bool:
    """Says whether this thread's ops are going into a jaxpr."""
    sink = private.innermost_sink()
    return private.is_staging(sink) or isinstance(sink, Tape)


class JaxBackend:
    """Calls are numbered when a jaxpr runs and not here, since JAX may trace a loop's body twice or not at all."""

    def __init__(self, agent: Agent, begin_evaluation: Callable[[], None]) -> None:
        self.nesting = Nesting()
        # A framework that keeps facts on its tensors copies them to the tapped ones with this.
        self.carry_over: Callable[[Any, Any], None] = lambda tensor, tapped: None
        self._agent, self._begin_evaluation = agent, begin_evaluation

    def is_tensor(self, item: object) -> bool:
        return isinstance(item, jax.Array) and not is_key(item.dtype)

    def is_untouchable(self) -> bool:
        """That is so under an eager transformation, unless it is being taped."""
        return not (private.is_eager() or is_marking())

    def is_tapping(self) -> bool:
        return self._agent.demand.inspects if private.is_eager() else is_marking()

    def stack(self) -> tuple[Line, ...]:
        return lines.stack_here()

    def layer_changed(self) -> None:
        """An equation's name stack says which layer it is in."""

    def name_call(self, layer: str) -> str:
        return self._agent.name_call(layer) if private.is_eager() else layer

    def records_gradients(self) -> bool:
        return private.is_differentiating()

    def model_called(self, call: ModelCall) -> None:
        if private.is_eager():
            self._begin_evaluation()

    def call_layer(self, layer: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with private.scope(LayerScope(layer.name)):
            return call_layer(self._agent, self, layer, run, args, kwargs)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        if private.is_eager():
            return self._report(info, tensor)
        if info.kind not in ("input", "activation"):
            tap(Point("shown", info, info.stack), tensor)
            return tensor
        # The program may read a constant as a Python number, which a tap's output would not allow.
        if not (isinstance(tensor, private.Tracer) or isinstance(private.innermost_sink(), Tape)):
            return tensor
        (tapped,) = tap(Point("tensor", info, info.stack), tensor)
        self.carry_over(tensor, tapped)
        return tapped

    def _report(self, info: TensorInfo, tensor: Any) -> Any:
        agent, result = self._agent, [tensor]

        def write(array: Array) -> Value:
            result[0] = array_like(tensor, array)
            self.carry_over(tensor, result[0])
            return value_of_array(result[0])

        if (known := agent.listing.known(info.name)) is None or known.shape is None:
            agent.listing.declare(described(info, tensor, device_of(tensor)))
        if agent.demand.wants(info.name):
            is_editable = info.kind in ("input", "activation")
            agent.tensor_computed(info.name, value_of_array(tensor), write if is_editable else None)
        return result[0]

    def emit_derived(self, info: TensorInfo, tensors: Mapping[str, Any], derive: Derive) -> None:
        if private.is_eager():
            report_derived(self._agent, info, derive({name: value_of_array(each) for name, each in tensors.items()}))
        else:
            tap(Point("derived", info, info.stack, tuple(tensors), derive=derive), *tensors.values())

    def name_arguments(self, tensors: Mapping[str, tuple[Any, Kind | None]], period: int = 0) -> None:
        """Says what these arguments of the step are. One without a kind is the state of a random generator."""
        if is_marking() and tensors:
            kinds = tuple(kind for _, kind in tensors.values())
            point = Point("names", names=tuple(tensors), kinds=kinds, period=period)
            tap(point, *(tensor for tensor, _ in tensors.values()))

    def call_keras_layer(self, layer: Any, info: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.call_layer(info, run, args, kwargs)

    def call_keras_loss(self, loss: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        with self._agent.error_boundary:
            if is_marking() and not self.records_gradients() and self.is_tensor(result):
                self.emit(structs.replace(_EVALUATED, stack=self.stack()), result, ())
        return result

    def apply_gradients(self, call: OptimizerCall) -> Any:
        return call.apply([each.gradient for each in call.gradients])

    def device_of(self, weight: Any) -> str:
        return device_of(None)

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        """A jaxpr's tensors are listed when it is about to run, with their shapes."""

    def add_buffers(self, source: Callable[[], Iterable[Any]]) -> None:
        """A step's buffers are among its arguments, which a skipped batch leaves as they are."""

    def name_weight(self, weight: Any, name: str) -> None:
        """A variable's own array is not the one that a step computes with. `name_arguments` names that."""

    def overwrite(self, weight: Any, array: Array) -> None:
        raise ValueError("a JAX array cannot be changed in place")

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        """The jaxpr shows the scale, whichever library applies it."""


def described(info: TensorInfo, kind: Any, device: str) -> TensorInfo:
    """`kind` is an array or an abstract value."""
    if is_key(kind.dtype):
        kind = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(kind.shape, kind.dtype))
    return structs.replace(info, dtype=kind.dtype.name, shape=tuple(kind.shape), device=device)
