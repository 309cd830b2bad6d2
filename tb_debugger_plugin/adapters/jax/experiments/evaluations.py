"""Evaluation calls, made again from the state and the batch of the call that is being checked."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import jax
import numpy as np

from ..analysis.function import TracedFunction
from ..analysis.roles import Hints
from ..origins.reruns import RecordedCall
from ..paths import Signature, numbered
from ..running.call import Call
from ..values import is_key
from .forward import ends_of


class Evaluations:
    """The program's latest jitted evaluation, of which only the scalars are kept, and those that a library offers."""

    def __init__(self) -> None:
        # Each is given the function that trains, and returns the jaxprs of its models in evaluation mode.
        self.offers: list[Callable[[TracedFunction], Iterator[Any]]] = []
        self._latest: Callable[[], TracedFunction | None] = lambda: None
        self._scalars: dict[int, Any] = {}

    def note(self, call: Call) -> None:
        self._latest = weakref.ref(call.function)
        self._scalars = {place: call.arguments[place] for place in call.function.scalars}

    def calls(self, trained: RecordedCall) -> Iterator[Call]:
        found: list[tuple[TracedFunction, dict[int, Any]]] = []
        for jaxpr in (each for offer in self.offers for each in offer(trained.call.function)):
            function = TracedFunction("model", jaxpr, Signature(numbered("argument", len(jaxpr.in_avals)), ()), None)
            function.classify(Hints(), lambda *_: "")
            found.append((function, {}))
        if latest := self._latest():
            found.append((latest, {at: each for at, each in self._scalars.items() if not _is_donated(each)}))
        for function, scalars in found:
            arguments = [scalars.get(at, each) for at, each in enumerate(_namesakes(function, trained))]
            # One that takes other weights than these is of another model.
            if ends_of(function) and all(arguments[place] is not None for place in function.weight_places):
                rows, kinds = trained.rows(trained.size), function.jaxpr.in_avals
                pairs = zip(arguments, kinds, strict=True)
                yield Call(function, [_resized(rows, kind) if each is None else each for each, kind in pairs], list)


def _is_donated(argument: Any) -> bool:
    return isinstance(argument, jax.Array) and argument.is_deleted()


def _namesakes(function: TracedFunction, trained: RecordedCall) -> Iterator[Any]:
    """Return for each argument the trained call's array of its type whose path ends most like its own, if any."""
    call = trained.call
    roles = call.function.roles
    by_type = defaultdict(list)
    for slot in (*trained.slots, *(each for each in roles.state if each.kind != "optimizer"), *roles.data):
        if (kind := call.function.jaxpr.in_avals[slot.place]).shape or slot.kind == "weight":
            by_type[kind.shape, kind.dtype].append((slot.name, call.arguments[slot.place]))
    for kind, name in zip(function.jaxpr.in_avals, function.roles.arguments.names, strict=True):
        alike = [(_shared_end(name, other), array) for other, array in by_type[kind.shape, kind.dtype]]
        yield max(alike, key=operator.itemgetter(0))[1] if alike else None


def _shared_end(path: str, other: str) -> int:
    return sum(takewhile(bool, map(operator.eq, path.split("/")[::-1], other.split("/")[::-1])))


def _resized(rows: Sequence[Any], kind: Any) -> Any:
    """Return an array of this type, which is filled with the batch's numbers where they fit, and else with zeros."""
    if is_key(kind.dtype):
        data = jax.eval_shape(jax.random.key_data, kind)
        return jax.random.wrap_key_data(np.zeros(data.shape, data.dtype), dtype=kind.dtype)
    alike = (each for each in rows if (each.dtype, each.ndim) == (kind.dtype, kind.ndim))
    return np.resize(next(alike, np.zeros(1, kind.dtype)), kind.shape)
