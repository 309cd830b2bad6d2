"""Reading and changing values, whether they are in the store or still in the program.

The engine's lock is never held while computing or while waiting for a program.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..schema.decisions import NoValueYet
from ..tensors import evaluation, expressions, limits
from ..tensors.dtypes import Array, dtype_named
from ..tensors.packing import unpack
from ..tensors.queries import Answer, Elements, Query, Shape, Statistics, answer
from .commands import Stale
from .debugger import Debugger
from .program import Program
from .store import UNINITIALIZED, UNSUPPORTED, Sample

_RUN = 1 << 20  # Elements fetched at a time.
_FETCHED = 1 << 24  # A watch expression brings operands up to this many elements into the store.


class Unavailable(ValueError):
    """The sample has no value, or no longer."""


def ask(debugger: Debugger, sample: Sample, slicing: str, query: Query) -> Answer:
    with debugger.lock:
        value, handle = sample.value, sample.handle
        program = debugger.programs.get(sample.program)
        door = program.door if program else None
    if value is not None:
        return answer(value, slicing, query)
    if handle is None or door is None:
        raise Unavailable(why_unavailable(sample))
    reply = door.ask(handle, slicing, query)
    if isinstance(query, Statistics) and not slicing and program:
        with debugger.changing():
            sample.summary = reply.summary
            program.samples_version += 1
    return reply


def why_unavailable(sample: Sample) -> str:
    if sample.dtype == UNINITIALIZED:
        return f"{sample.name} was uninitialized at step {sample.step}"
    if sample.dtype.startswith(UNSUPPORTED):
        return f"{sample.name} is not a tensor of numbers or strings"
    return f"the value of {sample.name} at step {sample.step} was not kept; only its summary was"


def runs_of(debugger: Debugger, sample: Sample, slicing: str, size: int) -> Iterator[Array]:
    """The slice's elements in row-major order, a bounded number at a time."""
    for start in range(0, size, _RUN):
        packed = ask(debugger, sample, slicing, Elements(start, start + _RUN)).array
        assert packed is not None
        yield unpack(packed)


def read(debugger: Debugger, sample: Sample, slicing: str, most: int) -> Array:
    head = ask(debugger, sample, slicing, Shape())
    size = math.prod(head.shape)
    if size > most:
        raise ValueError(f"{size:,} elements are over the limit of {most:,} for one reply: take a slice")
    runs = list(runs_of(debugger, sample, slicing, size)) or [np.empty(0, dtype_named(head.dtype))]
    return np.concatenate(runs).reshape(head.shape)


def show(debugger: Debugger, program: Program, text: str) -> str:
    """A watch expression's result. With a very large operand it is computed in the program."""
    expression, operands, step = _prepare(debugger, program, text)
    if program.door and any(isinstance(operand, int) for operand in operands):
        return program.door.evaluate(text, step, operands)
    return evaluation.show(_evaluate(expression, operands, step))


def assign(debugger: Debugger, program: Program, stop_id: int, name: str, slicing: str, text: str) -> None:
    with debugger.lock:
        stop, door = program.stop, program.door
        if stop is None or door is None or stop.id != stop_id:
            raise Stale("the program has moved on since this command was given")
        if refusal := why_not_editable(program, name):
            raise ValueError(refusal)
    value = _evaluate(*_prepare(debugger, program, text))
    if value.nbytes > limits.MESSAGE_BYTES // 2:
        raise ValueError("the value is too large to send: assign to one slice at a time")
    door.assign(name, slicing, value)
    with debugger.changing():
        brackets = slicing if not slicing or slicing.lstrip().startswith("[") else f"[{slicing}]"
        program.write_log(stop.step, f"Set {name}{brackets} = {text}")


def why_not_editable(program: Program, name: str) -> str | None:
    if program.client != "native":
        return "Values cannot be set through TensorFlow's stock client: it ignores a tensor sent back to it."
    if program.stop is None:
        return "Pause the program to set a value."
    if name not in program.stop.editable:
        return (
            f"{name} cannot be set at this stop. Weights can always be set; an output or a gradient can "
            "be set while the program is stopped on it, and weights' gradients just before the update."
        )
    return None


def _prepare(debugger: Debugger, program: Program, text: str) -> tuple[expressions.Expression, list[int | Array], int]:
    with debugger.lock:
        expression = expressions.parse(text, program.catalog.resolve)
        samples = [debugger.store.latest(program.id, name, back) for name, back in expression.operands]
        step = program.step
    operands: list[int | Array] = []
    for sample, (name, back) in zip(samples, expression.operands, strict=True):
        if sample is None:
            raise NoValueYet(name, back)
        operands.append(_operand(debugger, sample))
    return expression, operands, step


def _operand(debugger: Debugger, sample: Sample) -> int | Array:
    value, handle = sample.value, sample.handle
    if value is not None:
        return value
    if handle is not None and math.prod(sample.shape) > _FETCHED:
        return handle
    value = read(debugger, sample, "", _FETCHED)
    with debugger.lock:  # Kept, so that prev() finds it at the next stop.
        debugger.store.keep(sample, value)
    return value


def _evaluate(expression: expressions.Expression, operands: list[int | Array], step: int) -> Array:
    values = dict(zip(expression.operands, operands, strict=True))

    def value_of(name: str, back: int) -> Array:
        value = values[name, back]
        if isinstance(value, int):
            raise ValueError(f"{name} is too large to bring out of the program")
        return value

    return evaluation.evaluate(expression, value_of, step)
