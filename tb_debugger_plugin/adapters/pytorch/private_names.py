"""The private names that the adapter looks up only as it runs, so that one which has moved is met as it loads.

Those that private.py binds at its top are checked by importing it. A test fails if it uses one that is in neither.
"""

from operator import attrgetter

import torch
from torch.utils.data import dataloader

from ..common.names import require_in_code
from . import private

_IN_TORCH = """
_C._DisableFuncTorch _C._autograd._pop_saved_tensors_default_hooks _C._autograd._push_saved_tensors_default_hooks
_C._autograd.SavedTensor _C._disabled_torch_dispatch_impl _C._dispatch_tls_set_dispatch_key_included
_C._dynamo.eval_frame._FrameAction.SKIP _C._dynamo.eval_frame._FrameExecStrategy _C._functorch.get_unwrapped
_C._functorch.is_functorch_wrapped_tensor _C._functorch.maybe_get_bdim _C._get_dispatch_stack_at _C._has_storage
_C._is_any_autocast_enabled
_C._pop_torch_dispatch_stack _C._push_on_torch_dispatch_stack _C._should_allow_numbers_as_tensors
_C.DisableTorchFunction _C.DispatchKey.Python _C.DispatchKey.PythonTLSSnapshot _TorchCompileInductorWrapper
_TorchCompileWrapper _ops.HigherOrderOperator _ops.OpOverload
autograd._unsafe_preserve_version_counter autograd.Variable._execution_engine autograd.forward_ad._current_level
jit._builtins._find_builtin jit._builtins._get_builtin_table jit._builtins._register_builtin
nn.Module._call_impl nn.Module._compiled_call_impl nn.Module._replicate_for_data_parallel nn.Module._wrapped_call_impl
ops.aten.add.Tensor._op ops.aten.add.Tensor._schema utils.data.dataloader._BaseDataLoaderIter._next_index
Tensor._backward_hooks Tensor._base Tensor._is_zerotensor Tensor._post_accumulate_grad_hooks Tensor._values
Tensor._version _C._functions.AccumulateGrad._input_metadata _C._functions.AccumulateGrad._sequence_nr
_C._functions.ReluBackward0._raw_saved_result _C._functions.ReluBackward0._saved_result
_C._functions.LogSoftmaxBackward0._saved_dim
"""
_IN_DISTRIBUTED = "distributed_c10d._get_default_store distributed_c10d._world._default_pg utils._to_kwargs"
_IN_A_MODULE = "_backward_hooks _backward_pre_hooks _buffers _forward_hooks _forward_pre_hooks _modules"


def check() -> None:
    """Raise AttributeError, which names it, if one is missing."""
    attrgetter(*_IN_TORCH.split())(torch)
    if torch.distributed.is_available():
        attrgetter(*_IN_DISTRIBUTED.split())(torch.distributed)
    require_in_code(torch.nn.Module, *_IN_A_MODULE.split(), "_non_persistent_buffers_set", "_is_replica")
    require_in_code(torch.utils.hooks.RemovableHandle, "hooks_dict_ref")
    require_in_code(torch.utils._device.DeviceContext, "old_device")
    require_in_code(torch._subclasses.FakeTensorMode, "_mode_key")
    require_in_code(private.LoaderIterator, "_collate_fn", "_dataset", "_dataset_kind", "_num_workers", "_num_yielded")
    require_in_code(dataloader._SingleProcessDataLoaderIter, "_dataset_fetcher")
    require_in_code(dataloader._MultiProcessingDataLoaderIter, "_in_order", "_rcvd_idx", "_send_idx")
