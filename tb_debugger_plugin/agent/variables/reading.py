"""Listing the variables of one frame, and reading those that an expression names."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...schema.variables import PAGE, Listing, Variable, no_value
from ...tensors.dtypes import Array, as_array
from ...tensors.evaluation import show
from ...tensors.limits import MIB
from ...tensors.names import steps_of
from ..contract import Adapter, ReadsVariables
from ..values import Value
from . import objects
from .frames import Frame, Unkept
from .objects import Part, is_a

_SUMMARIZED_BYTES = 256 * MIB  # A listing measures its tensors up to this much in all, as one may be a data set.
_MOST_STRINGS = 100_000
_NO_SUCH_VARIABLE = object()


class FrameVariables:
    """One frame, as `decisions.Variables`."""

    def __init__(self, frame: Frame, adapters: Sequence[Adapter], shadows: bool = False) -> None:
        self.shadows, self.note = shadows, frame.note
        self._frame, self._adapters = frame, ReadsVariables.among(adapters)
        self._found: dict[str, Value] = {}

    @cached_property
    def _variables(self) -> dict[str, object]:
        return {name: item for name, item in list(self._frame.variables().items()) if type(name) is str}

    def own_parts(self) -> list[Part]:
        """Return the frame's variables. At a module's top level, its imports and definitions are left out."""
        is_module = self._frame.variables() is self._frame.globals
        return [
            Part(name, name, item)
            for name, item in self._variables.items()
            if name.isidentifier() and not name.startswith("_" if is_module else "__")
            if not (is_module and objects.is_code(item))
        ]

    def listing(self, path: str, start: int) -> Listing:
        if path:
            *_, (_, item) = self._along(steps_of(path))
            parts, total = list(objects.parts_of(item, start, start + PAGE)), objects.count_parts(item)
        else:
            parts = self.own_parts()
            parts, total = parts[start : start + PAGE], len(parts)
        variables, room = [], _SUMMARIZED_BYTES
        for part in parts:
            variable, value = self.describe(part, room)
            variables.append(variable)
            room -= value.nbytes if value and variable.summary else 0
        return Listing(tuple(variables), total, "" if path else self.note)

    def describe(self, part: Part, summarized_bytes: int = 0) -> tuple[Variable, Value | None]:
        """Return the value too, if the part is a tensor that has numbers."""
        try:
            return self._describe(part, summarized_bytes)
        except Exception as error:  # One odd object must cost neither the pane nor a saved stop.
            return Variable(part.name, part.step, objects.type_name(part.item), f"cannot be read: {error!r:.200}"), None

    def _describe(self, part: Part, summarized_bytes: int) -> tuple[Variable, Value | None]:
        name, step, item = part
        kind = "Tensor" if is_a(item, (Value, Unkept)) else objects.type_name(item)
        if (value := self._tensor(item)) is None:
            return Variable(name, step, kind, objects.text_of(item), parts=objects.count_parts(item)), None
        if isinstance(value, str):
            return Variable(name, step, kind, value), None
        summary = value.summary() if value.nbytes <= summarized_bytes else None
        text = show(value.numpy()) if summary and not value.shape else ""
        return Variable(name, step, kind, text, value.dtype, value.shape, summary), value

    def _tensor(self, item: Any) -> Value | str | None:
        if is_a(item, (Value, Unkept)):
            return item if isinstance(item, Value) else str(item.description)
        if is_a(item, (np.ndarray, np.generic)):
            array = np.ndarray.view(item, np.ndarray) if is_a(item, np.ndarray) else np.asarray(item)
            is_read = array.dtype.kind not in "OSUTMm" or (array.dtype.kind in "SUT" and array.size <= _MOST_STRINGS)
            return Value(as_array(array)) if is_read else f"{array.dtype} {list(array.shape)}"
        return next((found for adapter in self._adapters if (found := adapter.peek(item)) is not None), None)

    def _along(self, steps: list[str]) -> Iterator[tuple[str, object]]:
        """Return each object on the path, with the path so far. It gives none if the first is no variable."""
        item = self._variables.get(steps[0], self._frame.globals.get(steps[0], _NO_SUCH_VARIABLE))
        if item is _NO_SUCH_VARIABLE:
            return
        yield (path := steps[0]), item
        for step in steps[1:]:
            try:
                item = objects.part_at(item, step)
            except LookupError:
                raise ValueError(f"{path} holds no {step.removeprefix('.')}, unless its own code computes it") from None
            yield (path := path + step), item

    def find(self, whole_path: str) -> tuple[str, Value] | None:
        """Return the first value along the path, and the part of the path that leads to it."""
        last = None
        for last in self._along(steps_of(whole_path)):
            path, item = last
            if isinstance(value := self._tensor(item), str):
                raise ValueError(f"{path} has no numbers to read: {value}")
            if value is not None or (value := plain_value(item)) is not None:
                return path, value
        if last is None:
            return None
        raise no_value(last[0], self.describe(Part("", "", last[1]))[0])

    def reach(self, steps: list[str]) -> int:
        if (found := self.find("".join(steps))) is None:
            return 0
        self._found[found[0]] = found[1]
        return len(steps_of(found[0]))

    def array(self, path: str) -> Array:
        return self._found[path].numpy()


def plain_value(item: object) -> Value | None:
    """Return a number or a string as a tensor without axes, so that it can be computed with."""
    if (plain := objects.plain(item)) is None:
        return None
    return Value(as_array(plain)) if type(plain) is not int or abs(plain) < 1 << 63 else None
