"""Reducing a tensor on its own device, a part at a time, so that it takes less than a quarter of its size."""

import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ...agent.values import Flaws
from ...tensors.dtypes import real
from ...tensors.summary import Part, Summary, combined, sketch_stride
from . import devices, private

REDUCIBLE = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
_BYTES_PER_ELEMENT = 80  # A part takes 48 in masks and float64 copies, and a pooling allocator rounds those up.
_SMALLEST_PART = 1 << 15
_NON_FINITE = (tf.math.is_nan, lambda part: tf.equal(part, -math.inf), lambda part: tf.equal(part, math.inf))


def _parts(tensor: Any) -> Iterator[Any]:
    flat = tf.reshape(tensor, [-1])
    step = max(devices.bytes_of(tensor) // (4 * _BYTES_PER_ELEMENT), _SMALLEST_PART)
    for start in range(0, private.element_count(tensor), step):
        yield flat[start : start + step]


def _count(mask: Any) -> Any:
    return tf.reduce_sum(tf.cast(mask, tf.float64))


def flaws(tensor: Any) -> Flaws:
    with private.unobserved(), tf.device(tensor.backing_device):
        if math.isfinite(tf.reduce_sum(tensor)):
            return Flaws()
        found = [[tf.reduce_any(each(part)) for each in _NON_FINITE] for part in _parts(tensor)]
        nan, neg_inf, pos_inf = tf.stack(found).numpy().any(axis=0).tolist()
    return Flaws(nan, pos_inf, neg_inf)


def norm(tensor: Any, minus: Any = None) -> float:
    """Return the norm, in float64: the squares of a vanishing or an exploding gradient do not fit in float32."""
    with private.unobserved(), tf.device(tensor.backing_device):
        parts = (tf.cast(part, tf.float64) for part in _parts(tensor))
        if minus is not None:
            parts = (part - tf.cast(other, tf.float64) for part, other in zip(parts, _parts(minus), strict=True))
        return math.sqrt(tf.add_n([tf.reduce_sum(tf.square(part)) for part in parts]))


def equal(one: Any, other: Any) -> bool:
    with private.unobserved(), tf.device(one.backing_device):
        pairs = zip(_parts(one), _parts(other), strict=True)
        return bool(tf.reduce_all([tf.reduce_all(tf.equal(*pair)) for pair in pairs]))


def summary(tensor: Any) -> Summary:
    size = private.element_count(tensor)
    with private.unobserved(), tf.device(tensor.backing_device):
        rows = tf.stack([_statistics(tf.cast(part, tf.float64)) for part in _parts(tensor)]).numpy()
        sample = tf.reshape(tensor, [-1])[:: sketch_stride(size)].numpy()
    parts = (Part._make([*map(int, row[:6]), *row[6:]]) for row in rows.tolist())
    return combined(size, parts, real(sample))


def _statistics(part: Any) -> Any:
    """Return the fields of a `Part`, in their order."""
    counts = [_count(each(part)) for each in _NON_FINITE]
    finite = tf.math.is_finite(part)
    ends = [tf.reduce_min(tf.where(finite, part, math.inf)), tf.reduce_max(tf.where(finite, part, -math.inf))]
    kept = tf.where(finite, part, 0.0)
    count = _count(finite)
    mean = tf.reduce_sum(kept / count)
    squares = tf.reduce_sum(tf.square(tf.where(finite, part, mean) - mean))
    return tf.stack([*counts, _count(kept < 0), _count(kept > 0), count, *ends, mean, squares])
