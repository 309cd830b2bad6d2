"""Patches, through private API, for the few places where PyTorch would trip over the debugger or hide from it."""

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ....agent.contract import Agent
from ...common.identity import Reference
from ...common.patches import Patches
from .. import private
from ..mode import Mode
from ..origins.provenance import Provenance
from ..origins.tracer import Tracer
from ..recording.recorder import Recorder


def install_workarounds(patches: Patches) -> None:
    _hide_from_swap_tensors(patches)
    _keep_keys_across_inference_mode(patches)
    if not hasattr(private.DispatchMode, "supports_higher_order_operators"):
        private.hook(patches, torch._ops.HigherOrderOperator, "dispatch", _dispatch_higher_order_op)
    if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        private.hook(patches, torch.autograd.graph.saved_tensors_hooks, "__enter__", _note_packing)


def hook_pipeline_messages(agent: Agent, patches: Patches, mode: Mode, recorder: Recorder, known: Provenance) -> None:
    """Note what a pipeline's stages receive from each other, which PyTorch 2.7 does not show to a function mode."""

    def exchange(original: Callable[..., Any], p2p_op_list: Any) -> Any:
        works = original(p2p_op_list)
        if mode.is_recording and not private.is_transformed():
            with recorder.paused, agent.error_boundary:
                known.shared_with_ranks([each.tensor for each in p2p_op_list if each.op is torch.distributed.irecv])
        return works

    if torch.distributed.is_available():
        private.hook(patches, torch.distributed, "batch_isend_irecv", exchange)


def _hide_from_swap_tensors(patches: Patches) -> None:
    """Hide our weak references, for which it would refuse a tensor. They stay with the Python object."""

    def getweakrefs(tensor: Any) -> list[Any]:
        return [each for each in weakref.getweakrefs(tensor) if not isinstance(each, Reference)]

    patches.replace(torch.utils, "weakref", SimpleNamespace(**vars(weakref) | {"getweakrefs": getweakrefs}))


def _keep_keys_across_inference_mode(patches: Patches) -> None:
    """Mend the dispatcher's flags, which leaving inference mode resets though the tracer may have gone."""
    original = torch.inference_mode.__exit__

    def __exit__(self: Any, *error: Any) -> None:
        original(self, *error)
        private.match_keys_to_modes()

    private.keep_from_compiler(__exit__, with_callees=True)
    patches.replace(torch.inference_mode, "__exit__", __exit__)


def _note_packing(original: Callable[..., Any], hooks: Any) -> Any:
    """Take any saved tensor to be packed from now on, since PyTorch 2.7 does not say which are."""
    private.packing_seen.add(type(hooks))
    return original(hooks)


def _dispatch_higher_order_op(original: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give an op such as `torch.cond` a rule for the tracer, without which it raises in PyTorch 2.7."""
    op.python_key_table.setdefault(Tracer, lambda _, /, *args, **kwargs: op(*args, **kwargs))
    return original(op, *args, **kwargs)
