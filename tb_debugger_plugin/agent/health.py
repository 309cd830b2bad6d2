"""This measures a step for the Health view, seldom enough that it costs a few percent."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..schema import messages
from ..schema.catalog import STEP_START, Line
from ..schema.control import Breakpoint
from ..schema.health import Finding, HealthSample, LayerHealth, Rule, WeightHealth
from ..schema.moment import Moment
from ..tensors.limits import MIB
from ..tensors.summary import Summary
from .uplink.publisher import Publisher
from .values import State, Value

_COST_SHARE = 0.02
_FIRST_IN_A_ROW = 4  # Enough for a rule to fire, so that findings come at once.
_SHORTEST_GAP_SECONDS = 0.1
_SATURATED = 0.99
_COPIED_BYTES = 4096 * MIB  # This much of the weights is copied, to measure their updates.
_NOT_ALL_COPIED = "The weights are too large to copy them all, so Health shows the updates of only the first ones."


class _Before(NamedTuple):
    """This is a weight as the sampled step began."""

    state: State
    rank: int
    norm: float
    copy: Value | None


class HealthSampler:
    """It gathers one sample at a time, and implements `contract.HealthEvents`."""

    def __init__(self, publisher: Publisher) -> None:
        self.is_sampling = False
        self._publisher = publisher
        self._taken = 0
        self._due = self._cost = 0.0
        self._step = 0
        self._optimized: set[str] = set()
        self._clear()

    def _clear(self) -> None:
        self._weights: dict[str, _Before] = {}
        self._weighted: set[str] = set()
        self._gradients: dict[str, float] = {}
        self._computed: dict[str, Value] = {}
        self._updated: set[str] = set()
        self._outputs: dict[str, Summary] = {}
        self._stuck: dict[str, tuple[str, float]] = {}
        self._trailing: list[str] = []  # The layers from the latest one with weights on.
        self._owners: dict[Hashable, str] = {}
        self._activations: dict[Hashable, tuple[str, str | None]] = {}
        self._overflowed = False
        self._part = 0

    @contextmanager
    def costing(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._cost += time.monotonic() - started

    def begin(self, wanted: bool, step: int, state: Iterable[State]) -> None:
        self._taken *= wanted
        self.is_sampling = wanted and (self._taken < _FIRST_IN_A_ROW or time.monotonic() >= self._due)
        if self.is_sampling:
            self._cost, self._step = 0.0, step
            with self.costing():
                self._weights = dict(self._before(item for item in state if item.trained))
                self._weighted = {each.state.layer for each in self._weights.values()}

    def _before(self, weights: Iterable[State]) -> Iterator[tuple[str, _Before]]:
        room = _COPIED_BYTES
        for item in weights:
            value = item.read()
            room -= value.nbytes
            yield item.name, _Before(item, len(value.shape), value.norm(), value.snapshot() if room >= 0 else None)
        self._publisher.notice("weights", _NOT_ALL_COPIED if room < 0 else "")

    def pass_began(self) -> None:
        self._owners, self._activations, self._part = {}, {}, self._part + 1

    def model_called(self) -> None:
        """A model's last tanh or sigmoid is meant to saturate."""
        for name in self._trailing:
            if self._stuck.get(name, ("relu",))[0] != "relu":
                del self._stuck[name]
        self._trailing = []

    def output(self, name: str, key: Hashable, value: Value) -> None:
        with self.costing():
            if name in self._outputs or (summary := value.summary()) is None:
                return
            self._outputs[name] = summary
            self._publisher.record_summary(name, Moment(self._step, part=self._part), value, summary)
            self._trailing = [name] if name in self._weighted else [*self._trailing, name]
            self._owners.setdefault(key, name)
            if activation := self._activations.pop(key, None):
                self._stuck.pop(activation[1] or "", None)
                self._measure(name, activation[0], value)

    def activation(self, kind: str, input_key: Hashable, output_key: Hashable, value: Value) -> None:
        """An activation op counts for the layer that returns its output, else for the one that gave its input."""
        with self.costing():
            before = self._owners.get(input_key)
            before = None if before in self._stuck else before
            self._activations[output_key] = kind, before
            if before:
                self._measure(before, kind, value)

    def _measure(self, name: str, kind: str, value: Value) -> None:
        shape = value.shape
        if len(shape) < 2 or not math.prod(shape):
            return
        if kind == "relu":
            info = self._publisher.catalog.tensors.get(name)
            share = value.share_of_silent_units(1 if info and info.layout == "channels_first" else len(shape) - 1)
        elif kind == "sigmoid":
            share = value.share_outside((1 - _SATURATED) / 2, (1 + _SATURATED) / 2)
        else:
            share = value.share_outside(-_SATURATED, _SATURATED)
        self._stuck[name] = kind, share

    def updating(self, weights: Iterable[str], gradients: dict[str, Value], scale: Callable[[], float] | None) -> None:
        self._updated.update(weights)
        self._optimized |= self._updated
        factor = scale() if scale else 1.0
        for name, value in gradients.items():
            self._gradient(name.removesuffix(".grad"), value, factor)
        self._overflowed |= bool(scale) and not all(map(math.isfinite, self._gradients.values()))

    def computed(self, weight: str, gradient: Value) -> None:
        """It counts only if no optimizer is given one for that weight."""
        if weight in self._weights and weight not in self._gradients:
            self._computed.setdefault(weight, gradient)

    def _gradient(self, weight: str, value: Value, scale: float) -> None:
        with self.costing():
            if weight in self._weights and weight not in self._gradients:
                self._gradients[weight] = value.norm() / scale

    def scaler_overflowed(self) -> None:
        """The step was skipped on purpose, so it says nothing about the weights."""
        self._overflowed = self.is_sampling

    def finish(self) -> None:
        for weight, gradient in self._computed.items():
            self._gradient(weight, gradient, 1.0)
        with self.costing():
            self.model_called()
            layers = [LayerHealth(name, out, *self._stuck.get(name, ("", None))) for name, out in self._outputs.items()]
            weights = [] if self._overflowed or not self._gradients else [*map(self._weight, self._weights)]
            sample = HealthSample(self._step, tuple(layers), tuple(weights))
            self._publisher.flush()
            if self._publisher.connection and (layers or weights):
                self._publisher.connection.offer(messages.Sampled(sample), 300 * (len(layers) + len(weights)))
            self._clear()
        self.is_sampling, self._taken = False, self._taken + 1
        self._due = time.monotonic() + max(_SHORTEST_GAP_SECONDS, self._cost / _COST_SHARE)

    def _weight(self, name: str) -> WeightHealth:
        state, rank, norm, copy = self._weights[name]
        rests = name in self._optimized and name not in self._updated  # Its optimizer runs in other steps.
        update = None if rests or copy is None else state.read().norm(minus=copy)
        return WeightHealth(name, state.layer, rank, norm, self._gradients.get(name), update)

    def find(self, rule: Rule, step: int, text: str, line: Line | None) -> None:
        """For the faults that an adapter sees for itself."""
        tensor = "loss" if rule == "broadcast_loss" else STEP_START
        self._publisher.find(Finding(rule, tensor, text, step, line, Breakpoint(tensor)))

    def check_broadcast(self, op: str, shapes: Sequence[Sequence[int | None]], step: int, line: Line | None) -> None:
        """For an op between a prediction and a target, outside any model. None is an unknown size."""
        column, row = sorted(shapes, key=len, reverse=True)
        if (len(column), len(row)) != (2, 1) or column[1] != 1:
            return
        sizes = {column[0], row[0]} - {None}
        if len(sizes) <= 1 and 1 not in sizes:
            n = row[0] or column[0] or "N"
            text = f"{op} broadcasts ({n}, 1) against ({n},) into ({n}, {n}): each prediction meets every target."
            self.find("broadcast_loss", step, text, line)
