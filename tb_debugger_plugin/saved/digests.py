"""What a run recording keeps of a tensor of any size: a fingerprint, a sample and signed sums.

The fingerprint tells whether two tensors are bit-identical. The sample is the same elements of every tensor of one
shape. The sums say how far apart two tensors are, counting the elements that the sample leaves out: all elements are
laid out in a square, and each row and each column is added up with fixed, random signs. Sums are linear, so those of
two tensors differ by the sums of their difference, in which the signs keep errors from cancelling. One changed element
changes one row's sum and one column's, which also gives its place.

A recording's format depends on every choice here.
"""

import functools
import hashlib
import itertools
import math
import zlib
from typing import NamedTuple

import numpy as np

from ..tensors.dtypes import Array, computable, is_text, name_of
from .format import encode
from .run_format import Digest

SAMPLE_ELEMENTS = 1 << 15
_BLOCK_ELEMENTS = 1 << 18
_LARGEST = 1e140  # Squares of larger numbers would overflow as they are added up.


class Digested(NamedTuple):
    """A digest with its arrays, before they are stored."""

    digest: Digest
    sample: Array | None = None
    sums: Array | None = None


def fingerprint_of(array: Array) -> str:
    hashed = hashlib.sha256(f"{name_of(array)} {list(array.shape)}".encode())
    hashed.update(encode(array).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()[:32]


def digest_of(array: Array) -> Digested:
    """Return an array's digest, which shares no memory with it."""
    dtype, shape = name_of(array), array.shape
    if is_text(array):
        return Digested(Digest(dtype, shape))
    flat = np.ascontiguousarray(array).reshape(-1)
    flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
    size = matrix_size(real_shape(dtype, shape))
    sample = flat.reshape(size)[np.ix_(*sampled_indices(size))]
    width = square_width(flat.size)
    row_sums, column_sums = np.zeros(-(-flat.size // width)), np.zeros(width)
    squares, largest, nonfinite, crc32 = 0.0, 0.0, 0, 0
    rows_at_once = max(1, _BLOCK_ELEMENTS // width)
    for row in range(0, len(row_sums), rows_at_once):
        given = computable(flat[row * width : (row + rows_at_once) * width])
        if len(places := np.flatnonzero(~np.isfinite(given))):
            kinds = np.nan_to_num(given[places], nan=0, posinf=1, neginf=2).astype("<i8")
            nonfinite += len(places)
            crc32 = zlib.crc32(((places + row * width) * 3 + kinds).astype("<i8").data, crc32)
        block = finite_numbers(given)
        squares, largest = squares + float(block @ block), max(largest, float(block.max()), -float(block.min()))
        if sample.size < flat.size:
            square = np.pad(block, (0, -block.size % width)).reshape(-1, width)
            row_sums[row : row + len(square)] = square @ _signs(width)[1]
            column_sums += _signs(width)[0][row : row + len(square)] @ square
    digest = Digest(dtype, shape, math.sqrt(squares), largest, nonfinite, crc32)
    return Digested(digest, sample, np.concatenate([row_sums, column_sums]) if sample.size < flat.size else None)


def finite_numbers(array: Array) -> Array:
    """Return the numbers as float64, with 0 in place of each NaN and Inf."""
    with np.errstate(invalid="ignore"):  # Converting a signalling NaN would warn.
        numbers = computable(array).astype(np.float64)
    numbers[~np.isfinite(numbers)] = 0
    return numbers.clip(-_LARGEST, _LARGEST) if array.dtype == np.float64 else numbers


def real_shape(dtype: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in real numbers: a complex one counts as two, along one more axis."""
    return (*shape, 2) if dtype.startswith("complex") else shape


def matrix_size(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the rows and columns of the matrix that a tensor is sampled as. The columns are its last axis."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def sampled_indices(size: tuple[int, int]) -> tuple[Array, Array]:
    """Return the rows and the columns that the sample has. They are spread evenly, and include the first."""
    rows, columns = size
    if not rows * columns:
        return np.arange(0), np.arange(0)
    kept_rows = min(rows, max(math.isqrt(SAMPLE_ELEMENTS), SAMPLE_ELEMENTS // columns))
    kept_columns = min(columns, SAMPLE_ELEMENTS // kept_rows)
    return np.arange(kept_rows) * rows // kept_rows, np.arange(kept_columns) * columns // kept_columns


def square_width(elements: int) -> int:
    """Return the square's width: a prime, so that its rows and columns do not line up with the tensor's own."""
    candidates = itertools.count(math.isqrt(elements) + 2)
    return next(each for each in candidates if all(each % factor for factor in range(2, math.isqrt(each) + 1)))


@functools.lru_cache(maxsize=64)
def _signs(width: int) -> Array:
    """Return a sign for each row and for each column. NumPy's generators may change between releases; a hash cannot."""
    bits = np.frombuffer(hashlib.shake_128(b"signs").digest(2 * width), np.uint8) & 1
    return (bits * 2.0 - 1).reshape(2, width)
