"""This reads and changes values, whether they are in the store or still in the program.

The engine's lock is never held while computing or while waiting for a program.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..schema.decisions import NoValueYet
from ..schema.moment import Moment, older_note
from ..tensors import evaluation, expressions, limits
from ..tensors.dtypes import Array, dtype_named
from ..tensors.packing import unpack
from ..tensors.queries import Answer, Elements, Query, Shape, Statistics, answer
from .commands import Stale, refuse_if_saved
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
        program = debugger.programs.get(sample.program) or debugger.saved.get(sample.program)
        link, stop = (program.link, program.link_stop) if program and program.stop else (None, 0)
    if value is not None:
        return answer(value, slicing, query)
    if handle is None or link is None:
        raise Unavailable(why_unavailable(sample))
    reply = link.ask(stop, handle, slicing, query)
    if isinstance(query, Statistics) and not slicing and program:
        with debugger.changing():
            sample.summary = reply.summary
            program.samples_version += 1
    return reply


def why_unavailable(sample: Sample) -> str:
    if sample.dtype == UNINITIALIZED:
        return f"{sample.name} was uninitialized at step {sample.step}"
    if len(sample.shape) > limits.RANK:
        return f"{sample.name} has {len(sample.shape)} axes, and the limit is {limits.RANK}"
    if sample.dtype.startswith(UNSUPPORTED):
        return f"{sample.name} is not a tensor of numbers or strings"
    value = f"the value of {sample.name} at {sample.moment.label()}"
    return f"{value} was not kept; only its summary was" if sample.summary else f"{value} was not kept"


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


@dataclass(frozen=True)
class _Prepared:
    """This is an expression with its operands, which are handles where they have stayed in the program."""

    expression: expressions.Expression
    operands: list[int | Array]
    moment: Moment
    link_stop: int
    older: str


def show(debugger: Debugger, program: Program, text: str) -> tuple[str, str]:
    """Gives a watch's result, and which operands are older. With a very large one it is computed in the program."""
    prepared, link = _prepare(debugger, program, text), program.link
    if link and any(isinstance(operand, int) for operand in prepared.operands):
        return link.evaluate(prepared.link_stop, text, prepared.operands), prepared.older
    return evaluation.show(_evaluate(prepared)), prepared.older


def assign(debugger: Debugger, program: Program, stop_id: int, name: str, slicing: str, text: str) -> None:
    refuse_if_saved(program)
    with debugger.lock:
        stop, link, link_stop = program.stop, program.link, program.link_stop
        if stop is None or link is None or stop.id != stop_id:
            raise Stale("the program has moved on since this command was given")
        if refusal := why_not_editable(program, name):
            raise ValueError(refusal)
    prepared = _prepare(debugger, program, text)
    value = _evaluate(prepared)
    if value.nbytes > limits.MESSAGE_BYTES // 2:
        raise ValueError("the value is too large to send: assign to one slice at a time")
    link.assign(link_stop, name, slicing, value)
    with debugger.changing():
        brackets = slicing if not slicing or slicing.lstrip().startswith("[") else f"[{slicing}]"
        program.write_log(stop.moment, f"Set {name}{brackets} = {text}{prepared.older and f' ({prepared.older})'}")


def why_not_editable(program: Program, name: str) -> str | None:
    if program.capabilities.why_not_editable:
        return program.capabilities.why_not_editable
    if program.stop is None:
        return "Pause the program to set a value." if program.link else "The program is gone."
    if name not in program.stop.editable:
        return (
            f"{name} cannot be set at this stop. Weights can always be set; an output or a gradient can "
            "be set while the program is stopped on it, and weights' gradients just before the update."
        )
    return None


def _prepare(debugger: Debugger, program: Program, text: str) -> _Prepared:
    with debugger.lock:
        expression = expressions.parse(text, program.resolve)
        samples = [debugger.store_of(program).latest(program.id, name, back) for name, back in expression.operands]
        moment, link_stop = program.moment, program.link_stop
    moments: dict[str, Moment] = {}
    operands: list[int | Array] = []
    for sample, (name, back) in zip(samples, expression.operands, strict=True):
        if sample is None and program.capabilities.is_saved:
            raise ValueError(f"this saved stop has no {'earlier ' * back}value of {name}")
        if sample is None:
            raise NoValueYet(name, back)
        operands.append(_operand(debugger, program, sample))
        moments[f"prev({name})" if back else name] = sample.moment
    return _Prepared(expression, operands, moment, link_stop, older_note(moments, moment))


def _operand(debugger: Debugger, program: Program, sample: Sample) -> int | Array:
    value, handle = sample.value, sample.handle
    if value is not None:
        return value
    if program.stop and handle is not None and (program.capabilities.is_saved or math.prod(sample.shape) > _FETCHED):
        return handle
    value = read(debugger, sample, "", _FETCHED)
    with debugger.lock:  # Kept, so that prev() finds it at the next stop.
        debugger.store.keep(sample, value)
    return value


def _evaluate(prepared: _Prepared) -> Array:
    values = dict(zip(prepared.expression.operands, prepared.operands, strict=True))

    def value_of(name: str, back: int) -> Array:
        value = values[name, back]
        if isinstance(value, int):
            raise ValueError(f"{name} is too large to bring out of the program")
        return value

    return evaluation.evaluate(prepared.expression, value_of, prepared.moment.step)
