"""A layer's call as all frameworks report it: its inputs, its output, and their names."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from ...agent.attention import SUFFIX
from ...agent.containers import Naming, leaves, mapped
from ...agent.contract import Agent, Derive, LayerInfo, Layers, ModelCall
from ...agent.values import Value
from ...schema.catalog import INPUT_SUFFIX, LABELS, MADE_HERE, Line, TensorInfo


def call_layer(
    agent: Agent,
    backend: Layers,
    layer: LayerInfo,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    in_training_mode: bool = True,
) -> Any:
    """Run a layer and report its tensors. A call from outside any other layer is reported as a model's first."""
    if layer.is_model and not backend.nesting.depth:
        with agent.error_boundary:
            call = ModelCall(layer.name, backend.records_gradients(), in_training_mode, layer.has_weights)
            backend.model_called(call)
    return run_layer(agent, backend, layer, run, args, kwargs)


def run_layer(
    agent: Agent, backend: Layers, layer: LayerInfo, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Run a layer whose call has been reported, if it is a model's, and report its tensors."""
    nesting = backend.nesting
    is_model_call = not nesting.depth and layer.is_model
    if backend.is_tapping():
        with agent.error_boundary:
            if is_model_call:
                args, kwargs = _emit_inputs(backend, layer, args, kwargs)
            if not layer.is_transparent and backend.is_tapping():  # A stop at an input may have changed that.
                _emit_layer_input(agent, backend, layer, [*args, *kwargs.values()])
    outer = nesting.depth, nesting.in_model, nesting.layer
    nesting.depth, nesting.in_model, nesting.layer = outer[0] + 1, outer[1] or is_model_call, layer.name
    calls = nesting.calls = nesting.calls + 1
    backend.layer_changed()
    try:
        output = run(*args, **kwargs)
    except BaseException:
        if is_model_call:
            agent.pass_abandoned()
        raise
    finally:
        nesting.depth, nesting.in_model, nesting.layer = outer
        backend.layer_changed()
    if not backend.is_tapping():
        return output
    return emit_output(agent, backend, layer, output, args, kwargs, is_container=nesting.calls > calls)


def emit_output(
    agent: Agent, backend: Layers, layer: LayerInfo, output: Any, args: Any, kwargs: Any, is_container: bool = False
) -> Any:
    """Return the output to go on with, which is another if the user has edited it."""
    if not layer.is_transparent:
        with agent.error_boundary:
            output = _emit_output(backend, layer, output, [*args, *kwargs.values()], is_container)
    return output


def emit_labels(agent: Agent, backend: Layers, labels: Any, only_first: bool = False) -> None:
    """Report what a loss function was given as its target, unless the program has a tensor of that name itself."""
    known = agent.listing.known(LABELS)
    if known and known.kind != "labels":
        return
    name, stack = backend.name_call(LABELS), backend.stack()

    def emit(part: str, tensor: Any) -> Any:
        return backend.emit(TensorInfo(part, "labels", "labels", stack=stack), tensor, ())

    if name == LABELS or not only_first:
        _emit_each(backend, labels, name, emit)


def emit_attention(backend: Layers, layer: str, op: str, tensors: Mapping[str, Any], derive: Derive) -> None:
    name = name_of_part(backend.name_call, layer, SUFFIX)
    info = TensorInfo(name, "attention", op, stack=backend.stack(), layout="channels_first")
    backend.emit_derived(info, tensors, derive)


def _emit_layer_input(agent: Agent, backend: Layers, layer: LayerInfo, arguments: list[Any]) -> None:
    """Report a layer's first input ahead of the call, which may change it. A model's input may have the name."""
    given = (part for each in arguments for part in (each[:1] if type(each) in (list, tuple) else [each]))
    first = next(filter(backend.is_tensor, given), None)
    if first is not None and agent.listing.known(layer.name + INPUT_SUFFIX) is None:
        info = TensorInfo(name_of_part(backend.name_call, layer.name, INPUT_SUFFIX), "layer_input")
        backend.emit_derived(info, {"": first}, operator.itemgetter(""))


def name_of_part(name_call: Callable[[str], str], layer: str, suffix: str) -> str:
    """Return `fc@2.input` in a layer's second call."""
    return layer + name_call(layer + suffix).removeprefix(layer + suffix) + suffix


def report_derived(agent: Agent, info: TensorInfo, value: Value, traced: tuple[Line, ...] = ()) -> None:
    if info.kind == "attention":
        known = agent.listing.known(info.name)
        if known is None or known.shape is None or (known.shape != value.shape and agent.demand.lists):
            agent.listing.declare(structs.replace(info, dtype=value.dtype, shape=value.shape))
    if agent.demand.wants_derived(info.name):
        agent.tensor_computed(info.name, value, traced=traced)


def watch_info(agent: Agent, name: str, stack: Callable[[], tuple[Line, ...]]) -> TensorInfo:
    """Describe a tensor of `tbdbg.watch`. Its stack is taken only while tensors are being listed."""
    known = agent.listing.known(name)
    is_listed = known is not None and bool(known.stack) and not agent.demand.lists
    return TensorInfo(name, "watch", "watch", stack=known.stack if known and is_listed else stack())


def named_inputs(args: Any, kwargs: Any, name: str, is_tensor: Callable[[object], bool]) -> dict[str, Any]:
    """Return the tensors among a call's arguments, under the names that the tab has for a model's inputs."""
    found: dict[str, Any] = {}
    for item in [args[0]] if len(args) == 1 and not kwargs else [args, kwargs]:
        for part, tensor in leaves(item, is_tensor, name, _place_names("", is_tensor)):
            if is_tensor(tensor):
                found.setdefault(part, tensor)
    return found


def _emit_inputs(
    backend: Layers, layer: LayerInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    name, stack = backend.name_call(layer.input_name), backend.stack()

    def emit(part: str, tensor: Any) -> Any:
        return backend.emit(TensorInfo(part, "input", "input", stack=stack, layout=layer.layout), tensor, ())

    if len(args) == 1 and not kwargs:  # Most models take one input.
        return (_emit_each(backend, args[0], name, emit),), kwargs
    return _emit_each(backend, args, name, emit), _emit_each(backend, kwargs, name, emit)


def _emit_output(backend: Layers, layer: LayerInfo, output: Any, arguments: list[Any], is_container: bool) -> Any:
    name, stack = backend.name_call(layer.name), _stack_of(layer, backend.stack())

    def emit(part: str, tensor: Any) -> Any:
        # With fewer than three axes, a sequence layer has run on one example or on a packed sequence.
        axis = layer.batch_axes[part != name] if layer.batch_axes and len(tensor.shape) > 2 else None
        info = TensorInfo(
            part,
            "activation",
            layer.type,
            inputs=layer.weights,
            stack=stack,
            layout=layer.layout,
            batch_axis=axis,
            is_container=is_container,
        )
        return backend.emit(info, tensor, arguments)

    return _emit_each(backend, output, name, emit, "out")


def _stack_of(layer: LayerInfo, stack: tuple[Line, ...]) -> tuple[Line, ...]:
    """Return a layer's stack. If a library's container calls it, the line that made it stands for the call."""
    callers = (line for line in reversed(stack) if line.function in ("forward", "call") or not line.library)
    if not stack or ((caller := next(callers, None)) and not caller.library):
        return stack
    return (*stack, *(structs.replace(line, function=MADE_HERE) for line in layer.made_at[-1:]))


def _place_names(word: str, is_tensor: Callable[[object], bool]) -> Naming:
    """Name a sequence's parts `fc`, `fc.out1` and so on. The first keeps the plain name unless it is one of several."""

    def naming(name: str, container: Any, key: Any) -> str:
        if isinstance(container, Mapping):
            return f"{name}.{key}"
        return f"{name}.{word}{key}" if key or (len(container) > 1 and not is_tensor(container[0])) else name

    return naming


def _emit_each(backend: Layers, item: Any, name: str, emit: Callable[[str, Any], Any], word: str = "") -> Any:
    return mapped(item, backend.is_tensor, emit, name, _place_names(word, backend.is_tensor))
