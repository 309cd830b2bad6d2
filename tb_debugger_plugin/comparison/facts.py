"""Sentences on how far apart two tensors are, and on whether what went into them still agreed."""

import math
from collections.abc import Iterator

import numpy as np

from ..saved.digests import matrix_size, sampled_indices
from .tensors import Tensor, are_sampled_alike
from .verdicts import Agreement, Verdict
from .weights import changes_of


def facts_of(verdict: Verdict) -> tuple[str, ...]:
    return tuple(filter(None, [*_size_of(verdict), _agreement_of(verdict)]))


def _size_of(verdict: Verdict) -> Iterator[str]:
    a, b, distance, ruling = verdict.a, verdict.b, verdict.distance, verdict.ruling
    if a is None or b is None:
        present, run = (verdict.subjects[0], "A") if a else (verdict.subjects[1], "B")
        yield f"Only {run} has it, with a norm of {present.digest.norm:.3g}."
    elif distance.is_identical:
        yield "It is bit-identical in both runs."
    elif a.shape != b.shape and a.size != b.size:
        yield f"Its shape is {list(a.digest.shape)} in A and {list(b.digest.shape)} in B."
    elif a.digest.nonfinite_crc32 != b.digest.nonfinite_crc32:
        counts = f"{a.digest.nonfinite:,} in A and {b.digest.nonfinite:,} in B"
        yield f"Other elements are NaN or Inf: {counts}, of {a.size:,}."
    elif not math.isfinite(distance.error):
        yield "Its strings differ."
    else:
        yield _measured(verdict, a, b) + (f", where up to {ruling.allowed:.2g} is allowed." if ruling.allowed else ".")
        yield from _largest_distance(a, b) if distance.error and verdict.factor == 1 else ()
        if verdict.factor != 1:
            yield f"B's numbers were multiplied by {verdict.factor:g} first, to make up for a loss scale."


def _measured(verdict: Verdict, a: Tensor, b: Tensor) -> str:
    distance, text = verdict.distance, f"The relative error is {verdict.distance.error:.2g}"
    if verdict.ruling.measure == "update" and verdict.sources:
        first, second = changes_of((a, b), verdict.sources)
        share = (first - second).norm / (max(first.norm, second.norm) or 1)
        return f"{text}. The two updates differ by {share:.2g} of their size"
    if verdict.ruling.measure == "peak":
        return f"{text}, but a few elements differ by {distance.peak:.2g} of the largest"
    return f"{text}, all in one direction" if verdict.ruling.measure == "stretch" else text


def _largest_distance(a: Tensor, b: Tensor) -> Iterator[str]:
    if not are_sampled_alike(a, b):
        return
    first, second = a.numbers(), b.numbers()
    apart = first - second
    at, (outlier, place) = int(np.abs(apart.sample).argmax()), apart.outlier()
    if outlier > abs(apart.sample[at]):
        yield f"An element outside the sample differs by about {outlier:.3g}, most likely at {_index(place, a)}."
        return
    rows, columns = sampled_indices(size := matrix_size(a.shape))
    place = int(rows[at // len(columns)]) * size[1] + int(columns[at % len(columns)])
    one, other = (_number(each.sample[at], tensor) for each, tensor in ((first, a), (second, b)))
    among = "" if a.is_whole else " in the sample"
    where = f"The largest gap{among} is at {_index(place, a)}: " if a.shape else "It is "
    yield f"{where}{one} in A and {other} in B."


def _number(number: float, tensor: Tensor) -> str:
    """Spell a number with just the digits that tell it from its neighbours in its dtype."""
    if not tensor.is_float:
        return str(int(number))
    return str(float(number) if tensor.digest.dtype in ("float64", "complex128") else np.float32(number))


def _index(place: int, tensor: Tensor) -> str:
    return str([int(each) for each in np.unravel_index(place, tensor.shape)])


def _agreement_of(verdict: Verdict) -> str:
    """Return whether what went into the tensor still agreed."""
    if verdict.role in ("output_gradient", "weight_gradient"):
        error = verdict.upstream.error
        return f"The forward pass had errors of up to {error:.2g}." if error else "The forward pass had no error."
    is_update = verdict.role in ("updated_weight", "updated_buffer")
    words = ("Its gradient", "Its old value") if is_update else ("The layer's input", "Its weights")
    parts = zip(words, (verdict.given, verdict.weights), strict=True)
    return " ".join(f"{subject} {_agreed(agreement)}." for subject, agreement in parts if agreement)


def _agreed(agreement: Agreement) -> str:
    distance = agreement.distance
    if agreement.differs:
        return f"differed already, by {distance.error:.2g}" if math.isfinite(distance.error) else "differed already"
    return "agreed, bit for bit" if distance.is_identical else f"agreed, with a relative error of {distance.error:.2g}"
