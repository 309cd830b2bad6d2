"""The uses of PyTorch's private API, apart from hooks/workarounds.py. private_names.py checks that each is there."""

import ctypes
import functools
import importlib
import inspect
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _DatasetKind,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from ..common.identity import existing
from ..common.patches import Patches
from .mode import Mode

DispatchMode: Any = TorchDispatchMode
FunctionMode: Any = TorchFunctionMode
apply_function = vars(torch._C._FunctionBase)["apply"]
# Every custom Function comes to `apply_function` through this class. Until PyTorch 2.14, `Function.apply` is Python
# code that ends in its base's, which torch.compile never looks at.
FunctionBase: Any = torch.autograd.Function
if vars(FunctionBase)["apply"] is not apply_function:
    FunctionBase = torch.autograd.function._SingleLevelFunction
AutogradEngine: Any = torch._C._ImperativeEngine
ENGINE = "_execution_engine"  # `torch.autograd.Variable` keeps it under this name.
ENGINE_ARGUMENTS = (
    "tensors",
    "grad_tensors",
    "keep_graph",
    "create_graph",
    "inputs",
    "allow_unreachable",
    "accumulate_grad",
)
ENGINE_CALLER = vars(torch.autograd.graph)  # PyTorch's own calls of the engine come from here.
REPLICATE = "_replicate_for_data_parallel"
NEXT_INDEX = "_next_index"
PIPELINE_SCHEDULES = "torch.distributed.pipelining.schedules"
WeightedLayers = (torch.nn.Linear, torch.nn.Embedding, torch.nn.modules.conv._ConvNd)
RateContext: Any = torch.optim.lr_scheduler._enable_get_lr_call  # A scheduler's `step` makes one.
# Every `step` of a ReduceLROnPlateau calls this, which later releases have made private.
PLATEAU_TEST = "is_better" if hasattr(torch.optim.lr_scheduler.ReduceLROnPlateau, "is_better") else "_is_better"
LoaderIterator: Any = _BaseDataLoaderIter
DropoutModule: Any = torch.nn.modules.dropout._DropoutNd
LossModule: Any = torch.nn.modules.loss._Loss
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_MODULE_HOOKS = [getattr(torch.nn.modules.module, f"_global{table}") for table in _HOOK_TABLES]
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(print).__code__
_STEP_CELL = _STEP_WRAPPER.co_freevars.index("func")

running_node = torch._C._current_autograd_node
next_sequence_number = torch.autograd._get_sequence_nr
sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")  # That of an autograd node.
storage_key: Callable[[Any], int] = torch._C._storage_address  # It is the same for a tensor and its views.
viewed = operator.attrgetter("_base")  # The tensor that this one is a view of, or None.
buffers_of = operator.attrgetter("_buffers")  # A module's own table, where a buffer may also be None.
set_compiler_callback = torch._C._dynamo.eval_frame.set_eval_frame
is_compiling = torch.compiler.is_compiling
no_dispatch_modes: Callable[[], AbstractContextManager[None]] = torch._C._DisableTorchDispatch
norms_of = torch._foreach_norm
copy_each = torch._foreach_copy_
_C10D: Any = torch.distributed.distributed_c10d if torch.distributed.is_available() else None
_FAKE, _PROXY = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
is_dynamo_compiling = torch.compiler.is_dynamo_compiling
function_modes = torch._C._len_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
set_grad_enabled = torch._C._set_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_dispatch_mode = torch._C._get_dispatch_mode
in_func_transform = torch._C._are_functorch_transforms_active
_jit_state = torch._C._get_tracing_state
_graph_task = torch._C._current_graph_task_id

_QUESTIONS = operator.attrgetter("requires_grad", "grad_fn", "dtype", "device", "layout", "is_meta", "is_nested")
_answers: dict[type, bool] = {}

# This has an item for each stretch that is under way in which the debugger must do nothing, on any thread.
# The item says whether the tracer was on as that stretch began.
suspensions: list[bool] = []
# The types of the saved-tensor hooks that the program has used. They are noted only where a tensor cannot be asked.
packing_seen: set[type] = set()


@contextmanager
def suspended() -> Iterator[None]:
    """Keep the program's code in the block out of any step, whatever modules it calls."""
    suspensions.append(False)
    try:
        with no_dispatch_modes():
            yield
    finally:
        suspensions.pop()


