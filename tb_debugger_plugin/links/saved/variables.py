"""The variables that a saved stop holds."""

import ast

from ...saved.format import StoredFrame, StoredVariable
from ...schema.variables import PAGE, Listing, without_numbers
from ...tensors.dtypes import Array, as_array
from ...tensors.libraries import OperandInfo
from ...tensors.names import key_of, steps_of

_NO_FRAME = "This saved stop does not hold the variables of this frame."


def listing(frame: StoredFrame | None, path: str, start: int) -> Listing:
    if frame is None:
        return Listing(note=_NO_FRAME)
    saved, total, note = frame.variables, frame.total, frame.note
    if path:
        *_, owner = _along(frame, path)
        saved, total, note = owner.parts, owner.variable.parts, ""
    if len(saved) < total:
        note = f"{note} {total - len(saved):,} of {total:,} were not saved.".strip()
    return Listing(tuple(each.variable for each in saved[start : start + PAGE]), len(saved), note)


def find(frame: StoredFrame | None, path: str) -> tuple[str, str | Array | None, OperandInfo] | None:
    """Return the part of the path that leads to a value, that value or the name of its stored tensor, and its info."""
    if frame is None or not (passed := _along(frame, path)):
        return None
    reached, last = "".join(steps_of(path)[: len(passed)]), passed[-1]
    if not (last.tensor or last.literal):
        return reached, None, without_numbers(reached, last.variable)
    is_numpy = last.variable.type in ("ndarray", last.variable.dtype)  # Not every release has stored the library.
    info = OperandInfo("python" if last.literal else last.variable.library or ("numpy" if is_numpy else None))
    try:
        parse = float if last.literal in ("nan", "inf", "-inf") else ast.literal_eval
        return reached, last.tensor or as_array(parse(last.literal)), info
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError(f"the saved value of {reached} cannot be read") from None


def _along(frame: StoredFrame, path: str) -> list[StoredVariable]:
    passed: list[StoredVariable] = []
    steps, parts = steps_of(path), frame.variables
    for place, step in enumerate(steps):
        key = key_of(step)
        if passed and step.startswith("[-"):
            key = str(int(key) + sum(key_of(each.variable.step).isdigit() for each in parts))
            key = key if len(parts) == passed[-1].variable.parts else ""
        found = next((each for each in parts if key_of(each.variable.step) == key), None)
        if found is None and passed:
            raise ValueError(f"this saved stop has no {step.removeprefix('.')} of {''.join(steps[:place])}")
        if found is None:
            break
        passed.append(found)
        parts = found.parts
        if found.variable.shape is not None or found.literal or found.variable.type == "NoneType":
            break
    return passed
