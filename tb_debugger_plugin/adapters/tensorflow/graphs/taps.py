"""This reports a graph's tap points to the agent, either as the graph meets them or after the call."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec import structs

from ....agent.contract import Agent, Write
from ....agent.values import Value
from ....tensors.dtypes import Array
from ...common.identity import IdentityMap
from ...common.layers import report_derived
from ..values import TensorValue, value_of_parts
from .annotations import OPS, Slot, TapPoint
from .edits import why_edit_is_lost
from .functions import Function
from .variants import Export, Variant

_UNSEEN = "Live and Health see the tensors inside a graph's loops and conditionals only while a breakpoint is set."


class TapHandler:
    """It makes the host function of each tap, and holds back that function's errors until the call returns."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._declared: IdentityMap[bool] = IdentityMap()
        self._pending: BaseException | None = None

    def declare(self, function: Function) -> None:
        if not self._declared.get(function):
            self._declared[function] = True
            for point in function.all_points:
                for slot in point.slots if point.role != "activation" else ():
                    if slot.derive:
                        self._agent.listing.announce([slot.info] if slot.info.kind == "attention" else [])
                        continue
                    known = self._agent.listing.known(slot.info.name)
                    # A tensor that both compute is described by the training function, not the evaluating one.
                    if known is None or known.shape is None or function.differentiates:
                        self._agent.listing.declare(slot.info)

    def note_unseen(self, function: Function, variant: Variant, kinds: frozenset[str]) -> None:
        seen = {export.point for export in variant.exports}
        unseen = (point for point in function.all_points if point.role == "tensor" and point not in seen)
        if any(slot.info.kind in kinds for point in unseen for slot in point.slots):
            self._agent.listing.notice("control flow", _UNSEEN)

    def host_function(self, points: Sequence[TapPoint], waits: bool) -> Callable[..., Any]:
        """The tensors stay on their device. One crosses to the host only if its numbers are asked for."""
        counts = [len(point.tensors) for point in points]

        def tap(*tensors: Any) -> list[Any] | None:
            results = list(tensors[len(tensors) - counts[-1] :]) if waits else []
            try:
                with self._agent.error_boundary:
                    rest = iter(tensors)
                    for point, count in zip(points, counts, strict=True):
                        own = list(itertools.islice(rest, count))
                        self._measure(point, own)
                        self._meet(point, own, results if point is points[-1] else [])
            except BaseException as error:  # TensorFlow would turn it into an UnknownError.
                self._pending = error
            return results or None

        return tap

    def raise_pending(self) -> None:
        error, self._pending = self._pending, None
        if error:
            raise error

    def look(self, exports: Sequence[Export], tensors: Sequence[Any]) -> None:
        shown = self._agent.demand.live
        for point, group in itertools.groupby(zip(exports, tensors, strict=True), lambda pair: pair[0].point):
            if point:
                self._measure(point, parts := [tensor for _, tensor in group])
                if any(slot.info.name in shown for slot in point.slots):
                    self._meet(point, parts, None)

    def _measure(self, point: TapPoint, parts: list[Any]) -> None:
        agent, health = self._agent, self._agent.health
        if not agent.demand.samples_health or not point.slots or point.slots[0].derive:
            return
        first, rest = point.slots[0], iter(parts)
        if point.role == "activation":
            health.activation(first.info.op, OPS.layers_behind(first.tensors[0]), TensorValue(parts[0]))
        elif point.role == "tensor" and first.info.kind in ("input", "activation"):
            health.output(first.info.name, TensorValue(parts[0]))
        elif point.role in ("computed", "gradients", "update"):
            values = {
                slot.info.name: value_of_parts(list(itertools.islice(rest, len(slot.tensors)))) for slot in point.slots
            }
            if point.role == "computed":
                for name, value in values.items():
                    health.computed(name.removesuffix(".grad"), value.snapshot())
            elif point.is_first_replica and point.role == ("update" if agent.has_optimizer else "gradients"):
                health.updating(point.weights, values, point.scale)

    def _meet(self, point: TapPoint, parts: list[Any], results: list[Any] | None) -> None:
        """An edit goes into `results`. That is empty if the graph has gone on already, and None after the call."""
        agent = self._agent
        if point.role == "breakpoint":
            agent.break_here(point.stack)
        elif point.role == "line":
            values = {slot.info.name: TensorValue(each) for slot, each in zip(point.slots, parts, strict=True)}
            agent.lines.traced_line_ran(point.stack, values)
        elif point.slots and (derive := point.slots[0].derive):
            report_derived(agent, point.slots[0].info, derive(list(map(TensorValue, parts))), point.stack)
        elif point.role == "tensor":
            for slot, value, write in self._wanted(point, parts, results):
                write = None if slot.info.kind in ("labels", "loss", "watch") else write
                agent.tensor_computed(slot.info.name, value, write, point.stack)
        elif point.is_first_replica and point.role == ("update" if agent.has_optimizer else "gradients"):
            gradients = {slot.info.name: (value, write) for slot, value, write in self._wanted(point, parts, results)}
            agent.gradients_ready(gradients, point.stack)

    def _wanted(
        self, point: TapPoint, parts: list[Any], results: list[Any] | None
    ) -> list[tuple[Slot, Value, Write | None]]:
        found: list[tuple[Slot, Value, Write | None]] = []
        start = 0
        for slot in point.slots:
            own, place, start = parts[start : start + len(slot.tensors)], start, start + len(slot.tensors)
            if not self._agent.demand.wants(slot.info.name):
                continue
            value = value_of_parts(own)
            if slot.info.shape != value.shape and results is not None and self._agent.moment.batch is None:
                self._agent.listing.declare(structs.replace(slot.info, shape=value.shape))
            write = partial(_write, results, place) if results and len(own) == 1 else None
            found.append((slot, value, write and (why_edit_is_lost(slot.tensors[0]) or write)))
        return found


def _write(results: list[Any], place: int, array: Array) -> Value:
    results[place] = array
    return Value(array)
