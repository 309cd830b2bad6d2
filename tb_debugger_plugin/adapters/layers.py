"""What a PyTorch module's call and a Keras layer's call have in common."""

import copy
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..agent.session import Session
from ..agent.steps import Calls
from ..schema.catalog import Kind, Line, TensorInfo
from ..tensors.dtypes import Array
from ..tensors.pictures import Layout

_MOST_PARTS = 64


@dataclass(frozen=True)
class LayerInfo:
    name: str
    type: str
    input_name: str  # For when it is called at the top level.
    made_at: tuple[Line, ...] = ()
    layout: Layout = "unknown"
    weights: tuple[str, ...] = ()
    is_model: bool = True  # A top-level call of it is a model call. A loss module's is not.
    is_transparent: bool = False  # A wrapper such as DDP, whose output has a name already.

    def outputs(self) -> list[TensorInfo]:
        """As they are listed before the layer has run."""
        kinds: dict[str, Kind] = {self.name: "activation", f"{self.name}.grad": "gradient"}
        return [TensorInfo(name, kind, self.type, stack=self.made_at) for name, kind in kinds.items()]


@dataclass(frozen=True)
class Gradient:
    """One that a Keras optimizer is about to apply. `weight` is the backend's own variable."""

    name: str
    weight: Any
    gradient: Any


class Nesting(threading.local):
    depth = 0
    in_model = False
    layer = ""  # The innermost one that is running.


class Backend(Protocol):
    """What the code here, and the Keras adapter, need of a framework."""

    nesting: Nesting

    def is_tensor(self, item: object) -> bool: ...
    def is_untouchable(self) -> bool: ...
    def is_tapping(self) -> bool: ...
    def stack(self) -> tuple[Line, ...]: ...  # Empty where the tensors are listed already.
    def layer_changed(self) -> None: ...
    def calls(self) -> Calls: ...
    def model_called(self) -> None: ...
    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any: ...
    def name_weight(self, weight: Any, name: str) -> None: ...
    def announce(self, infos: Iterable[TensorInfo]) -> None: ...
    def device_of(self, weight: Any) -> str: ...
    def overwrite(self, weight: Any, array: Array) -> None: ...
    def loss_scaled(self, loss: Any, scaled: Any) -> None: ...
    def apply_gradients(
        self, optimizer: Any, gradients: list[Gradient], scale: Any, apply: Callable[[list[Any]], Any]
    ) -> Any: ...


def call_layer(
    session: Session,
    backend: Backend,
    layer: LayerInfo,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    nesting = backend.nesting
    is_model_call = not nesting.depth and layer.is_model
    if is_model_call:
        with session.shield:
            backend.model_called()
            if backend.is_tapping():
                args, kwargs = _emit_inputs(backend, layer, args, kwargs)
    outer = nesting.depth, nesting.in_model, nesting.layer
    nesting.depth, nesting.in_model, nesting.layer = outer[0] + 1, outer[1] or is_model_call, layer.name
    backend.layer_changed()
    try:
        output = run(*args, **kwargs)
    finally:
        nesting.depth, nesting.in_model, nesting.layer = outer
        backend.layer_changed()
    if backend.is_tapping() and not layer.is_transparent:
        with session.shield:
            output = _emit_output(backend, layer, output, [*args, *kwargs.values()])
    return output


def _emit_inputs(
    backend: Backend, layer: LayerInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    name, stack = backend.calls().name(layer.input_name), backend.stack()

    def emit(part: str, tensor: Any) -> Any:
        return backend.emit(TensorInfo(part, "input", "input", stack=stack, layout=layer.layout), tensor, ())

    return _map(args, name, "", backend.is_tensor, emit), _map(kwargs, name, "", backend.is_tensor, emit)


def _emit_output(backend: Backend, layer: LayerInfo, output: Any, arguments: list[Any]) -> Any:
    stack = _stack_of(layer, backend.stack())

    def emit(part: str, tensor: Any) -> Any:
        return backend.emit(
            TensorInfo(part, "activation", layer.type, inputs=layer.weights, stack=stack, layout=layer.layout),
            tensor,
            arguments,
        )

    return _map(output, backend.calls().name(layer.name), "out", backend.is_tensor, emit)


def _stack_of(layer: LayerInfo, stack: tuple[Line, ...]) -> tuple[Line, ...]:
    """A layer that a library container calls has no call line of the user's, so the line that made it serves."""
    return stack if not stack or _is_called_by_user(stack) else (*stack, *layer.made_at[-1:])


def _is_called_by_user(stack: tuple[Line, ...]) -> bool:
    callers = (line for line in reversed(stack) if line.function in ("forward", "call") or not line.library)
    caller = next(callers, None)
    return caller is not None and not caller.library


def _map(item: Any, name: str, word: str, is_tensor: Callable[[object], bool], emit: Callable[[str, Any], Any]) -> Any:
    """Emits each tensor in nested tuples, lists and dicts. The same object comes back unless one was edited."""
    if is_tensor(item):
        return emit(name, item)
    if isinstance(item, Mapping):
        names = {key: f"{name}.{key}" for key in list(item)[:_MOST_PARTS]}
    elif isinstance(item, tuple | list):
        names = {place: f"{name}.{word}{place}" if place else name for place in range(min(len(item), _MOST_PARTS))}
        if len(item) > 1 and not is_tensor(item[0]):
            names[0] = f"{name}.{word}0"
    else:
        return item
    parts = {key: (part := item[key], _map(part, part_name, word, is_tensor, emit)) for key, part_name in names.items()}
    edited = {key: new for key, (old, new) in parts.items() if new is not old}
    if not edited:
        return item
    if isinstance(item, tuple):
        values = [edited.get(place, part) for place, part in enumerate(item)]
        return type(item)(*values) if hasattr(item, "_fields") else type(item)(values)
    changed: Any = copy.copy(item)
    for key, part in edited.items():
        changed[key] = part
    return changed
