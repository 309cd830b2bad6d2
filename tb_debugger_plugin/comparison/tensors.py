"""The distance between two recorded tensors, measured from their samples and their signed sums."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ..saved import digests
from ..saved.digests import Digested
from ..saved.run_format import Digest, Entry
from ..tensors.dtypes import Array

_STANDS_OUT = 10  # A sum has one changed element in it if it is this many times the median.


@dataclass(frozen=True)
class Numbers:
    """A stand-in for a whole tensor in linear arithmetic. A NaN or an Inf counts as 0."""

    sample: Array
    sums: Array | None  # Without these, the sample is the whole tensor.
    size: int

    def __sub__(self, other: "Numbers") -> "Numbers":
        sums = None if self.sums is None or other.sums is None else self.sums - other.sums
        return Numbers(self.sample - other.sample, sums, self.size)

    def __mul__(self, factor: float) -> "Numbers":
        return Numbers(self.sample * factor, None if self.sums is None else self.sums * factor, self.size)

    def dot(self, other: "Numbers") -> float:
        """Return the dot product. The rows' sums and the columns' sums each give an estimate."""
        if self.sums is None or other.sums is None:
            return float(np.einsum("i,i", self.sample, other.sample))
        return float(self.sums @ other.sums) / 2

    @property
    def norm(self) -> float:
        return math.sqrt(self.dot(self))

    @property
    def largest(self) -> float:
        return max(float(np.abs(self.sample).max(initial=0)), self.outlier()[0])

    def outlier(self) -> tuple[float, int]:
        """Return the least size and the flat index of an element that stands out of the sums. The size is 0 if none."""
        if self.sums is None:
            return 0.0, 0
        width = digests.square_width(self.size)
        rows, columns = np.abs(self.sums[:-width]), np.abs(self.sums[-width:])
        excess = min(float(each.max() - _STANDS_OUT * np.median(each)) for each in (rows, columns))
        return max(0.0, excess), min(self.size - 1, int(rows.argmax()) * width + int(columns.argmax()))


@dataclass(frozen=True, eq=False)
class Tensor:
    """An entry of a recording with its digest. Its arrays are read only when they are asked for."""

    entry: Entry
    digest: Digest
    read: Callable[[], Digested]
    given: "Tensor | None" = None  # The layer's first argument.

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def shape(self) -> tuple[int, ...]:
        return digests.real_shape(self.digest.dtype, self.digest.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.size <= digests.SAMPLE_ELEMENTS

    @property
    def is_float(self) -> bool:
        return "float" in self.digest.dtype or "complex" in self.digest.dtype

    @property
    def root_mean_square(self) -> float:
        return self.digest.norm / math.sqrt(self.size or 1)

    def numbers(self) -> Numbers:
        _, sample, sums = self.read()
        return Numbers(np.zeros(0) if sample is None else digests.finite_numbers(sample).reshape(-1), sums, self.size)


class Distance(NamedTuple):
    """How far apart two tensors are. All is infinite if their shapes, strings, NaNs or Infs differ."""

    error: float = 0.0  # The norm of their difference, over the larger of their norms.
    peak: float = 0.0  # The largest element of their difference, over the largest of their elements.
    stretch: float = 0.0  # So much of the error is explained by one factor for all elements.
    norm: float = 0.0  # The larger of their norms.
    is_identical: bool = False

    def at_scale(self, norm: float) -> "Distance":
        """Measure it against a tensor of this norm if that is larger, since a tensor can be rounding and no more."""
        share = self.norm / norm if norm > self.norm and math.isfinite(self.error) else 1.0
        return self._replace(error=self.error * share, peak=self.peak * share, stretch=self.stretch * share)


_APART = Distance(math.inf, math.inf)


def distance_between(a: Tensor, b: Tensor, factor: float = 1.0) -> Distance:
    """Return how far apart two tensors are. B's numbers are multiplied by the `factor` first."""
    norm = max(a.digest.norm, b.digest.norm * factor)
    if a.entry.fingerprint == b.entry.fingerprint and factor == 1:
        return Distance(norm=norm, is_identical=True)
    has_text = "string" in (a.digest.dtype, b.digest.dtype)
    if has_text or a.size != b.size or a.digest.nonfinite_crc32 != b.digest.nonfinite_crc32:
        return _APART
    if not norm:
        return Distance()
    first, second = a.numbers(), b.numbers() * factor
    if not are_sampled_alike(a, b):  # One is a reshape of the other, which changes the sample but not the sums.
        first, second = (replace(each, sample=np.zeros(0)) for each in (first, second))
    difference = first - second
    largest = max(a.digest.largest, b.digest.largest * factor)
    stretch = abs(difference.dot(first)) / (first.norm or 1) / norm
    return Distance(difference.norm / norm, difference.largest / largest, stretch, norm)


def are_sampled_alike(a: Tensor, b: Tensor) -> bool:
    return a.size == b.size and (a.is_whole or a.shape[-1:] == b.shape[-1:])


def joined(parts: Sequence[Tensor]) -> Tensor | None:
    """Return the micro-batches' tensors as one batch's, if all of them were kept whole."""
    first = parts[0]
    if all(each.entry.fingerprint == first.entry.fingerprint for each in parts):
        return first  # It does not depend on the batch, as position embeddings do not.
    if not all(each.shape and each.shape[1:] == first.shape[1:] and each.is_whole for each in parts):
        return None
    samples = [(each.read().sample, each.shape) for each in parts]
    arrays = [sample.reshape(shape) for sample, shape in samples if sample is not None and sample.size]
    if len(arrays) < len(parts):
        return None
    digested = digests.digest_of(array := np.concatenate(arrays))
    inputs = [each.given for each in parts if each.given]
    given = joined(inputs) if len(inputs) == len(parts) else None
    entry = structs.replace(first.entry, fingerprint=digests.fingerprint_of(array))
    return Tensor(entry, digested.digest, lambda: digested, given)


def averaged(parts: Sequence[Tensor]) -> Tensor:
    """Return the mean of the gradients that an accumulating optimizer was handed."""
    if len(parts) == 1:
        return parts[0]
    every = [each.numbers() for each in parts]
    sums = [each.sums for each in every if each.sums is not None]
    sample = np.mean([each.sample for each in every], axis=0)
    mean = Numbers(sample, np.mean(sums, axis=0) if sums else None, every[0].size)
    digest = structs.replace(parts[0].digest, norm=mean.norm, largest=mean.largest)
    entry = structs.replace(parts[0].entry, fingerprint="".join(each.entry.fingerprint for each in parts))
    return Tensor(entry, digest, lambda: Digested(digest, mean.sample, mean.sums))
