"""Finding attention calls, and reporting what their weights follow from. The calls themselves run as ever.

`scaled_dot_product_attention` is seen through a function mode, since tensor subclasses know it by its identity and
would not know a wrapper. The mode is on only in the program's own modules: PyTorch's leave their fast paths under one.
"""

import inspect
import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from ....agent.attention import SUFFIX, AttentionWeights, Recipe
from ....agent.contract import Agent, LayerInfo, Layers
from ....tensors.dtypes import Array
from ...common.layers import emit_attention
from .. import private
from ..compiler import Compiler
from ..mode import Mode
from ..values import is_readable

_FUSED = torch.nn.functional.scaled_dot_product_attention
_FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_FORWARD = inspect.signature(torch.nn.MultiheadAttention.forward)
_CALLS_TO_EXAMINE = 2
_WITH_FAST_PATH = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


class _Thread(threading.local):
    is_on = False


class Attention(private.FunctionMode):  # type: ignore[misc]
    """The function mode that learns in a layer's first calls whether it attends, and later looks only if so."""

    def __init__(self, agent: Agent, backend: Layers, mode: Mode, compiler: Compiler) -> None:
        super().__init__()
        self._agent = agent
        self._backend = backend
        self._mode = mode
        self._compiler = compiler
        self._calls: Counter[str] = Counter()  # It has only the layers whose code is not PyTorch's.
        self._attending: set[str] = set()
        self._has_fast_path: dict[str, bool] = {}
        self._thread = _Thread()
        private.keep_from_compiler(Attention.__torch_function__)

    def around(self, module: Any, layer: LayerInfo, run: Callable[..., Any]) -> Callable[..., Any]:
        """Return what is to run the module's call."""
        forward = next((own for kind in type(module).__mro__ if (own := vars(kind).get("forward"))), None)
        if forward is torch.nn.MultiheadAttention.forward:
            return partial(self._call_multihead, module, layer, run)
        if not str(getattr(forward, "__module__", "")).startswith("torch.") and self._can_look():
            if self._may_take_fast_path(module, layer):
                del self._calls[layer.name]
            else:
                self._calls[layer.name] += 1
        return run

    def _may_take_fast_path(self, module: Any, layer: LayerInfo) -> bool:
        """Return whether it may. Its own code can call a PyTorch module's `forward`, as a subclass does."""
        if layer.name not in self._has_fast_path:
            self._has_fast_path[layer.name] = any(isinstance(each, _WITH_FAST_PATH) for each in module.modules())
        return self._has_fast_path[layer.name] and not (private.is_training(module) and torch.is_grad_enabled())

    def _can_look(self) -> bool:
        """Return whether the mode may be on. Compiled code would be compiled again under it."""
        if self._mode.replay:
            return self._mode.replay.shows and self._compiler.is_eager
        demand = self._agent.demand
        return demand.inspects and self._compiler.is_eager and not (self._agent.setup.only_checks or demand.wants_all)

    def layer_changed(self) -> None:
        is_on = False
        if self._calls and (layer := self._backend.nesting.layer) in self._calls and self._can_look():
            demand, is_replay = self._agent.demand, self._mode.replay is not None
            if layer in self._attending:
                is_on = is_replay or demand.lists or demand.wants_derived(layer + SUFFIX) or demand.has_views
            else:
                is_on = not is_replay and (demand.lists or self._calls[layer] <= _CALLS_TO_EXAMINE)
        if is_on != self._thread.is_on:
            self._thread.is_on = is_on
            private.set_function_mode(self, is_on)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is _FUSED and not private.is_dynamo_compiling() and not private.is_transformed():
            with self._agent.error_boundary:
                self._report_fused(dict(zip(_FUSED_ARGUMENTS, args, strict=False)) | (kwargs or {}))
        return result

    def _report_fused(self, call: dict[str, Any]) -> None:
        query, key, scale = call["query"], call["key"], call.get("scale")
        given = _readable({"query": query, "key": key, "mask": call.get("attn_mask")})
        if given is None or private.in_backward() or not (layer := self._backend.nesting.layer):
            return
        self._attending.add(layer)
        with private.unobserved():
            rank = max(3, query.dim(), key.dim())
            parts = {name: each.detach()[(None,) * (rank - each.dim())] for name, each in given.items()}
        examples, *heads = map(max, parts["query"].shape[:-2], parts["key"].shape[:-2])
        shape = examples, math.prod(heads), query.shape[-2], key.shape[-2]
        scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
        recipe = Recipe(
            shape, partial(_unpack_fused, tuple(heads)), frozenset(parts), scale, call.get("is_causal", False)
        )
        emit_attention(self._backend, layer, _FUSED.__name__, parts, partial(AttentionWeights, recipe))

    def _call_multihead(self, module: Any, layer: LayerInfo, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        if self._backend.is_tapping():
            with self._agent.error_boundary:
                with private.unobserved():
                    found = _multihead(module, args, kwargs)
                if found:
                    emit_attention(self._backend, layer.name, layer.type, found[1], partial(AttentionWeights, found[0]))
        return result


def _readable(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Leave out the parts that are None. A subclass, such as a causal bias or a shard, may not be what it seems."""
    parts = {name: each for name, each in given.items() if each is not None}
    with private.unobserved():
        is_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in parts.values())
        return parts if is_plain and all(map(is_readable, parts.values())) else None


def _unpack_fused(heads: tuple[int, ...], parts: Mapping[str, Array]) -> tuple[Array, Array, list[Array]]:
    def by_head(array: Array) -> Array:
        array = np.broadcast_to(array, (*heads, *array.shape[-2:])) if len(heads) > 1 else array
        return array.reshape(-1, *array.shape[-2:])

    return by_head(parts["query"]), by_head(parts["key"]), [by_head(parts["mask"])] if "mask" in parts else []


def _multihead(module: Any, args: Any, kwargs: Any) -> tuple[Recipe, dict[str, Any]] | None:
    """Return the recipe and its parts. The module hides its queries and keys, so its inputs and weights serve."""
    try:
        (call := _FORWARD.bind(module, *args, **kwargs)).apply_defaults()
    except TypeError:  # A hook has changed the arguments.
        return None
    given, heads = call.arguments, module.num_heads
    # As a hint, `is_causal` takes the mask's place only in the fused kernel.
    is_causal = given["is_causal"] and given["key_padding_mask"] is None and not given["need_weights"]
    own = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "in_proj_bias", "bias_k")
    names = ["query", "key", "key_padding_mask", *["attn_mask"] * (not is_causal)]
    parts = _readable({name: given[name] for name in names} | {name: getattr(module, name) for name in own})
    if parts is None:
        return None
    parts = {name: each.detach() for name, each in parts.items()}
    for name in ("query", "key"):
        each = parts[name]
        parts[name] = each[None] if each.dim() == 2 else each if module.batch_first else each.transpose(0, 1)
    (examples, queries, _), keys = parts["query"].shape, parts["key"].shape[1]
    batched = {"query", "key"}
    if "key_padding_mask" in parts:
        parts["key_padding_mask"] = parts["key_padding_mask"].reshape(examples, keys)
        batched.add("key_padding_mask")
    if "attn_mask" in parts and parts["attn_mask"].dim() == 3:
        parts["attn_mask"] = parts["attn_mask"].reshape(examples, heads, queries, keys)
        batched.add("attn_mask")
    added = (module.bias_k is not None) + module.add_zero_attn
    recipe = Recipe(
        (examples, heads, queries, keys + added),
        partial(_unpack_multihead, heads, added),
        frozenset(batched),
        1 / math.sqrt(module.head_dim),
        is_causal,
        "nan" if given["need_weights"] else "zero",
    )
    return recipe, parts


def _unpack_multihead(heads: int, added: int, parts: Mapping[str, Array]) -> tuple[Array, Array, list[Array]]:
    """Return queries, keys and masks. The module may add a learnt key and one of zeros, which no mask hides."""
    width = parts["query"].shape[-1]
    weights = np.split(parts["in_proj_weight"], 3) if "in_proj_weight" in parts else None
    to_query, to_key = weights[:2] if weights else (parts["q_proj_weight"], parts["k_proj_weight"])
    query_bias, key_bias, _ = np.split(parts.get("in_proj_bias", np.zeros(3 * width, np.float32)), 3)
    queries, keys = parts["query"] @ to_query.T + query_bias, parts["key"] @ to_key.T + key_bias
    learnt = [parts["bias_k"].reshape(1, width)] if "bias_k" in parts else []
    keys = np.concatenate([keys, *learnt, np.zeros((added - len(learnt), width), keys.dtype)])
    given = (parts[name] for name in ("attn_mask", "key_padding_mask") if name in parts)
    padded = (np.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, added)]) for each in given)
    masks = [~each if each.dtype == bool else each for each in padded]  # Here a true element forbids.
    queries, keys = (each.reshape(len(each), heads, -1).swapaxes(0, 1) for each in (queries, keys))
    return queries, keys, masks
