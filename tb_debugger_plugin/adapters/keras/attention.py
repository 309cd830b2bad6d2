"""Reporting what the weights of a `MultiHeadAttention` follow from. The layer itself runs as ever."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np

from ...agent.attention import AttentionWeights, Recipe
from ...agent.contract import Agent, KerasBackend
from ...agent.values import Value
from ...tensors.dtypes import Array
from ..common.layers import emit_attention
from ..common.patches import Patches
from . import private


def watch_attention(agent: Agent, patches: Patches, backend: KerasBackend) -> None:
    owner = keras.layers.MultiHeadAttention
    signature = inspect.signature(getattr(owner, private.COMPUTE_ATTENTION))

    def compute(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(layer, *args, **kwargs)
        is_real = not (private.in_symbolic_scope() or backend.is_untouchable())
        if backend.nesting.layer and backend.is_tapping() and is_real:
            with agent.error_boundary:
                _report(backend, signature.bind(layer, *args, **kwargs).arguments, is_fused=result[1] is None)
        return result

    patches.wrap(owner, private.COMPUTE_ATTENTION, compute)


def _report(backend: KerasBackend, given: Mapping[str, Any], is_fused: bool) -> None:
    """Report the queries, keys and mask. Attention over several axes, as an image's two, is left out."""
    parts = {name: given[name] for name in ("query", "key", "attention_mask") if given.get(name) is not None}
    if len(parts["query"].shape) == 4 and all(map(backend.is_tensor, parts.values())):
        weights = partial(_weights, bool(given.get("use_causal_mask")), is_fused)
        emit_attention(backend, backend.nesting.layer, "MultiHeadAttention", parts, weights)


def _weights(is_causal: bool, is_fused: bool, parts: Mapping[str, Value]) -> Value:
    """Make the weights' value. In a graph, sizes are known only once it runs."""
    examples, queries, heads, width = parts["query"].shape
    shape = examples, heads, queries, parts["key"].shape[1]
    batched = frozenset(name for name, each in parts.items() if len(each.shape) > 2)
    recipe = Recipe(shape, _unpack, batched, 1 / math.sqrt(width), is_causal, "uniform" if is_fused else "zero")
    return AttentionWeights(recipe, parts)


def _unpack(parts: Mapping[str, Array]) -> tuple[Array, Array, list[Array]]:
    masks = [parts["attention_mask"].astype(np.bool_)] if "attention_mask" in parts else []
    return parts["query"].swapaxes(0, 1), parts["key"].swapaxes(0, 1), masks
