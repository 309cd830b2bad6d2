"""Every use of PyTorch's private API is here. A test fails when one of them moves."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..identity import existing

DispatchMode: Any = TorchDispatchMode
LoaderIterator: Any = _BaseDataLoaderIter
LossModule: Any = torch.nn.modules.loss._Loss

running_node = torch._C._current_autograd_node
next_sequence_number = torch.autograd._get_sequence_nr
compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_in_transform = torch._C._are_functorch_transforms_active
_jit_state = torch._C._get_tracing_state
_graph_task = torch._C._current_graph_task_id


def unobserved() -> AbstractContextManager[None]:
    """For the debugger's own ops, which no dispatch mode should see."""
    disabled: AbstractContextManager[None] = torch._C._DisableTorchDispatch()
    return disabled


def is_transformed() -> bool:
    """Inside torch.compile, vmap or jit.trace, where a tensor is not a plain value."""
    return torch.compiler.is_compiling() or compiler_callback() is not None or _in_transform() or bool(_jit_state())


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def is_custom_function(node: Any) -> bool:
    return isinstance(node, torch._C._FunctionBase)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def storage_key(tensor: Any) -> int:
    """The same for a tensor and its views."""
    return int(torch._C._storage_address(tensor))


def version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def sparse_values(tensor: Any) -> Any:
    return tensor._values() if tensor.is_sparse else tensor.values()


def kernel_of(op: Any) -> Any:
    """What calling the op calls."""
    return op._op if type(op) is torch._ops.OpOverload else op


def schema_of(op: Any) -> Any:
    return getattr(op, "_schema", None)


def local_shard(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def has_own_dispatch(kind: type[Any]) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def compiled_code_exists() -> bool:
    """Whether the program called torch.compile before the debugger was attached."""
    return bool(existing(torch._TorchCompileInductorWrapper) or existing(torch._TorchCompileWrapper))


def keep_from_compiler(function: Any, with_callees: bool = False) -> None:
    """Its frame is not compiled, so that compiled code stays cached on the user's own functions."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default))


def set_mode(mode: Any, on: bool) -> None:
    """On this thread. Ours goes beneath the program's own modes, whose `with` blocks pop the top one."""
    modes = [torch._C._get_dispatch_stack_at(place) for place in range(torch._C._len_torch_dispatch_stack())]
    if (mode in modes) == on:
        return
    users = [torch._C._pop_torch_dispatch_stack(None) for each in modes if not hasattr(each, "_mode_key")]
    for each in [mode] * on + [each for each in reversed(users) if each is not mode]:
        torch._C._push_on_torch_dispatch_stack(each)


def buffers_of(module: Any) -> dict[str, Any]:
    """This is the module's own table, where a buffer may also be None."""
    table: dict[str, Any] = module._buffers
    return table


def saved_target(node: Any) -> Any:
    """Gives the target that a built-in loss keeps for its backward pass, or None.

    One that a checkpoint or an offload has packed away is left there, since unpacking it would run code.
    """
    raw = getattr(node, "_raw_saved_target", None)
    if raw is None or getattr(raw, "unpack_hook", None) is not None:
        return None
    try:
        return node._saved_target
    except RuntimeError:  # It has been freed or overwritten, which the program's own backward pass will say.
        return None


def viewed(tensor: Any) -> Any:
    """The tensor that this one is a view of, or None."""
    return tensor._base
