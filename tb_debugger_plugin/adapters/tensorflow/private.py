"""Every use of TensorFlow's private API. `check_names` fails when one of them has moved."""

import functools
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.data.ops import (
    batch_op,
    cache_op,
    dataset_autograph,
    dataset_ops,
    map_op,
    random_op,
    shuffle_op,
    snapshot_op,
    structured_function,
)
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_lib, mirrored_run
from tensorflow.python.eager import backprop, context, execute, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    attributes,
    concrete_function,
    polymorphic_function,
)
from tensorflow.python.framework import (
    auto_control_deps_utils,
    dtypes,
    func_graph,
    op_callbacks,
    op_def_registry,
    ops,
    registry,
)
from tensorflow.python.ops import handle_data_util, resource_variable_ops, script_ops, stateful_random_ops
from tensorflow.python.trackable import base
from tensorflow.python.util import tf_stack

from ...agent.sources import name_of
from ...agent.stacks import is_users
from ...schema.catalog import Line
from ..common.names import require, require_in_code

AtomicFunction: Any = atomic_function.AtomicFunction
PolymorphicFunction: Any = polymorphic_function.Function
FunctionDef: Any = function_pb2.FunctionDef
EagerTensor: Any = ops.EagerTensor
Trackable: Any = base.Trackable
Registry: Any = registry.Registry
gradient_registry: Any = ops._gradient_registry
execution: Any = execute  # Graph ops reach the gradient tape through its `record_gradient`.

ResourceVariable: Any = resource_variable_ops.ResourceVariable
# The first is the class of a plain `tf.Variable`, and the second of one that is loaded, or made in a `tf.function`.
VARIABLE_CLASSES: Any = ResourceVariable, resource_variable_ops.UninitializedVariable
replica_threads: Any = mirrored_run
MAP_STAGES: Any = map_op._MapDataset, map_op._ParallelMapDataset
BATCH_STAGES: Any = batch_op._BatchDataset, batch_op._ParallelBatchDataset
SelectingStage: Any = dataset_ops.UnaryUnchangedStructureDataset  # It picks, repeats or orders its input's elements.
_DRAWING_STAGES: Any = shuffle_op._ShuffleDataset, random_op._RandomDataset
_STORING_STAGES: Any = cache_op.CacheDataset, snapshot_op._SnapshotDataset
_MultiWorker: Any = collective_all_reduce_strategy.CollectiveAllReduceExtended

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

XLA_ATTRIBUTE: str = attributes.XLA_COMPILE
INPUT_SHAPES: str = attributes.INPUT_SHAPES
CALLERS_ATTRIBUTES = {INPUT_SHAPES, attributes.EAGER_RUNTIME_CONSTRUCTION_CONTEXT}  # A wrapper needs them.
COLOCATION, OUTPUT_SHAPES = "_class", "_output_shapes"  # These are attributes of a node.
EAGER_CONSTANT = "_EagerConst"
TAPE_SCOPE = "gradient_tape/"  # The name of each node that a tape adds begins so.
LOOP_BODY = "scan_body"  # This is in the name of what AutoGraph makes of the body of `for batch in dataset`.
VARIANT_SUFFIX, VARIANT_CALL = "_tb_debugger_", "tb_debugger_call"  # These name a variant, and the node that calls it.
_VARIANT_MARKS = re.compile(rf"{VARIANT_SUFFIX}\d+|{VARIANT_CALL}/")
MODULE_FIELDS = ("_self_", "_name")  # A `tf.Module` keeps its own data in attributes that begin so.
_FUNCTION_FOLDER = os.path.dirname(name_of(polymorphic_function.__file__))
RUN_REPLICAS = "_call_for_each_replica"  # It takes a strategy, a function, and the arguments for that.
THREAD_START = "_bootstrap_inner"  # This method of `threading.Thread` is the first to run on a new thread.


