"""Evaluation calls, made again from the state and the batch of the call that is being checked."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import numpy as np

from ....agent.contract import Agent
from ....agent.stacks import user_stack
from ....schema.catalog import Line
from ...common.evaluations import comes_often
from ...common.identity import IdentityMap
from .. import private
from ..analysis.function import TracedFunction
from ..analysis.roles import Hints
from ..origins.reruns import RecordedCall
from ..paths import Signature, numbered
from ..running.call import Call
from ..values import is_key
from .forward import ends_of, library_of
from .watching import JaxprPass

_MOST_FUNCTIONS = 3
_MODAL = re.compile(r"\b(nnx|equinox)\b")  # Their layers are put into evaluation mode. Any other is passed a flag.


class _Called(NamedTuple):
    """The latest call of a function. Of its arguments only the scalars are kept, such as flags and rates."""

    step: int
    stack: tuple[Line, ...]
    scalars: dict[int, Any]
    is_often: bool


class Evaluations:
    """The program's own jitted evaluations, and those that a library offers."""

    def __init__(self, agent: Agent) -> None:
        # Each is given the function that trains, and returns the jaxprs of its models in evaluation mode.
        self.offers: list[Callable[[TracedFunction], Iterator[Any]]] = []
        self._agent = agent
        self._called: IdentityMap[_Called] = IdentityMap()

    def note(self, call: Call) -> None:
        step, last = self._agent.moment.step, self._called.get(call.function)
        is_often = last is not None and (last.is_often or comes_often(step, last.step))
        scalars = {place: call.arguments[place] for place in call.function.scalars}
        self._called[call.function] = _Called(step, user_stack(), scalars, is_often)

    def passes(self, trained: RecordedCall) -> Iterator[JaxprPass]:
        for jaxpr in (each for offer in self.offers for each in offer(trained.call.function)):
            signature = Signature(numbered("argument", len(jaxpr.in_avals)), ())
            function = TracedFunction("model", jaxpr, signature, private.JitOptions())
            function.classify(Hints(), lambda *_: "")
            if forward := self._rebuilt(function, trained, {}):
                yield forward
        latest = sorted(self._called.items(), key=lambda each: (each[1].is_often, -each[1].step))
        for function, called in latest[:_MOST_FUNCTIONS]:
            may_train = called.is_often or called.step == self._agent.moment.step
            forward = self._rebuilt(function, trained, called.scalars, called.stack)
            if forward and not (may_train and forward.dropouts):
                if forward.dropouts and all(_MODAL.search(library_of(each)) for each in forward.dropouts.values()):
                    forward.left_in_training_at = next(iter(called.stack), None)
                yield forward

    def _rebuilt(
        self, function: TracedFunction, trained: RecordedCall, scalars: dict[int, Any], stack: tuple[Line, ...] = ()
    ) -> JaxprPass | None:
        """Return None if it takes other weights than the trained call has."""
        arguments = [scalars.get(place, each) for place, each in enumerate(_namesakes(function, trained))]
        if not (arguments and ends_of(function)):
            return None
        rows, kinds = trained.rows(trained.size), function.jaxpr.in_avals
        filled = [_resized(rows, kind) if _is_gone(each) else each for each, kind in zip(arguments, kinds, strict=True)]
        call = Call(function, filled, list)
        call.stack = stack
        forward = JaxprPass(RecordedCall(call, self._agent.moment, 0))
        weights = (each for each, source in zip(arguments, forward.sources, strict=True) if source == "weight")
        return None if any(each is None for each in weights) else forward


def _is_gone(argument: Any) -> bool:
    return argument is None or (isinstance(argument, jax.Array) and argument.is_deleted())


def _namesakes(function: TracedFunction, trained: RecordedCall) -> Iterator[Any]:
    """Return for each argument the trained call's array of its type whose path ends most like its own, if any does."""
    call = trained.call
    roles = call.function.roles
    by_type = defaultdict(list)
    for slot in (each for each in (*roles.state, *roles.data) if each.kind != "optimizer"):
        kind = call.function.jaxpr.in_avals[slot.place]
        by_type[kind.shape, kind.dtype].append((slot.name, call.arguments[slot.place]))
    for kind, name in zip(function.jaxpr.in_avals, function.roles.arguments.names, strict=True):
        alike = [(_shared_end(name, other), array) for other, array in by_type[kind.shape, kind.dtype]]
        shared, array = max(alike, key=operator.itemgetter(0), default=(0, None))
        yield array if shared else None


def _shared_end(path: str, other: str) -> int:
    return sum(takewhile(bool, map(operator.eq, path.split("/")[::-1], other.split("/")[::-1])))


def _resized(rows: Sequence[Any], kind: Any) -> Any:
    """Return an array of this type, which is filled with the batch's numbers where they fit, and else with zeros."""
    if is_key(kind.dtype):
        data = jax.eval_shape(jax.random.key_data, kind)
        return jax.random.wrap_key_data(np.zeros(data.shape, data.dtype), dtype=kind.dtype)
    alike = (each for each in rows if (each.dtype, each.ndim) == (kind.dtype, kind.ndim))
    nearest = min(alike, key=lambda each: each.shape[1:] != kind.shape[1:], default=np.zeros(1, kind.dtype))
    return np.resize(nearest, kind.shape)