class unobserved:
    """A context for the debugger's own ops, which no mode should see, and no transform such as vmap."""

    __slots__ = ("_dispatch", "_function", "_transforms")

    def __enter__(self) -> None:
        self._dispatch, self._function = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction()
        self._dispatch.__enter__()
        self._function.__enter__()
        self._transforms = torch._C._DisableFuncTorch() if in_func_transform() else None
        if self._transforms:
            self._transforms.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._transforms:
            self._transforms.__exit__(*error)
        self._function.__exit__(*error)
        self._dispatch.__exit__(*error)


def is_being_compiled() -> bool:
    """Return whether torch.compile is tracing the caller, or is running code around it that it has compiled."""
    return is_compiling() or compiler_callback() is not None


def is_transformed() -> bool:
    """Return whether no tensor is a plain value: in any tracing, in vmap, in forward mode, or in a suspension."""
    return is_traced() or in_func_transform() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Return `is_transformed` without vmap and forward mode, in which code does compute numbers as it runs."""
    return is_compiling() or bool(compiler_callback() is not None or _jit_state() or suspensions) or is_faking()


def is_plain_forward() -> bool:
    """Return whether code runs neither transformed nor in a backward pass. The caller rules out torch.compile."""
    if in_func_transform() or _jit_state() or _graph_task() != -1 or suspensions:
        return False
    return forward_ad._current_level < 0 and not (_dispatch_modes() and is_faking())


def is_faking() -> bool:
    """Return whether ops only work out shapes, or are being written into a graph."""
    return _dispatch_mode(_FAKE) is not None or _dispatch_mode(_PROXY) is not None


def out_of_transforms(tensor: Any) -> Any:
    """Return the plain tensor behind one that vmap or grad has wrapped, with any mapped axes first."""
    functorch = torch._C._functorch
    if not functorch.is_functorch_wrapped_tensor(tensor):
        return tensor
    inner, axis = functorch.get_unwrapped(tensor), functorch.maybe_get_bdim(tensor)
    plain = out_of_transforms(inner)
    outer_axes = plain.dim() - inner.dim()
    return plain.movedim(outer_axes + axis, outer_axes) if axis >= 0 else plain


def is_tensor(item: Any) -> bool:
    """Return whether it is one. A subclass that refuses even to say what dtype it has counts as none."""
    if (answers := _answers.get(kind := type(item))) is None:
        if not isinstance(item, torch.Tensor):
            return False
        try:
            answers = bool(_QUESTIONS(item))
        except Exception:
            answers = False
        _answers[kind] = answers
    return answers


def is_dense(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def has_numbers(tensor: Any) -> bool:
    """Return whether it has any. A gradient batched by vmap has no storage, and forward mode's zeros no data."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def has_plain_storage(tensor: Any) -> bool:
    """Return whether it is dense, and no subclass that keeps its numbers elsewhere."""
    is_plain = type(tensor) is torch.Tensor or not has_own_dispatch(type(tensor))
    return is_plain and tensor.layout is torch.strided and not tensor.is_nested


def version_keeper(tensor: Any) -> AbstractContextManager[None]:
    """Return a context that, each time it is left, sets the tensor's version back to what it is now."""
    return nullcontext() if tensor.is_inference() else torch.autograd._unsafe_preserve_version_counter(tensor)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Turn them off, or an activation checkpoint around the caller takes the block's tensors for its own."""
    autograd, hooks = torch._C._autograd, []
    if not hasattr(autograd, "_top_saved_tensors_default_hooks"):
        # PyTorch 2.7 cannot say which hooks are set, so they are covered with some that do nothing.
        autograd._push_saved_tensors_default_hooks(torch.Tensor.detach, lambda tensor: tensor)
        try:
            yield
        finally:
            autograd._pop_saved_tensors_default_hooks()
        return
    while top := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for each in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*each)


def process_group() -> Any:
    """Return the default one or None, without the public function's five calls, since it is asked at every step."""
    return _C10D and _C10D._world._default_pg


def job_store() -> Any:
    return _C10D._get_default_store()


def call_without_ddp(wrapper: Any, args: Any, kwargs: Any) -> Any:
    """Call the module inside a DistributedDataParallel as that would, but prepare no all-reduce."""
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        (args,), (kwargs,) = torch.distributed.utils._to_kwargs(args, kwargs, device, False)
    return wrapper.module(*args, **kwargs)


def is_training(module: Any) -> bool:
    """Return whether it is in training mode. A frozen TorchScript module has no mode."""
    return getattr(module, "training", False)