def check_names() -> None:
    """Raise AttributeError if TensorFlow lacks a name that is used only later. It does not start the runtime."""
    require(context, "context", "eager_mode")
    require(context.Context, "call_function", "op_callbacks", "set_config_key_value", "get_config_key_value")
    require(op_callbacks, "add_op_callback", "remove_op_callback")
    require(execute, "execute", "record_gradient")
    require(record, "record_operation")
    require(EagerTensor, "_num_elements", "_rank", "_numpy", "_handle_data")
    require(tf.Operation, "_id")
    require(ops, "get_default_graph")
    require(func_graph.FuncGraph, "_get_function", "outer_graph", "internal_captures", "deferred_internal_captures")
    require(func_graph.FuncGraph, "capture", "trainable_variables")
    require_in_code(func_graph.FuncGraph, "inputs", "outputs", "structured_input_signature")
    require_in_code(tf.Operation.colocation_groups, COLOCATION)
    require_in_code(tf.Graph, OUTPUT_SHAPES)
    require(AtomicFunction, "call_flat", "name", "graph", "children", "cached_definition", "function_type")
    require(atomic_function, "from_function_def", "InterpolateRuntimeError")
    require_in_code(AtomicFunction.call_flat, "flat_outputs", "_handle_data", "shape_inference")
    require_in_code(AtomicFunction.call_flat, "_bound_context", "call_function")
    require_in_code(concrete_function.ConcreteFunction, "_inference_function")
    require(concrete_function.ConcreteFunction, "captured_inputs", "function_def")
    require_in_code(PolymorphicFunction, "_function_cache")
    require(polymorphic_function.function_cache.FunctionCache, "values", "clear")
    require_in_code(dtypes.DType, "_handle_data")
    require_in_code(tf.errors.OpError, "_message")
    require_in_code(tf.Module, "_name")
    require_in_code(Trackable, "_self_unconditional_checkpoint_dependencies")
    require_in_code(backprop._MockOp, "attrs")
    require_in_code(backprop._gradient_function, TAPE_SCOPE)
    require_in_code(dataset_autograph._tf_ag_dataset_for_stmt, LOOP_BODY)
    require(tf.data.Dataset, "_inputs", "_functions")
    require(structured_function.StructuredFunctionWrapper, "function")
    for stages, *names in (
        (MAP_STAGES, "_map_func"),
        (BATCH_STAGES, "_batch_size"),
        (_DRAWING_STAGES, "_seed", "_seed2"),
    ):
        for stage in stages:
            require_in_code(stage, *names)
    require(handle_data_util, "set_handle_data")
    require(script_ops, "EagerFunc")
    require(script_ops._py_funcs, "insert")
    require(stateful_random_ops, "global_generator")
    require(func_graph, "func_graph_from_py_func")
    require(mirrored_run, RUN_REPLICAS)
    require(distribute_lib.ReplicaContext, "_replica_id")
    require_in_code(_MultiWorker, "_num_workers", "_cluster_spec", "_id_in_cluster")
    for kind in (EAGER_CONSTANT, "EagerPyFunc", "PyFunc", "Stage", "StageClear", "StatefulPartitionedCall"):
        if op_definition(kind) is None:
            raise AttributeError(f"there is no op {kind!r}")


def set_op_callback(callback: Any, on: bool) -> None:
    """Add the callback to this thread's, or remove it."""
    if on != (callback in context.context().op_callbacks):
        (op_callbacks.add_op_callback if on else op_callbacks.remove_op_callback)(callback)


def drop_running_callback(callback: Any) -> None:
    """Remove an op callback from inside itself, unless TensorFlow would then pass over one that follows it."""
    if (callbacks := context.context().op_callbacks)[-1:] == [callback]:
        callbacks.pop()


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
    return [(item.handle, value) for item, value in pairs if type(item) is ResourceVariable]


def pass_gradient_through(original: Any, edited: Any) -> None:
    record.record_operation("Edit", [edited], [original], lambda gradient: [gradient])


@functools.cache
def of_keras() -> Any:
    """Return the uses of Keras's private API. It imports Keras, and so is for a program that has."""
    from ..keras import private

    return private


def wrapped_variable(item: Any) -> Any:
    """Return the variable inside one of Keras's, or None for anything else."""
    is_wrapper = "keras" in sys.modules and isinstance(item, sys.modules["keras"].Variable)
    return of_keras().backend_variable(item) if is_wrapper else None


def logits_behind(tensor: Any) -> Any:
    return of_keras().logits_behind(tensor) if "keras" in sys.modules else None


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
    return dataset._map_func.function if isinstance(dataset, MAP_STAGES) else None


def batch_size_of(stage: Any) -> int:
    return int(stage._batch_size)


def remembers_epochs(stage: Any) -> bool:
    """Return whether an epoch changes the next. Without a seed, one order is as good as another."""
    return (
        bool(stage._seed or stage._seed2) if isinstance(stage, _DRAWING_STAGES) else isinstance(stage, _STORING_STAGES)
    )


def variable_dtype(tensor: Any) -> int | None:
    """Return the dtype of the variable whose handle this is, or None for any other tensor."""
    data = tensor._handle_data if isinstance(tensor, EagerTensor) else None
    return int(data.shape_and_type[0].dtype) if data is not None and len(data.shape_and_type) == 1 else None


