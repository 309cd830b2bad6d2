"""Every use of TensorFlow's private API. A test fails when one of them moves."""

import functools
import operator
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tensorflow.core.framework import function_pb2
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function, polymorphic_function
from tensorflow.python.framework import auto_control_deps_utils, errors, op_callbacks, op_def_registry, ops, registry
from tensorflow.python.ops import handle_data_util, resource_variable_ops, script_ops, stateful_random_ops
from tensorflow.python.trackable import base
from tensorflow.python.util import tf_stack

from ...schema.catalog import Line

AtomicFunction: Any = atomic_function.AtomicFunction
PolymorphicFunction: Any = polymorphic_function.Function
FunctionDef: Any = function_pb2.FunctionDef
EagerTensor: Any = ops.EagerTensor
Trackable: Any = base.Trackable
Registry: Any = registry.Registry
gradient_registry: Any = ops._gradient_registry
execution: Any = execute  # Graph ops reach the gradient tape through its `record_gradient`.

tensors_of_element: Callable[[Any, Any], list[Any]] = structure.to_tensor_list
op_definition: Callable[[str], Any] = functools.lru_cache(4096)(op_def_registry.get)
unrecorded: Callable[[], Any] = record.stop_recording
is_recording: Callable[[], bool] = record.could_possibly_record
source_mapped_stack: Callable[[], Any] = tf_stack.extract_stack  # Undoes AutoGraph's rewriting.
element_count: Callable[[Any], int] = operator.methodcaller("_num_elements")
rank_of: Callable[[Any], int] = operator.methodcaller("_rank")
host_view: Callable[[Any], Any] = operator.methodcaller("_numpy")  # Without the copy that `.numpy()` makes.
inputs_of_dataset: Callable[[Any], Sequence[Any]] = operator.methodcaller("_inputs")
atomic_of: Callable[[Any], Any] = operator.attrgetter("_inference_function")
# The positions of the variables that a function's graph only reads.
read_only_arguments: Callable[[Any], list[int]] = auto_control_deps_utils.get_read_only_resource_input_indices_graph

XLA_ATTRIBUTE = "_XlaMustCompile"
VARIANT_SUFFIX, VARIANT_CALL = "_tb_debugger_", "tb_debugger_call"  # These name a variant, and the node that calls it.
_VARIANT_MARKS = re.compile(rf"{VARIANT_SUFFIX}\d+|{VARIANT_CALL}/")
MODULE_FIELDS = ("_self_", "_name")  # A `tf.Module` keeps its own data in attributes that begin so.
THREAD_START = "_bootstrap_inner"  # This method of `threading.Thread` is the first to run on a new thread.


def set_op_callback(callback: Any, on: bool) -> None:
    """Add the callback to this thread's, or remove it."""
    if on != (callback in context.context().op_callbacks):
        (op_callbacks.add_op_callback if on else op_callbacks.remove_op_callback)(callback)


class _Own(threading.local):
    is_running = False


_OWN = _Own()
is_unobserved: Callable[[], bool] = functools.partial(getattr, _OWN, "is_running")  # Every op asks, so it has no frame.


@contextmanager
def unobserved() -> Iterator[None]:
    """Run the debugger's own ops: eagerly, and seen by no tape and by none of its hooks."""
    was, _OWN.is_running = _OWN.is_running, True
    try:
        with context.eager_mode(), record.stop_recording():
            yield
    finally:
        _OWN.is_running = was


def silent_reads(kind: str, inputs: Sequence[Any], frame: FrameType) -> list[tuple[Any, Any]]:
    """Return handle and value of each variable that an eager op was handed, and read without telling a callback.

    The `frame` is that of the op's generated function, whose parameters are named after the op's inputs.
    """
    given: list[Any] = []
    arguments = frame.f_locals
    for declared in op_definition(kind).input_arg:
        item = arguments.get(declared.name)
        given += item if declared.number_attr and isinstance(item, list | tuple) else [item]
    pairs = zip(given, inputs, strict=True) if len(given) == len(inputs) else ()
    return [(item.handle, value) for item, value in pairs if type(item) is resource_variable_ops.ResourceVariable]


def pass_gradient_through(original: Any, edited: Any) -> None:
    record.record_operation("Edit", [edited], [original], lambda gradient: [gradient])


def wrapped_variable(keras_variable: Any) -> Any:
    return getattr(keras_variable, "_value", None)