def shape_inference(schedules: ModuleType) -> list[tuple[type, str]]:
    """Return the methods in which a pipeline runs its stages to learn the shapes that they send each other."""
    single, multiple = schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti
    return [(single, "_initialize_stage"), (multiple, "_initialize_stages")]


def compiles_to_run(module: str) -> bool:
    """Return whether this is one of PyTorch's modules, such as that of `torch.cond`, that fail with compilation off."""
    return module.startswith(("torch._higher_order_ops.", "torch.nn.attention."))


def has_hooks(module: Any) -> bool:
    """Return whether the program has given the module code of its own to run."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def hook_tables(module: Any) -> list[dict[int, Any]]:
    """Return its tables of hooks. A module whose `__init__` is still to come has none."""
    return [vars(module)[table] for table in _HOOK_TABLES if table in vars(module)]


def has_gradient_hooks(weight: Any) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def gradient_hook_tables(weight: Any) -> list[dict[int, Any]]:
    """Return the table of the hooks that see a weight's gradient on its way to `.grad`, and those of later hooks."""
    tables = [weight._backward_hooks or {}, weight._post_accumulate_grad_hooks or {}]
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        if has_plain_storage(weight) and not (torch.nn.parameter.is_lazy(weight) or weight.is_inference()):
            node = weight.view_as(weight).grad_fn.next_functions[0][0]
            with node.register_hook(print) as joined:  # A node shows its table only to a hook that joins it.
                tables.append(joined.hooks_dict_ref())
    return tables


def step_cells(kind: type) -> Iterator[CellType]:
    """Yield the cells in which PyTorch's wrappers hold the `step` of an optimizer's class and of its bases."""
    for step in (vars(base).get("step") for base in kind.__mro__):
        step = step and inspect.unwrap(step, stop=lambda each: getattr(each, "__code__", None) is _STEP_WRAPPER)
        if isinstance(step, FunctionType) and step.__code__ is _STEP_WRAPPER and step.__closure__:
            yield step.__closure__[_STEP_CELL]


def flat_weights(wrapper: Any) -> list[Any]:
    """Return the one tensor in which an FSDP1 wrapper keeps its own weights, if it has any."""
    return [] if wrapper._flat_param is None else [wrapper._flat_param]


def fsdp_roots(fsdp: ModuleType, modules: Iterable[Any]) -> list[Any]:
    """Return those of the modules that FSDP2 has sharded as a whole model."""
    return [each for each in modules if isinstance(each, fsdp.FSDPModule) and each._get_fsdp_state()._is_root]


def is_replica(module: Any) -> bool:
    return bool(vars(module).get("_is_replica"))


def loader_facts(iterator: Any) -> tuple[Any, Any, Any, bool]:
    """Return a loader's data set and collate function, its fetcher if in this process, and whether it has indices."""
    fetcher = iterator._dataset_fetcher if isinstance(iterator, _SingleProcessDataLoaderIter) else None
    return iterator._dataset, iterator._collate_fn, fetcher, iterator._dataset_kind == _DatasetKind.Map


loader_progress = operator.attrgetter("_num_yielded", "_num_workers")  # Of a loader's iterator.


