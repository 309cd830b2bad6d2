"""Reporting a graph's tap points to the agent, either as the graph meets them or after the call."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from msgspec import structs

from ....agent.contract import Agent, Write
from ....agent.values import Value
from ....tensors.dtypes import Array
from ...common.identity import IdentityMap
from ...common.layers import report_derived
from ..values import TensorValue, refusing_writes, value_of_parts
from .annotations import OPS, TapPoint
from .functions import Function
from .lost_edits import why_edit_is_lost
from .variants import Export, Variant

_UNSEEN = "Live and Health see the tensors inside a graph's loops and conditionals only while a breakpoint is set."
_RUNS_ON = (
    "the graph has run on past this tensor, so the rest of the step would not all see the new value. "
    "Set it at a breakpoint, or at the start of a step"
)
_Wanted = dict[str, tuple[Value, Write | None]]


class TapHandler:
    """The maker of each tap's host function. It holds back that function's errors until the call returns."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._declared: IdentityMap[bool] = IdentityMap()
        self._lost_edits: IdentityMap[str] = IdentityMap()
        self._pending: BaseException | None = None

    def declare(self, function: Function) -> None:
        if id(function) in self._declared.entries:
            return
        self._declared[function] = True
        listing = self._agent.listing
        for symbol in function.symbols:
            if symbol.derive:
                listing.announce([symbol.info] if symbol.info.kind == "attention" else [])
            # A tensor that both compute is described by the training function, not the evaluating one.
            elif (known := listing.known(symbol.name)) is None or known.shape is None or function.differentiates:
                listing.declare(symbol.info)

    def note_unseen(self, function: Function, variant: Variant, kinds: frozenset[str]) -> None:
        seen = {export.point for export in variant.exports}
        unseen = (point for point in function.all_points if point.role == "tensor" and point not in seen)
        if any(symbol.info.kind in kinds for point in unseen for symbol in point.symbols):
            self._agent.listing.notice("control flow", _UNSEEN)

    def host_function(self, points: Sequence[TapPoint], waits: bool) -> Callable[..., Any]:
        """Make a tap's function. Its tensors stay on their device, until their numbers are asked for."""

        def tap(*tensors: Any) -> list[Any] | None:
            results = list(tensors[len(tensors) - len(points[-1].tensors) :]) if waits else []
            try:
                with self._agent.error_boundary:
                    rest = iter(tensors)
                    for point in points:
                        own = list(itertools.islice(rest, len(point.tensors)))
                        self._measure(point, own)
                        is_held = waits and point is points[-1]
                        with nullcontext() if is_held else refusing_writes(_RUNS_ON):
                            self._meet(point, own, results if is_held else [])
            except BaseException as error:  # TensorFlow would turn it into an UnknownError.
                self._pending = error
            return results or None

        return tap

    def raise_pending(self) -> None:
        error, self._pending = self._pending, None
        if error:
            raise error

    def report_exports(self, exports: Sequence[Export], tensors: Sequence[Any]) -> None:
        """Hand Live and Health the tensors that a variant has returned."""
        shown = self._agent.demand.live
        for point, group in itertools.groupby(zip(exports, tensors, strict=False), lambda pair: pair[0].point):
            if point:
                self._measure(point, parts := [tensor for _, tensor in group])
                if any(symbol.name in shown for symbol in point.symbols):
                    self._meet(point, parts, None)

    def _measure(self, point: TapPoint, parts: list[Any]) -> None:
        agent, health = self._agent, self._agent.health
        if not agent.demand.samples_health or not point.symbols or point.symbols[0].derive:
            return
        first = point.symbols[0]
        if point.role == "activation":
            health.activation(first.info.op, OPS.layers_behind(first.tensors[0]), TensorValue(parts[0]))
        elif point.role == "tensor" and first.info.kind in ("input", "activation"):
            health.output(first.name, TensorValue(parts[0]))
        elif point.role in ("computed", "gradients", "update"):
            rest = iter(parts)
            values = {each.name: value_of_parts([next(rest) for _ in each.tensors]) for each in point.symbols}
            if point.role == "computed":
                for name, value in values.items():
                    health.computed(name.removesuffix(".grad"), value.snapshot())
            elif point.is_first_replica and point.role == ("update" if agent.has_optimizer else "gradients"):
                health.updating(point.weights, values, point.scale)

    def _meet(self, point: TapPoint, parts: list[Any], results: list[Any] | None) -> None:
        """Report a point. An edit goes into `results`, which is empty if the graph went on, or None after it."""
        agent = self._agent
        if point.role == "breakpoint":
            agent.break_here(point.stack)
        elif point.role == "line":
            values = {symbol.name: TensorValue(each) for symbol, each in zip(point.symbols, parts, strict=True)}
            agent.lines.traced_line_ran(point.stack, values)
        elif point.symbols and (derive := point.symbols[0].derive):
            report_derived(agent, point.symbols[0].info, derive(list(map(TensorValue, parts))), point.stack)
        elif point.role == "tensor":
            is_editable = point.symbols[0].info.kind not in ("labels", "loss", "watch")
            for name, (value, write) in self._wanted(point, parts, results).items():
                agent.tensor_computed(name, value, write if is_editable else None, point.stack)
        elif point.is_first_replica and point.role == ("update" if agent.has_optimizer else "gradients"):
            agent.gradients_ready(self._wanted(point, parts, results), point.stack)

    def _wanted(self, point: TapPoint, parts: list[Any], results: list[Any] | None) -> _Wanted:
        found: _Wanted = {}
        start = 0
        for symbol in point.symbols:
            place, start = start, start + len(symbol.tensors)
            own = parts[place:start]
            if not self._agent.demand.wants(symbol.name):
                continue
            value = value_of_parts(own)
            if symbol.info.shape != value.shape and results is not None and self._agent.moment.batch is None:
                self._agent.listing.declare(structs.replace(symbol.info, shape=value.shape))
            write = partial(_write, results, place) if results and len(own) == 1 else None
            if write and (why_lost := self._lost_edits.get(symbol)) is None:
                why_lost = self._lost_edits[symbol] = why_edit_is_lost(symbol.tensors[0])
            found[symbol.name] = value, write and (why_lost or write)
        return found


def _write(results: list[Any], place: int, array: Array) -> Value:
    results[place] = array
    return Value(array)