def variable_rank(handle: Any) -> int:
    """Return the rank of the variable whose handle this is, or -1 if that is not fixed."""
    shape = handle._handle_data.shape_and_type[0].shape
    return -1 if shape.unknown_rank else len(shape.dim)


def is_made_by_keras() -> bool:
    """Return whether the variable that is being made will be inside one of Keras's."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith("keras."):
            return True
        frame = frame.f_back
    return False


def is_keras_loop(line: Line) -> bool:
    return line.library and line.function in ("predict", "predict_on_batch", "evaluate", "test_on_batch")


def plain_variable(value: Any) -> Any:
    """Make a variable that no distribution strategy mirrors, on the device where the value is."""
    # A worker of a cluster goes on calling its tensors' devices by the job that it had before it joined.
    with tf.device("/device:" + value.backing_device.rpartition("/device:")[2]):
        return ResourceVariable(value, trainable=False)


def is_first_replica() -> bool:
    replica = tf.distribute.get_replica_context()
    return not (replica and replica._replica_id)


def task_of(strategy: Any) -> tuple[str, int, int] | None:
    """Return a multi-worker strategy's cluster, this worker's place in it, and its size."""
    extended = strategy.extended
    if not isinstance(extended, _MultiWorker) or extended._num_workers < 2:
        return None
    return str(extended._cluster_spec.as_dict()), int(extended._id_in_cluster), int(extended._num_workers)


def publish(key: str) -> None:
    """Put a key into the store that the workers of a cluster share."""
    context.context().set_config_key_value(key, "1")


def is_published(key: str, seconds: float) -> bool:
    try:
        return bool(context.context().get_config_key_value(key, int(seconds * 1000)))
    except tf.errors.OpError:
        return False


def callee(function: Any, name: str) -> Any:
    children = (child for child in function.children if child.name.decode() == name)
    return function.graph._get_function(name) or next(children, None)


def traces_of(function: Any) -> list[Any]:
    is_whole = "_function_cache" in vars(function)  # One whose `__init__` has raised may still be alive.
    return [concrete.graph for concrete in function._function_cache.values()] if is_whole else []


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
    except tf.errors.OpError as error:
        error._message = _VARIANT_MARKS.sub("", error.message)  # The lines are looked up by the original names.
        with atomic_function.InterpolateRuntimeError(function):
            raise


class _Redirection:
    """The runtime as one function sees it, whose eager calls go to another."""

    def __init__(self, name: str, keep_alive: object) -> None:
        self._name, self._keep_alive = name, keep_alive

    def __getattr__(self, name: str) -> Any:
        return getattr(context.context(), name)

    def call_function(self, _: bytes, args: list[Any], outputs: int) -> Any:
        return context.context().call_function(self._name.encode(), args, outputs)


def redirect(function: Any, name: str, keep_alive: object) -> None:
    """Have the named function run in this one's place for good. Tracing and saving still see the original."""
    function._bound_context = _Redirection(name, keep_alive)


def copy_handle_data(function: Any, outputs: Any) -> None:
    for output, kind in zip(outputs or (), function.function_type.flat_outputs, strict=False):
        if data := kind.dtype._handle_data:
            handle_data_util.set_handle_data(output, data.shape_inference)


def run_op(kind: str, inputs: Sequence[Any], attributes: Sequence[Any], outputs: int) -> list[Any]:
    """Run an op eagerly. An op callback is given None for an attribute that has its default, which is left out here."""
    pairs = zip(attributes[::2], attributes[1::2], strict=True)
    flat = tuple(each for name, value in pairs if value is not None or "shape" in name for each in (name, value))
    return list(execute.execute(kind, outputs, list(inputs), flat, context.context()) or ())


def taking_tensors(function: Callable[..., Any], gives: list[Any]) -> Any:
    """Make a function fit for an EagerPyFunc node, which hands it tensors that stay on their device."""
    return script_ops.EagerFunc(function, gives, False)


def host_function_token(function: Callable[..., Any]) -> bytes:
    """Return the token by which a PyFunc or an EagerPyFunc node calls a function. The caller keeps that alive."""
    return str(script_ops._py_funcs.insert(function)).encode()


def begins_graph(line: Line) -> bool:
    """Return whether the frames beneath this one trace a function, a branch or a loop's body."""
    return line.function == "func_graph_from_py_func"


def calls_function(line: Line) -> bool:
    """Return whether it is one of the frames between a `tf.function`'s caller and its code."""
    return line.file.startswith(_FUNCTION_FOLDER)


def traces_stage(line: Line) -> bool:
    """Return whether the frames beneath this one trace a function of a `tf.data` pipeline."""
    return line.file == name_of(structured_function.__file__)
