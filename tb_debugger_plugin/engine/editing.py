"""Set value and Undo. Each function raises ValueError if it refuses."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import structs

from ..tensors import limits
from ..tensors.dtypes import Array, dtype_named
from ..tensors.names import COMPUTED
from ..tensors.queries import Shape
from . import bodies, inspection
from .calculator import Calculator
from .commands import Stale, refuse_if_saved
from .debugger import Debugger
from .link import Link
from .program import Edit, Program
from .store import Sample

_LARGEST = limits.MESSAGE_BYTES // 2  # The bound on a value that is sent, and on all that is kept for Undo at a stop.


def assign(debugger: Debugger, program: Program, edit: bodies.Assignment) -> None:
    with _editing(debugger, program, edit.stop) as link:
        with debugger.lock:
            if refusal := why_not_editable(program, edit.tensor):
                raise ValueError(refusal)
            latest, link_stop = debugger.store.latest(program.id, edit.tensor), program.link_stop
        if edit.sample is not None and edit.sample != (latest and latest.id):
            raise ValueError(f"{edit.tensor} has a later value than the one on screen, and only that one can be set")
        value, older = Calculator(debugger, program, edit.frame).value(edit.value)
        if value.nbytes > _LARGEST:
            raise ValueError("the value is too large to send: assign to one slice at a time")
        earlier = _slice_of(debugger, latest, edit.slicing) if latest else None
        link.assign(link_stop, edit.tensor, edit.slicing, value)
        slicing = edit.slicing if not edit.slicing or edit.slicing.lstrip().startswith("[") else f"[{edit.slicing}]"
        text = f"{edit.tensor}{slicing} = {edit.value}"
        with debugger.lock:
            program.write_log(program.moment, f"Set {text}{older and f' ({older})'}")
            made = Edit(program.logged, edit.tensor, edit.slicing, text, earlier, latest.id if latest else 0)
            program.edits = _within_bound([*program.edits, made])


def undo(debugger: Debugger, program: Program, asked: bodies.UndoRequest) -> None:
    with _editing(debugger, program, asked.stop) as link:
        if asked.edit is not None and asked.edit not in [each.id for each in program.edits[-1:]]:
            raise ValueError("that edit has been undone already, or is no longer the latest")
        if not program.edits:
            raise ValueError("nothing has been set at this stop")
        if (edit := program.edits[-1]).earlier is None:
            raise ValueError(f"the edit of {edit.tensor} cannot be undone: its earlier value was too large to keep")
        link.assign(program.link_stop, edit.tensor, edit.slicing, edit.earlier)
        with debugger.lock:
            program.write_log(program.moment, f"Undid {edit.text}")
            program.edits = program.edits[:-1]
            # The value that the program has just reported stands for the one from before the edit.
            stale = [each for each in debugger.store.history(program.id, edit.tensor)[:-1] if each.id >= edit.replaced]
            for name in debugger.store.names(program.id):
                if name.startswith(COMPUTED):
                    stale += [each for each in debugger.store.history(program.id, name) if each.stop == asked.stop]
            for sample in stale:
                debugger.store.remove(sample)
            program.samples_version += 1


def why_not_editable(program: Program, name: str) -> str | None:
    if program.capabilities.why_not_editable:
        return program.capabilities.why_not_editable
    if program.stop is None:
        return "Pause the program to set a value." if program.link else "The program is gone."
    if name not in program.stop.editable:
        return program.stop.refusals.get(name) or (
            f"{name} cannot be set at this stop. Weights can always be set; an output or a gradient can "
            "be set while the program is stopped on it, and weights' gradients just before the update."
        )
    return None


@contextmanager
def _editing(debugger: Debugger, program: Program, stop: int) -> Iterator[Link]:
    """Yield the link for one edit at a time, so that a request which is sent twice meets the result of the first."""
    refuse_if_saved(program)
    with debugger.lock:
        debugger.wait_for(lambda: not program.is_editing)
        if program.stop is None or program.link is None or program.stop.id != stop:
            raise Stale("the program has moved on since this command was given")
        link, program.is_editing = program.link, True
    try:
        yield link
    finally:
        with debugger.changing():
            program.is_editing, program.computed = False, {}


def _slice_of(debugger: Debugger, sample: Sample, slicing: str) -> Array | None:
    try:
        head = inspection.ask(debugger, sample, slicing, Shape())
        size = math.prod(head.shape)
        fits = size * dtype_named(head.dtype).itemsize <= _LARGEST
        return inspection.read(debugger, sample, slicing, size) if fits else None
    except inspection.Unavailable:
        return None


def _within_bound(edits: list[Edit]) -> list[Edit]:
    """Return the edits with no more earlier values than there is room for. The oldest lose theirs first."""
    room = _LARGEST
    kept = []
    for edit in reversed(edits):
        room -= 0 if edit.earlier is None else edit.earlier.nbytes
        kept.append(edit if room >= 0 else structs.replace(edit, earlier=None))
    return kept[::-1]
