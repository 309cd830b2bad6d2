"""Answers to questions about values, whether they are in the store or still in the program.

The engine's lock is never held while computing or while waiting for a program.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..tensors import limits
from ..tensors.dtypes import Array, dtype_named
from ..tensors.packing import unpack
from ..tensors.queries import Answer, Elements, Query, Shape, Statistics, answer
from ..tensors.summary import Summary
from .debugger import Debugger
from .program import Program
from .store import UNINITIALIZED, UNSUPPORTED, Sample

FETCHED = 1 << 24  # A value with up to this many elements is brought into the store if it is needed whole.
_CHUNK = 1 << 20  # Elements fetched at a time.
_HISTORY_ELEMENTS = 1 << 26  # The history of a slice measures no more than this, the latest values first.


class Unavailable(ValueError):
    """The error for a sample that has no value, or no longer."""


def program_of(debugger: Debugger, sample: Sample) -> Program | None:
    return debugger.programs.get(sample.program) or debugger.saved.get(sample.program)


def ask(debugger: Debugger, sample: Sample, slicing: str, query: Query, earlier: Sample | None = None) -> Answer:
    """Answer a query about a slice of a sample. With `earlier`, the question is about the change since that value."""
    with debugger.lock:
        value, handle, program = sample.value, sample.handle, program_of(debugger, sample)
        link, stop = (program.link, program.link_stop) if program and program.stop else (None, 0)
    if earlier and (value is not None or earlier.handle is None or earlier.program != sample.program):
        return answer(whole(debugger, sample), slicing, query, whole(debugger, earlier))
    if value is not None:
        return answer(value, slicing, query)
    if handle is None or link is None:
        raise Unavailable(why_unavailable(sample))
    reply = link.ask(stop, handle, slicing, query, earlier.handle if earlier else None)
    if isinstance(query, Statistics) and not slicing and program and not earlier:
        with debugger.changing():
            sample.summary = reply.summary
            program.samples_version += 1
    return reply


def whole(debugger: Debugger, sample: Sample) -> Array:
    """Return a sample's whole value. It stays in the store, so that the next stop can compare with it."""
    if (value := sample.value) is None:
        value = read(debugger, sample, "", FETCHED)
        with debugger.lock:
            debugger.store.keep(sample, value)
    return value


def summaries(debugger: Debugger, samples: Sequence[Sample | None], slicing: str) -> list[Summary | None]:
    """Return the statistics of one slice in each sample, or None if its value is gone or the slice does not fit it."""
    found: list[Summary | None] = []
    room = _HISTORY_ELEMENTS
    for sample in reversed(samples):
        try:
            summary = ask(debugger, sample, slicing, Statistics()).summary if sample and room > 0 else None
        except (ValueError, IndexError):
            summary = None
        room -= summary.size if summary else 0
        found.append(summary)
    return found[::-1]


@contextmanager
def downloading(debugger: Debugger, sample: Sample) -> Iterator[None]:
    """Keep the sample's program from being released meanwhile."""
    with debugger.lock:
        if program := program_of(debugger, sample):
            program.downloads += 1
    try:
        yield
    finally:
        with debugger.changing():
            if program:
                program.downloads -= 1


def why_unavailable(sample: Sample) -> str:
    if sample.dtype == UNINITIALIZED:
        return f"{sample.name} was uninitialized at step {sample.step}"
    if len(sample.shape) > limits.RANK:
        return f"{sample.name} has {len(sample.shape)} axes, and the limit is {limits.RANK}"
    if sample.dtype.startswith(UNSUPPORTED):
        return f"{sample.name} is not a tensor of numbers or strings"
    value = f"the value of {sample.name} at {sample.moment.label()}"
    return f"{value} was not kept; only its summary was" if sample.summary else f"{value} was not kept"


def chunks_of(debugger: Debugger, sample: Sample, slicing: str, size: int) -> Iterator[Array]:
    """Yield the slice's elements in row-major order, a bounded number at a time."""
    for start in range(0, size, _CHUNK):
        packed = ask(debugger, sample, slicing, Elements(start, start + _CHUNK)).array
        assert packed is not None
        yield unpack(packed)


def read(debugger: Debugger, sample: Sample, slicing: str, most: int) -> Array:
    head = ask(debugger, sample, slicing, Shape())
    size = math.prod(head.shape)
    if size > most:
        raise ValueError(f"{size:,} elements are over the limit of {most:,} for one reply: take a slice")
    chunks = list(chunks_of(debugger, sample, slicing, size)) or [np.empty(0, dtype_named(head.dtype))]
    return np.concatenate(chunks).reshape(head.shape)
