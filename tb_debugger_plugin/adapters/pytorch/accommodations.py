"""In a few places PyTorch would trip over the debugger's presence. This patches them, through private API."""

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ..common.identity import Reference
from ..common.patches import Patches
from . import private
from .origins.tracer import Tracer


def accommodate(patches: Patches) -> None:
    _hide_from_swap_tensors(patches)
    _keep_keys_across_inference_mode(patches)
    if not hasattr(private.DispatchMode, "supports_higher_order_operators"):
        private.hook(patches, torch._ops.HigherOrderOperator, "dispatch", _dispatch_higher_order_op)


def _hide_from_swap_tensors(patches: Patches) -> None:
    """`swap_tensors` refuses a tensor that has weak references. Ours are meant to stay with the Python object."""

    def getweakrefs(tensor: Any) -> list[Any]:
        return [each for each in weakref.getweakrefs(tensor) if type(each) is not Reference]

    patches.replace(torch.utils, "weakref", SimpleNamespace(**vars(weakref) | {"getweakrefs": getweakrefs}))


def _keep_keys_across_inference_mode(patches: Patches) -> None:
    """Leaving inference mode puts the dispatcher's flags back as they were, though the tracer may have gone since."""
    original = torch.inference_mode.__exit__

    def __exit__(self: Any, *error: Any) -> None:
        original(self, *error)
        private.match_keys_to_modes()

    private.keep_from_compiler(__exit__, with_callees=True)
    patches.replace(torch.inference_mode, "__exit__", __exit__)


def _dispatch_higher_order_op(original: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In PyTorch 2.7, an op such as `torch.cond` raises under any kind of mode that it has no rule for."""
    op.python_key_table.setdefault(Tracer, lambda _, /, *args, **kwargs: op(*args, **kwargs))
    return original(op, *args, **kwargs)
