"""This copies the variables of the user's frames into a saved stop, breadth first and within bounds."""

import re
from collections import deque
from collections.abc import Callable, Mapping

from msgspec import structs

from ...saved.format import StoredFrame, StoredVariable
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
_SECRET = re.compile(r"token$|secret|passw|credential|(^|[\W_])key\b|api_?key", re.IGNORECASE)


def stored_frames(frames: Mapping[int, FrameVariables], store: Callable[[Value], str]) -> dict[int, StoredFrame]:
    """`store` saves a tensor, and gives the name that it has in the stop. The innermost frame is served first."""
    stored = {place: StoredFrame([], len(frame.own_parts()), frame.note) for place, frame in frames.items()}
    waiting: deque[tuple[FrameVariables, Part, list[StoredVariable], tuple[int, ...]]] = deque(
        (frames[place], part, stored[place].variables, ())
        for place in sorted(frames, reverse=True)
        for part in frames[place].own_parts()[:_MOST_IN_FRAME]
    )
    room, count = _ALL_TENSOR_BYTES, len(waiting)
    while waiting:
        frame, part, siblings, owners = waiting.popleft()
        variable, value = frame.describe(part, min(room, _TENSOR_BYTES))
        if value is None:
            siblings.append(_plain(variable, part))
        elif value.nbytes <= min(room, _TENSOR_BYTES) and len(value.shape) <= RANK:
            room -= value.nbytes
            siblings.append(StoredVariable(variable, tensor=store(value)))
        else:
            siblings.append(StoredVariable(structs.replace(variable, text="too large to save")))
        if variable.parts and len(owners) < _DEEPEST and id(part.item) not in owners and count < _MOST_VARIABLES:
            parts = list(objects.parts_of(part.item, 0, PAGE))
            waiting.extend((frame, each, siblings[-1].parts, (*owners, id(part.item))) for each in parts)
            count += len(parts)
    return stored


def _plain(variable: Variable, part: Part) -> StoredVariable:
    """A saved stop is handed around, so a string that may open an account stays out of it."""
    value = objects.plain(part.item)
    if isinstance(value, str | bytes) and _SECRET.search(part.name.strip("'\"")):
        return StoredVariable(structs.replace(variable, text="not saved, as its name suggests a secret"))
    return StoredVariable(variable, literal=repr(value) if value is not None and objects.is_short(value) else "")