def learning_rate_of(optimizer: Any) -> tuple[Any, Any]:
    """Return a Keras optimizer's rate, which is a variable or a schedule, and the counter that a schedule takes."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    variable = wrapped_variable(inner._learning_rate)
    is_variable = resource_variable_ops.is_resource_variable(variable)
    return variable if is_variable else inner._learning_rate, wrapped_variable(inner._iterations)


def global_generator() -> Any:
    """Return the global generator, or None if the program has not asked for it yet: making it would draw a seed."""
    return stateful_random_ops.global_generator


def tracing_graph() -> Any:
    """Return the `tf.function` graph that is being traced on this thread, or None."""
    if context.executing_eagerly():
        return None
    graph = ops.get_default_graph()
    return graph if graph.building_function else None


def is_in_v1_graph() -> bool:
    return not context.executing_eagerly() and tracing_graph() is None


def is_in_scope(tensor: Any) -> bool:
    """Return whether a symbolic tensor belongs to the function that is being traced, or to one around it."""
    graph = tracing_graph()
    while graph is not None and graph.building_function:
        if graph is tensor.graph:
            return True
        graph = graph.outer_graph
    return False


def position_of(op: Any) -> int:
    """Return the op's place in its graph. `graph.version` is that of the graph's latest op."""
    return int(op._id) - 1


def graphs_of_dataset(dataset: Any) -> list[Any]:
    return [each.function.graph for each in dataset._functions()]


def map_function_of(dataset: Any) -> Any:
    """Return the concrete function of `Dataset.map`, or None for any other kind of stage."""
    return dataset._map_func.function if type(dataset).__name__ in ("_MapDataset", "_ParallelMapDataset") else None


def variable_dtype(tensor: Any) -> int | None:
    """Return the dtype of the variable whose handle this is, or None for any other tensor."""
    data = getattr(tensor, "_handle_data", None)
    return int(data.shape_and_type[0].dtype) if data is not None and len(data.shape_and_type) == 1 else None


def plain_variable(value: Any) -> Any:
    """Make a variable that no distribution strategy mirrors, on the device where the value is."""
    # A worker of a cluster goes on calling its tensors' devices by the job that it had before it joined.
    with ops.device("/device:" + value.backing_device.rpartition("/device:")[2]):
        return resource_variable_ops.ResourceVariable(value, trainable=False)


def is_first_replica() -> bool:
    replica = distribute_lib.get_replica_context()
    return not (replica and replica._replica_id)


def task_of(strategy: Any) -> tuple[str, int, int] | None:
    """Return a multi-worker strategy's cluster, this worker's place in it, and its size."""
    extended = strategy.extended
    if getattr(extended, "_num_workers", 1) < 2:
        return None
    return str(extended._cluster_spec.as_dict()), int(extended._id_in_cluster), int(extended._num_workers)


def callee(function: Any, name: str) -> Any:
    children = (child for child in function.children if child.name.decode() == name)
    return function.graph._get_function(name) or next(children, None)


def traces_of(function: Any) -> list[Any]:
    return [concrete.graph for concrete in vars(function).get("_function_cache", {}).values()]


def forget_traces(function: Any) -> None:
    function._function_cache.clear()


def register(definition: Any) -> Any:
    """Make a function callable by its name, for as long as the result is alive."""
    return atomic_function.from_function_def(definition, None)


def call(name: str, args: Sequence[Any], outputs: int) -> list[Any]:
    return list(context.context().call_function(name.encode(), list(args), outputs) or ())


def call_as(function: Any, name: str, args: Sequence[Any], outputs: int) -> list[Any]:
    """Call a variant as `call_flat` calls the function: off the tape, and with its source lines in errors."""
    try:
        if not is_recording():
            return call(name, args, outputs)
        with record.stop_recording():
            return call(name, args, outputs)
    except errors.OpError as error:
        error._message = _VARIANT_MARKS.sub("", error.message)  # The lines are looked up by the original names.
        with atomic_function.InterpolateRuntimeError(function):
            raise


def with_handle_data(function: Any, outputs: Any) -> Any:
    for output, kind in zip(outputs or (), function.function_type.flat_outputs, strict=False):
        if data := kind.dtype._handle_data:
            handle_data_util.set_handle_data(output, data.shape_inference)
    return outputs


def run_op(kind: str, inputs: Sequence[Any], attributes: Sequence[Any], outputs: int) -> list[Any]:
    return list(execute.execute(kind, outputs, list(inputs), tuple(attributes), context.context()) or ())


def taking_tensors(function: Callable[..., Any], gives: list[Any]) -> Any:
    """Make a function fit for an EagerPyFunc node, which hands it tensors that stay on their device."""
    return script_ops.EagerFunc(function, gives, False)


def host_function_token(function: Callable[..., Any]) -> bytes:
    """Return the token by which a PyFunc or an EagerPyFunc node calls a function. The caller keeps that alive."""
    return str(script_ops._py_funcs.insert(function)).encode()


def begins_graph(line: Line) -> bool:
    """Return whether the frames beneath this one trace a function, a branch or a loop's body."""
    return line.function == "func_graph_from_py_func"
