"""Copying the variables of the user's frames into a saved stop, breadth first and within bounds."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from msgspec import structs

from ...saved.format import StoredFrame, StoredVariable
from ...saved.redaction import SEARCHED, redactor
from ...schema.variables import PAGE, Variable
from ...tensors.limits import MIB, RANK
from ..values import Value
from . import objects
from .objects import Part
from .reading import FrameVariables

_DEEPEST = 5
_MOST_VARIABLES = 5_000
_MOST_IN_FRAME = 500
_TENSOR_BYTES = 64 * MIB
_ALL_TENSOR_BYTES = 256 * MIB
_HIDDEN = "not saved, as its name suggests a secret"
_PIN = 100_000  # A smaller number is taken for a count, whatever its name.


class _Waiting(NamedTuple):
    frame: FrameVariables
    part: Part
    siblings: list[StoredVariable]
    owners: tuple[int, ...]  # The ids of the objects that lead to it.
    names: tuple[str, ...]  # Its own names, and theirs.


def stored_frames(frames: Mapping[int, FrameVariables], store: Callable[[Value], str]) -> dict[int, StoredFrame]:
    """Copy the frames, the innermost first. `store` saves a tensor, and returns the name that it has in the stop."""
    stored = {place: StoredFrame([], len(frame.own_parts()), frame.note) for place, frame in frames.items()}
    waiting = deque(
        _Waiting(frames[place], part, stored[place].variables, (), (part.name,))
        for place in sorted(frames, reverse=True)
        for part in frames[place].own_parts()[:_MOST_IN_FRAME]
    )
    room, count, secrets = _ALL_TENSOR_BYTES, len(waiting), redactor()
    while waiting:
        frame, part, siblings, owners, names = waiting.popleft()
        variable, value = frame.describe(part, min(room, _TENSOR_BYTES))
        if (name := secrets.text(part.name)) != part.name:  # A dictionary's key may be a secret too.
            variable = structs.replace(variable, name=name, step=f"[#{len(siblings)}]")
        if sum(secrets.is_secret_variable(names, each) for each in _strings(part.item, value)):  # It is shown them all.
            siblings.append(StoredVariable(Variable(variable.name, variable.step, variable.type, _HIDDEN)))
        elif value is None:
            plain = objects.plain(part.item)
            is_whole = plain is not None and objects.is_short(plain)
            siblings.append(StoredVariable(variable, literal=repr(plain) if is_whole else ""))
        elif value.nbytes <= min(room, _TENSOR_BYTES) and len(value.shape) <= RANK:
            room -= value.nbytes
            siblings.append(StoredVariable(variable, tensor=store(value)))
        else:
            siblings.append(StoredVariable(structs.replace(variable, text="too large to save")))
        if variable.parts and len(owners) < _DEEPEST and id(part.item) not in owners and count < _MOST_VARIABLES:
            parts = list(objects.parts_of(part.item, 0, PAGE))
            waiting.extend(
                _Waiting(frame, each, siblings[-1].parts, (*owners, id(part.item)), (*names, each.name, label))
                for each, label in zip(parts, _labels(parts), strict=False)
            )
            count += len(parts)
    return stored


def _strings(item: object, value: Value | None) -> list[str]:
    """Return the text that a variable holds, which is all that can be a secret."""
    found = value.numpy().flat[:PAGE] if value and value.dtype == "string" else [objects.plain(item)]
    return [
        each[:SEARCHED].decode("latin-1") if isinstance(each, bytes) else str(each)[:SEARCHED]
        for each in found
        if isinstance(each, str | bytes) or (isinstance(each, int) and _PIN <= each < 1 << 128)
    ]


def _labels(parts: list[Part]) -> Iterator[str]:
    """Return what names each part besides its place: the first of a pair, as in a list of headers, or a flag ahead."""
    yield ""
    for each in parts:
        text = objects.plain(each.item)
        is_label = isinstance(text, str) and each.name.isdigit() and (len(parts) == 2 or text.startswith("-"))
        yield text[:100] if is_label else ""
