"""Reducing a tensor on its own device, piece by piece, so that no temporary is nearly as large as the tensor."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...tensors.summary import BLOCK, Part, Summary, combined, sketch_stride
from . import private

_REDUCIBLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# An element of a piece takes up to 17 bytes while it is worked on, so a piece has one for every 72 bytes of the tensor.
# Elements of more than 4 bytes take up to twice as many, and count as 4.
_BYTES_PER_ELEMENT = 72
_LARGEST_PIECE = 1 << 22


def floats_of(tensor: Any) -> Any:
    """Return the stored numbers in a dtype that reductions take, or None if they cannot be non-finite."""
    tensor = private.stored(tensor)
    if tensor.dtype in _REDUCIBLE:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() else None


def pieces(tensor: Any) -> Iterator[Any]:
    """Return views of a dense tensor in row-major order. Two tensors of one shape and dtype are cut alike."""
    share = tensor.numel() * min(tensor.element_size(), 4) // _BYTES_PER_ELEMENT
    return _cut(tensor, min(max(share, BLOCK), _LARGEST_PIECE))


def _cut(tensor: Any, most: int) -> Iterator[Any]:
    if tensor.numel() <= most:
        yield tensor
    elif rows := most // (tensor.numel() // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from _cut(row, most)


def _coalesced(tensor: Any) -> Any:
    return private.stored(tensor.coalesce() if tensor.is_sparse else tensor)


def _wide(tensor: Any) -> Any:
    """Return the widest dtype. In float32 the squares of a vanishing or an exploding gradient would not fit."""
    return torch.float32 if tensor.is_mps else torch.float64


def ends_of(tensor: Any) -> Any:
    """Return the minimum and the maximum, still on the device, or None if the tensor cannot hold a NaN."""
    stored = private.stored(tensor)
    if not ((stored.is_floating_point() or stored.is_complex()) and stored.numel()):
        return None
    if not (stored.dtype in _REDUCIBLE and stored.is_contiguous()):  # Then `aminmax` works on a copy.
        stored = torch.stack([end for each in pieces(stored) for end in torch.aminmax(floats_of(each))])
    return torch.stack(torch.aminmax(stored))


def norm_of(tensor: Any, minus: Any = None) -> float:
    """Return the norm of the tensor less `minus`, which has its shape and dtype but may be on another device."""
    if minus is not None and tensor.layout is not torch.strided:
        tensor, minus = tensor - minus.to(tensor.device), None
    parts = pieces(_coalesced(tensor))
    if minus is not None:
        parts = (each - other.to(each.device) for each, other in zip(parts, pieces(minus), strict=True))
    norms, wide = [], None
    for piece in map(floats_of, parts):
        if piece is None:
            continue
        # One buffer serves all pieces. On the host, a new one for each would seldom fit where the last one was.
        if wide is None or len(wide) < piece.numel():
            wide = piece.new_empty(piece.numel(), dtype=_wide(piece))
        norms.append(torch.linalg.vector_norm(wide[: piece.numel()].view(piece.shape).copy_(piece)))
        del piece  # Or it would still be there while the next difference is computed.
    return math.hypot(*torch.stack(norms).tolist()) if norms else 0.0


def are_equal(one: Any, other: Any) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return all(torch.equal(a, b.to(a.device)) for a, b in zip(pieces(one), pieces(other), strict=True))


def distance(one: Any, other: Any) -> float:
    """Return the largest difference relative to the largest element, or Inf if other elements are non-finite."""
    difference = size = 0.0
    for a, b in zip(pieces(one), pieces(other), strict=True):
        a, b = a.float(), b.float()
        if not torch.equal(a.isfinite(), b.isfinite()):
            return math.inf
        a = a.nan_to_num(0, 0, 0)
        size = max(size, float(a.abs().max()))
        difference = max(difference, float(a.sub_(b.nan_to_num(0, 0, 0)).abs_().max()))
    return difference / (size + 1e-3)


def summary_of(tensor: Any) -> Summary:
    """Summarize a tensor, with one read from the device. A sparse tensor's zeros are counted, and never made."""
    stored, stride, start = _coalesced(tensor), sketch_stride(tensor.numel()), 0
    rows, samples = [], []
    for piece in pieces(stored) if stored.numel() else ():
        row, sample = _measure(piece, -start % stride, stride)
        rows.append(row)
        samples.append(sample)
        start += piece.numel()
    read = torch.cat([*rows, *samples]).tolist() if rows else []
    width, zeros = len(Part._fields), tensor.numel() - stored.numel()
    parts = [_part(read[place * width : (place + 1) * width]) for place in range(len(rows))]
    sample = np.array(read[len(rows) * width :] + [0.0] * (zeros // stride))
    return combined(tensor.numel(), [*parts, Part(finite=zeros)], sample)


def _part(row: list[float]) -> Part:
    nan, neg_inf, pos_inf, negative, positive, finite = map(int, row[:6])
    return Part(nan, neg_inf, pos_inf, negative, positive, finite, *row[6:])


def _measure(piece: Any, start: int, stride: int) -> tuple[Any, Any]:
    """Return the fields of a `Part`, and a sample. It works in place on one copy of the piece."""
    x = piece.abs() if piece.is_complex() else piece
    x = x.to(_wide(x), copy=True, memory_format=torch.contiguous_format).view(-1)
    sample = x[start::stride].clone()
    counts = [test(x).sum(dtype=torch.int32) for test in (torch.isnan, torch.isneginf, torch.isposinf)]
    finite = x.numel() - sum(counts)
    is_bad = x.nan_to_num_(math.nan, math.nan, math.nan).isnan()
    counts += [test(x, 0).sum(dtype=torch.int32) for test in (torch.lt, torch.gt)]
    low, high = x.masked_fill_(is_bad, math.inf).min(), x.masked_fill_(is_bad, -math.inf).max()
    mean = (x.masked_fill_(is_bad, 0) / finite).sum()
    squares = x.sub_(mean).masked_fill_(is_bad, 0).square_().sum()
    return torch.cat([torch.stack([*counts, finite]).to(x.dtype), torch.stack([low, high, mean, squares])]), sample
