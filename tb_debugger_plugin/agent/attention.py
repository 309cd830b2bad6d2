"""Attention weights, computed on request from the queries and keys, since a fused kernel never forms them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ..tensors import limits
from ..tensors.dtypes import Array, computable
from ..tensors.summary import Summary
from .values import Flaws, Value

SUFFIX = ".attention_weights"


@dataclass(frozen=True)
class Recipe:
    """How the weights follow from an attention's parts."""

    shape: tuple[int, ...]  # This is [example, head, query, key].
    # It gives one example's queries and keys as [head, position, feature], and its masks, which broadcast to
    # [head, query, key]. A boolean mask is true where a query may look, and any other is added to the scores.
    unpack: Callable[[Mapping[str, Array]], tuple[Array, Array, list[Array]]]
    batched: frozenset[str]  # The first axis of these parts is the batch's, or has size 1.
    scale: float
    is_causal: bool = False
    # A query that may look at nothing gets these, as each kernel has its own way.
    masked_rows: Literal["zero", "uniform", "nan"] = "zero"


class AttentionWeights(Value):
    """Weights that are held as their far smaller parts, and are computed on the host in float32."""

    is_lazy = True
    dtype = "float32"

    def __init__(self, recipe: Recipe, parts: Mapping[str, Value]) -> None:
        self._recipe, self._parts = recipe, parts

    @property
    def shape(self) -> tuple[int, ...]:
        return self._recipe.shape

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def held_bytes(self) -> int:
        return sum(each.nbytes for each in self._parts.values())

    @property
    def _is_too_large(self) -> bool:
        return math.prod(self.shape) > limits.EXPRESSION_ELEMENTS

    def summary(self) -> Summary | None:
        return None if self._is_too_large else super().summary()

    def flaws(self) -> Flaws:
        return Flaws() if self._is_too_large else super().flaws()

    @property
    def is_on_device(self) -> bool:
        return any(each.is_on_device for each in self._parts.values())

    def _with(self, change: Callable[[Value], Value]) -> "AttentionWeights":
        return AttentionWeights(self._recipe, {name: change(each) for name, each in self._parts.items()})

    def snapshot(self) -> Value:
        return self._with(lambda each: each.snapshot())

    def set_aside(self, keep: Callable[[Value], Value]) -> Value:
        return self._with(lambda each: each.set_aside(keep))

    def on_host(self) -> Value:
        return self._with(lambda each: each.on_host())

    def borrow(self) -> Value | None:
        borrowed = {name: each for name, part in self._parts.items() if (each := part.borrow()) is not None}
        return AttentionWeights(self._recipe, borrowed) if len(borrowed) == len(self._parts) else None

    def is_intact(self) -> bool:
        return all(each.is_intact() for each in self._parts.values())

    def equals(self, other: Value) -> bool:
        parts = other._parts if isinstance(other, AttentionWeights) else {}
        return parts.keys() == self._parts.keys() and all(each.equals(parts[key]) for key, each in self._parts.items())

    def element(self, index: int) -> Value:
        recipe, index = self._recipe, range(self.shape[0])[index]
        own = {name: self._parts[name].element(index % self._parts[name].shape[0]) for name in recipe.batched}
        return AttentionWeights(replace(recipe, shape=self.shape[1:], batched=frozenset()), {**self._parts, **own})

    def numpy(self) -> Array:
        if self._is_too_large:
            hint = ": look at one example at a time" * (len(self.shape) == 4)
            raise ValueError(f"these attention weights have over {limits.EXPRESSION_ELEMENTS:,} elements{hint}")
        weights = np.empty(self.shape, np.float32)
        if len(self.shape) == 4:
            for example in range(self.shape[0]):
                weights[example] = self.element(example).numpy()
        elif weights.size:
            self._fill(weights)
        return weights

    @np.errstate(all="ignore")
    def _fill(self, weights: Array) -> None:
        recipe = self._recipe
        queries, keys, masks = recipe.unpack({name: computable(each.numpy()) for name, each in self._parts.items()})
        masks = [*masks, *[np.tri(*self.shape[1:], dtype=np.bool_)] * recipe.is_causal]
        for head, row in enumerate(weights):  # Several heads of queries may share one of keys.
            scores = queries[head * len(queries) // len(weights)] @ keys[head * len(keys) // len(weights)].T
            scores = np.broadcast_to(scores * recipe.scale, row.shape)
            for mask in (np.broadcast_to(each, self.shape)[head] for each in masks):
                scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
            highest = scores.max(-1, keepdims=True)
            row[:] = np.exp(scores - highest)
            row /= row.sum(-1, keepdims=True)
            fill = {"zero": 0.0, "uniform": 1 / row.shape[-1], "nan": np.nan}[recipe.masked_rows]
            row[np.isneginf(highest[:, 0])] = fill
