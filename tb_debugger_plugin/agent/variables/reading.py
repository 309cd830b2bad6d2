"""Listing the variables of one frame, and reading those that an expression names."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...schema.variables import PAGE, Listing, Variable, without_numbers
from ...tensors.dtypes import Array, as_array
from ...tensors.evaluation import show
from ...tensors.libraries import OperandInfo
from ...tensors.limits import MIB
from ...tensors.names import steps_of
from ..contract import Adapter, ReadsVariables
from ..values import NumpyValue, Value
from . import objects
from .frames import Frame, Unkept
from .objects import Part, is_a

_SUMMARIZED_BYTES = 256 * MIB  # A listing measures its tensors up to this much in all, as one may be a data set.
_MOST_STRINGS = 100_000
_NO_SUCH_VARIABLE = object()


class Found(NamedTuple):
    """The variable that a path leads to. One that holds no numbers has no value."""

    path: str
    value: Value | None
    info: OperandInfo


class FrameVariables:
    """One frame, as `decisions.Variables`."""

    def __init__(self, frame: Frame, adapters: Sequence[Adapter], shadows: bool = False) -> None:
        self.shadows, self.note = shadows, frame.note
        self._frame, self._adapters = frame, ReadsVariables.among(adapters)
        self._found: dict[str, Found] = {}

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
        return Variable(name, step, kind, text, value.dtype, value.shape, summary, library=value.library), value

    def _tensor(self, item: Any) -> Value | str | None:
        if is_a(item, (Value, Unkept)):
            return item if isinstance(item, Value) else str(item.description)
        if is_a(item, (np.ndarray, np.generic)):
            array = np.ndarray.view(item, np.ndarray) if is_a(item, np.ndarray) else np.asarray(item)
            is_read = array.dtype.kind not in "OSUTMm" or (array.dtype.kind in "SUT" and array.size <= _MOST_STRINGS)
            return NumpyValue(as_array(array)) if is_read else f"{array.dtype} {list(array.shape)}"
        return next((found for adapter in self._adapters if (found := adapter.peek(item)) is not None), None)

    def _along(self, steps: list[str]) -> Iterator[tuple[str, object]]:
        """Return each object on the path, with the path so far. It gives none if the first is no variable."""
        item: Any = self._variables.get(steps[0], self._frame.globals.get(steps[0], _NO_SUCH_VARIABLE))
        if item is _NO_SUCH_VARIABLE:
            return
        yield (path := steps[0]), item
        for step in steps[1:]:
            if item is None:  # The rest may never be evaluated, as in `x is not None and x.shape[0]`.
                return
            try:
                item = item.grad if self._has_gradient(item, step) else objects.part_at(item, step)
            except LookupError:
                raise ValueError(f"{path} holds no {step.removeprefix('.')}, unless its own code computes it") from None
            yield (path := path + step), item

    def _has_gradient(self, item: object, step: str) -> bool:
        """Return whether the step is to PyTorch's own `.grad`, which is no property of the program's."""
        return step == ".grad" and objects.is_built_in(item, "grad") and isinstance(self._tensor(item), Value)

    def find(self, whole_path: str) -> Found | None:
        """Return the first value along the path, or else the object at its end."""
        steps, last = steps_of(whole_path), None
        for place, last in enumerate(self._along(steps), 1):
            path, item = last
            if self._has_gradient(item, "".join(steps[place : place + 1])):
                continue
            if isinstance(value := self._tensor(item), str):
                return Found(
                    path, None, OperandInfo(is_none=False, why_no_value=f"{path} has no numbers to read: {value}")
                )
            if value is not None:
                return Found(path, value, OperandInfo(value.library))
            if (value := plain_value(item)) is not None:
                return Found(path, value, OperandInfo("python"))
        return last and Found(last[0], None, without_numbers(last[0], self.describe(Part("", "", last[1]))[0]))

    def reach(self, steps: list[str], needs_numbers: bool) -> int:
        if (found := self.find("".join(steps))) is None or (needs_numbers and not found.value):
            return 0
        self._found[found.path] = found
        return len(steps_of(found.path))

    def array(self, path: str) -> Array:
        if (found := self._found[path]).value is None:
            raise ValueError(found.info.why_no_value)
        return found.value.numpy()

    def info(self, path: str) -> OperandInfo:
        return self._found[path].info


def plain_value(item: object) -> Value | None:
    """Return a number or a string as a tensor without axes, so that it can be computed with."""
    if (plain := objects.plain(item)) is None:
        return None
    return Value(as_array(plain)) if type(plain) is not int or abs(plain) < 1 << 63 else None
