"""What a graph's marks mean to the session, whether a tap meets them or they are read after the call."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec import structs

from ....agent.session import Session, Write
from ....agent.values import Value
from ....tensors.dtypes import Array, as_array
from ...identity import IdentityMap
from ..values import TensorValue, densified
from .annotations import Mark, Slot
from .functions import Function
from .variants import Export, Variant

_UNSEEN = "Live and Health see the tensors inside a graph's loops and conditionals only while a breakpoint is set."


class MarkHandler:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._declared: IdentityMap[bool] = IdentityMap()
        self._pending: BaseException | None = None

    def declare(self, function: Function) -> None:
        if not self._declared.get(function):
            self._declared[function] = True
            for mark in function.all_marks:
                for slot in mark.slots if mark.role != "activation" else ():
                    self._session.reporter.declare(slot.info)

    def note_unseen(self, function: Function, variant: Variant, kinds: frozenset[str]) -> None:
        seen = {export.mark for export in variant.exports}
        unseen = (mark for mark in function.all_marks if mark.role == "tensor" and mark not in seen)
        if any(slot.info.kind in kinds for mark in unseen for slot in mark.slots):
            self._session.reporter.notice("control flow", _UNSEEN)

    def host_function(self, mark: Mark) -> Callable[..., Any]:
        def tap(*arrays: Any) -> list[Any] | None:
            results = list(arrays)
            try:
                with self._session.shield:
                    self._meet(mark, [Value(as_array(each)) for each in arrays], results)
            except BaseException as error:  # TensorFlow would turn it into an UnknownError.
                self._pending = error
            return results or None

        return tap

    def raise_pending(self) -> None:
        error, self._pending = self._pending, None
        if error:
            raise error

    def look(self, exports: Sequence[Export], tensors: Sequence[Any]) -> None:
        is_sampling, shown = self._session.health.is_sampling, self._session.live.wanted
        for mark, group in itertools.groupby(zip(exports, tensors, strict=True), lambda pair: pair[0].mark):
            if mark and (is_sampling or any(slot.info.name in shown for slot in mark.slots)):
                self._meet(mark, [TensorValue(tensor) for _, tensor in group], None)

    def _meet(self, mark: Mark, parts: list[Value], results: list[Any] | None) -> None:
        """An edit goes into `results`."""
        session = self._session
        if mark.role == "breakpoint":
            session.break_here(mark.stack)
        elif mark.role == "activation":
            if session.health.is_sampling:
                slot = mark.slots[0]
                session.health.activation(slot.info.op, slot.info.name, slot.tensors[0].name, parts[0])
        elif mark.role == "computed":
            for slot, value, _ in self._wanted(mark, parts, None) if session.health.is_sampling else ():
                session.health.computed(slot.info.name.removesuffix(".grad"), value.snapshot())
        elif mark.role == "tensor":
            for slot, value, write in self._wanted(mark, parts, results):
                key = slot.tensors[0].name if slot.info.kind == "activation" else None
                session.tap(slot.info.name, value, key, write if slot.info.kind not in ("loss", "watch") else None)
        elif mark.is_first_replica and mark.role == ("update" if session.clock.has_optimizer else "gradients"):
            gradients = {slot.info.name: (value, write) for slot, value, write in self._wanted(mark, parts, results)}
            session.before_update(gradients, mark.weights, mark.scale)

    def _wanted(
        self, mark: Mark, parts: list[Value], results: list[Any] | None
    ) -> list[tuple[Slot, Value, Write | None]]:
        found: list[tuple[Slot, Value, Write | None]] = []
        start = 0
        for slot in mark.slots:
            own, place, start = parts[start : start + len(slot.tensors)], start, start + len(slot.tensors)
            if not self._session.wants(slot.info.name):
                continue
            value = own[0] if len(own) == 1 else densified(*(each.numpy() for each in own))
            if slot.info.shape != value.shape and results is not None:
                self._session.reporter.declare(structs.replace(slot.info, shape=value.shape))
            found.append((slot, value, partial(_write, results, place) if results and len(own) == 1 else None))
        return found


def _write(results: list[Any], place: int, array: Array) -> Value:
    results[place] = array
    return Value(array)
