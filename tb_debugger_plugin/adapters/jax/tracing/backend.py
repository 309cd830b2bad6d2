"""JAX's side of the layers of Flax and of Keras. A traced tensor is tapped, and an eager one is reported."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.source_info_util import extend_name_stack
from msgspec import structs

from ....agent.contract import Agent, Derive, LayerInfo, ModelCall, Nesting, OptimizerCall
from ....agent.values import Value
from ....schema.catalog import Kind, Line, TensorInfo
from ....tensors.dtypes import Array
from ...common.layers import call_layer, report_derived
from .. import private, stacks
from ..values import array_like, device_of, is_key, value_of_array
from .tape import Tape
from .taps import TapSpec, add_tap

_EVALUATED = TensorInfo("loss", "loss", "loss")


class LayerScope(str):
    """A scope in an equation's name stack that names a layer."""


def is_building_jaxpr() -> bool:
    """Return whether this thread's ops are going into a jaxpr."""
    sink = private.innermost_sink()
    return private.is_staging(sink) or isinstance(sink, Tape)


class JaxBackend:
    """The `KerasBackend`. Traced calls get their numbers at run time: JAX may trace a loop's body twice or never."""

    def __init__(self, agent: Agent, begin_evaluation: Callable[[], None]) -> None:
        self.nesting = Nesting()
        self._carry_over: Callable[[Any, Any], None] = lambda tensor, tapped: None
        self._agent = agent
        self._begin_evaluation = begin_evaluation

    def set_carry_over(self, carry_over: Callable[[Any, Any], None]) -> None:
        """Take the function with which a library copies its own facts on a tensor to the one that replaces it."""
        self._carry_over = carry_over

    def is_tensor(self, item: object) -> bool:
        return isinstance(item, jax.Array) and not is_key(item.dtype)

    def is_untouchable(self) -> bool:
        """Return whether an eager transformation is running, and is not being taped."""
        return not (private.is_eager() or is_building_jaxpr())

    def is_tapping(self) -> bool:
        return self._agent.demand.inspects if private.is_eager() else is_building_jaxpr()

    def stack(self) -> tuple[Line, ...]:
        return stacks.stack_here()

    def layer_changed(self) -> None:
        """Do nothing, since an equation's name stack says which layer it is in."""

    def name_call(self, layer: str) -> str:
        return self._agent.name_call(layer) if private.is_eager() else layer

    def records_gradients(self) -> bool:
        return private.is_differentiating()

    def model_called(self, call: ModelCall) -> None:
        if private.is_eager():
            self._begin_evaluation()

    def call_layer(self, layer: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with extend_name_stack(LayerScope(layer.name)):  # The equations inside have this very object in their stacks.
            return call_layer(self._agent, self, layer, run, args, kwargs)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        if private.is_eager():
            return self._report(info, tensor)
        if info.kind not in ("input", "activation"):
            add_tap(TapSpec("shown", info, info.stack), tensor)
            return tensor
        # The program may read a constant as a Python number, which a tap's output would not allow.
        if not (isinstance(tensor, private.Tracer) or isinstance(private.innermost_sink(), Tape)):
            return tensor
        (tapped,) = add_tap(TapSpec("tensor", info, info.stack), tensor)
        self._carry_over(tensor, tapped)
        return tapped

    def _report(self, info: TensorInfo, tensor: Any) -> Any:
        agent = self._agent
        result = [tensor]

        def write(array: Array) -> Value:
            result[0] = array_like(tensor, array)
            self._carry_over(tensor, result[0])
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
            add_tap(TapSpec("derived", info, info.stack, tuple(tensors), derive=derive), *tensors.values())

    def name_arguments(self, tensors: Mapping[str, tuple[Any, Kind | None]], period: int = 0) -> None:
        """Say what these arguments of the step are. One without a kind is the state of a random generator."""
        if is_building_jaxpr() and tensors:
            kinds = tuple(kind for _, kind in tensors.values())
            spec = TapSpec("names", names=tuple(tensors), kinds=kinds, period=period)
            add_tap(spec, *(tensor for tensor, _ in tensors.values()))

    def call_keras_layer(self, layer: Any, info: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.call_layer(info, run, args, kwargs)

    def call_keras_loss(self, loss: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        with self._agent.error_boundary:
            if is_building_jaxpr() and not self.records_gradients() and self.is_tensor(result):
                self.emit(structs.replace(_EVALUATED, stack=self.stack()), result, ())
        return result

    def apply_gradients(self, call: OptimizerCall) -> Any:
        return call.apply([each.gradient for each in call.gradients])

    def device_of(self, weight: Any) -> str:
        return device_of(None)

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        """Do nothing: a jaxpr's tensors are listed when it is about to run, with their shapes."""

    def add_buffers(self, source: Callable[[], Iterable[Any]]) -> None:
        """Do nothing: a step's buffers are among its arguments, which a skipped batch leaves as they are."""

    def name_weight(self, weight: Any, name: str) -> None:
        """Do nothing: a step does not compute with a variable's own array, so `name_arguments` does the naming."""

    def overwrite(self, weight: Any, array: Array) -> None:
        raise ValueError("a JAX array cannot be changed in place")

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        """Do nothing: the jaxpr shows the scale, whichever library applies it."""


def described(info: TensorInfo, kind: Any, device: str) -> TensorInfo:
    """Return the description with the dtype and shape of `kind`, which is an array or an abstract value."""
    if is_key(kind.dtype):
        kind = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(kind.shape, kind.dtype))
    return structs.replace(info, dtype=kind.dtype.name, shape=tuple(kind.shape), device=device)