def is_from_loader(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__") == _BaseDataLoaderIter.__module__ for frame in frames)


def has_broken_device(error: BaseException) -> bool:
    """Return whether no tensor on the device can be read, as after a failed assertion in a kernel."""
    return isinstance(error, getattr(torch, "AcceleratorError", ())) or "CUDA error" in str(error.args[:1])


def next_batch_to_send(iterator: Any) -> int | None:
    """Return its number, or None if batches may come in any order. Without workers only one is under way."""
    if isinstance(iterator, _MultiProcessingDataLoaderIter):
        return int(iterator._send_idx) if iterator._in_order else None
    return 0 if isinstance(iterator, _SingleProcessDataLoaderIter) else None


def last_batch_received(iterator: Any) -> int:
    """Return its number, or -1 if batches may come in any order."""
    if isinstance(iterator, _MultiProcessingDataLoaderIter):
        return int(iterator._rcvd_idx) - 1 if iterator._in_order else -1
    return 0 if isinstance(iterator, _SingleProcessDataLoaderIter) else -1


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def version(tensor: Any) -> int:
    try:
        count: int = tensor._version
    except RuntimeError:  # A tensor of inference mode has none.
        return 0
    return count


def stored(tensor: Any) -> Any:
    """Return a sparse tensor's values, or a dense tensor itself."""
    return tensor if tensor.layout is torch.strided else tensor._values() if tensor.is_sparse else tensor.values()


def kernel_of(op: Any) -> Any:
    """Return what calling the op calls."""
    return op._op if type(op) is torch._ops.OpOverload else op


def schema_of(op: Any) -> Any:
    return getattr(op, "_schema", None)


def leading_tensors(op: Any) -> int:
    """Count the arguments at the start of an op that take only a tensor. Arithmetic takes numbers there as well."""
    schema = schema_of(op)
    if schema is None or torch._C._should_allow_numbers_as_tensors(schema.name.partition("::")[2]):
        return 0
    return len(list(itertools.takewhile(lambda each: str(each.type) == "Tensor", schema.arguments)))


def with_numbers_as_tensors(op: Any, args: Any) -> list[Any]:
    """Restore the tensors that a mode is handed as numbers, such as a TorchScript graph's constants."""
    wide = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}
    places = leading_tensors(op)
    return [
        torch.tensor(each, dtype=wide[type(each)], device="cpu") if place < places and type(each) in wide else each
        for place, each in enumerate(args)
    ]


def local_shard(tensor: Any) -> Any:
    return tensor._local_tensor if hasattr(tensor, "to_local") else tensor


def has_own_dispatch(kind: type[Any]) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def wraps_plain_tensors(kind: type[Any]) -> bool:
    """Return whether this subclass, such as a jagged or a distributed tensor, computes with plain tensors inside it."""
    return hasattr(kind, "__tensor_flatten__") and not kind.__module__.startswith("torch._subclasses")


def compiled_functions() -> list[Any]:
    """Return functions among which are the results of any torch.compile from before the debugger was attached."""
    if not (existing(torch._TorchCompileInductorWrapper) or existing(torch._TorchCompileWrapper)):
        return []
    return existing(FunctionType)


def compiled_parts(compiled: Any) -> tuple[Any, Any] | None:
    """Return the function in a result of torch.compile, and its closure cell for what it calls with compilation on."""
    function = vars(compiled).get("_forward", compiled.forward) if isinstance(compiled, torch.nn.Module) else compiled
    if type(function) is not FunctionType or function.__code__ is not _compile_wrapper() or not function.__closure__:
        return None
    return function, function.__closure__[function.__code__.co_freevars.index("fn")]


@functools.cache
def _compile_wrapper() -> CodeType:
    """Return the code of what torch.compile gives. The compiler takes seconds to import, so this waits for its use."""
    outer = importlib.import_module("torch._dynamo.eval_frame")._TorchDynamoContext.__call__.__code__
    for code in outer.co_consts:
        if (
            isinstance(code, CodeType)
            and {"fn", "callback"} <= set(code.co_freevars)
            and "set_eval_frame" in code.co_names
        ):
            return code
    raise AttributeError("torch.compile wraps a function in a way that the debugger does not know")


def keep_from_compiler(function: Any, with_callees: bool = False) -> None:
    """Leave its frame uncompiled, so that compiled code stays cached on the user's own functions."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default))


def _callback_getter() -> Callable[[], Any]:
    """Return a safe getter. PyTorch 2.7's drops a reference to what it gives, until Python crashes."""

    def by_swapping() -> Any:
        callback = set_compiler_callback(None)
        set_compiler_callback(callback)
        return callback

    keep_from_compiler(by_swapping)
    getter: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(by_swapping))  # This is the one that may be dropped.
    earlier = set_compiler_callback(by_swapping)  # Any function will do as the probe, since no Python frame runs.
    count = sys.getrefcount(by_swapping)
    getter()
    has_dropped = sys.getrefcount(by_swapping) < count
    set_compiler_callback(earlier)
    return by_swapping if has_dropped else getter


compiler_callback = _callback_getter()


def autocast_test(accelerator: torch.device | None) -> Callable[[], bool]:
    """Return what says whether autocast is on for any device. Older versions of PyTorch's own test overlook two."""
    test: Callable[[], bool] = torch._C._is_any_autocast_enabled
    if accelerator is None or accelerator.type not in ("mps", "mtia"):
        return test
    return lambda: test() or torch.is_autocast_enabled(accelerator.type)


is_any_autocast_on = autocast_test(torch.accelerator.current_accelerator())


def out_of_sight(state: object) -> Any:
    """Hide `state` on a function: torch.compile breaks its graph at a hook with anything else in its closure."""
    holder: Any = lambda: None  # noqa: E731
    holder.state = state
    return holder


def hook(patches: Patches, owner: Any, name: str, around: Callable[..., Any], mode: Mode | None = None) -> None:
    """Wrap a function that compiled code may call, without giving the compiler any new frame to work on.

    With a `mode`, `around` is called only while that records, and never from compiled code.
    """
    original, held = getattr(owner, name), out_of_sight((patches, mode, around))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        patches, mode, around = held.state
        if patches.active if mode is None else mode.is_recording and compiler_callback() is None:
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    for each in (wrapper, around, is_being_compiled, is_transformed, is_traced):
        keep_from_compiler(each)
    # Pickle looks for a function in the module that defines it, and TorchScript knows its built-ins by identity.
    home = sys.modules.get(wrapper.__module__)
    patches.replace(owner, name, wrapper)
    if getattr(home, name, None) is original:
        patches.replace(home, name, wrapper)
    if op := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, op)
        patches.on_undo(lambda: torch.jit._builtins._get_builtin_table().pop(id(wrapper)))


def is_stock_call(call: Any) -> bool:
    """Return whether `Module.__call__` is PyTorch's own, which only chooses between a module's two `_call_impl`s."""
    return call is torch.nn.Module._wrapped_call_impl


def has_mode(mode: Any) -> bool:
    """Return whether the dispatch mode is on for this thread."""
    return any(torch._C._get_dispatch_stack_at(place) is mode for place in range(_dispatch_modes()))


def set_mode(mode: Any, on: bool) -> None:
    """Set it on this thread. Ours goes beneath the program's own modes, whose `with` blocks pop the top one."""
    if on and not torch._C._len_torch_dispatch_stack():
        torch._C._push_on_torch_dispatch_stack(mode)
        return
    modes = [torch._C._get_dispatch_stack_at(place) for place in range(torch._C._len_torch_dispatch_stack())]
    if (mode in modes) == on:
        match_keys_to_modes()
        return
    users = [torch._C._pop_torch_dispatch_stack(None) for each in modes if not hasattr(each, "_mode_key")]
    for each in [mode] * on + [each for each in reversed(users) if each is not mode]:
        torch._C._push_on_torch_dispatch_stack(each)


def match_keys_to_modes() -> None:
    """Set the two flags that say this thread has a mode. If they are set without one, the next op fails."""
    for key in (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot):
        torch._C._dispatch_tls_set_dispatch_key_included(key, bool(_dispatch_modes()))


def set_function_mode(mode: Any, on: bool) -> None:
    """Set it on this thread. Ours goes beneath the program's own modes, but above a default device's."""
    others = [each for _ in range(function_modes()) if (each := pop_function_mode()) is not mode][::-1]
    if on:
        # Only one that was entered from Python keeps to the bottom. In PyTorch 2.7, `with torch.device` is not.
        others.insert(sum(isinstance(each, DeviceContext) and hasattr(each, "old_device") for each in others), mode)
    for each in others:
        push_function_mode(each)


def children_of(module: Any) -> list[tuple[str, Any]]:
    """Return its children. Unlike `named_children`, it gives one under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def is_persistent(module: Any, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def matmul_precision() -> dict[str, str]:
    """Return that setting, unless PyTorch refuses because the program used both its old and new switches."""
    try:
        return {"torch.set_float32_matmul_precision": torch.get_float32_matmul_precision()}
    except RuntimeError:
        return {}


def output_shapes(node: Any) -> list[tuple[int, ...]]:
    """Return the shapes of what the node's forward op has computed."""
    return [tuple(each.shape) for each in node._input_metadata]


def saved_axis(node: Any) -> int:
    """Return the axis that the op has worked along, or else -1. Autograd keeps it as an unsigned number."""
    axes = getattr(node, "_saved_dim", -1)
    return ctypes.c_int64(axes if isinstance(axes, int) else axes[-1] if axes else -1).value


def saved_tensor(node: Any, name: str) -> Any:
    """Return a tensor that an op keeps for its backward pass, such as a built-in loss's target, or None.

    One that a checkpoint or an offload has packed away is left there, since unpacking it would run code.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is None or getattr(raw, "unpack_hook", packing_seen or None) is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}")
    except RuntimeError:  # It has been freed or overwritten, which the program's own backward pass will say.
        return None
