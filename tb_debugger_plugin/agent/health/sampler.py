"""Measuring one step's layers and weights, for the rules and for the tab."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec import structs

from ...schema import messages
from ...schema.catalog import BEFORE_UPDATE, STEP_START, Line
from ...schema.control import Breakpoint
from ...schema.health import Finding, HealthSample, LayerHealth, Rule, WeightHealth
from ...schema.moment import Moment
from ...tensors.limits import MIB
from ..contract import JudgesSamples, TalksToRanks
from ..program import Program
from ..values import State, Value
from .data import DataRules
from .history import History
from .judging import Judge
from .ranks import RankComparison
from .schedule import Schedule
from .training_loop import LoopRules

_SATURATED = 0.99
_SIGMOID_RANGE = (1 - _SATURATED) / 2, (1 + _SATURATED) / 2
_COPIED_BYTES = 4096 * MIB  # While the view is open, this much of the weights is copied whole to measure updates.
_COPIED_ELEMENTS = 1 << 14  # Otherwise about so many of each weight are, which gives an estimate.
_FEWEST_STEPS_WHILE_DRIFTING = 4
_SAMPLE_LOST = "Health has lost samples, and so may have missed findings: {}."


class _Before(NamedTuple):
    """A weight as the sampled step began. The copy may have only some of its elements."""

    state: State
    shape: tuple[int, ...]
    norm: float
    copy: Value


class HealthSampler:
    """The agent's `contract.HealthEvents`, which gathers one sample at a time."""

    def __init__(self, program: Program) -> None:
        self.is_sampling = False
        self.is_thorough = False  # Every step is sampled.
        self.is_first = True  # No sample has been finished, so the layers' lines may not be known yet.
        self.schedule, self.history = Schedule(), History()
        self._program, self._publisher = program, program.publisher
        self._loop = loop = LoopRules(program)
        self._judge = Judge(program.findings, program.publisher.catalog, loop.unchanged)
        self.looked, self.weights_placed = program.findings.looked, loop.unchanged.place
        self.schedule_seen, self.passes_discarded = loop.rates.schedule_seen, loop.gradients.passes_discarded
        self.loss_seen = loop.gradients.loss_seen
        self._ranks = RankComparison(program.findings, program.publisher.catalog)
        self.data = DataRules(program)
        self._is_viewed = False
        self._cost, self._step = 0.0, 0
        self._optimized: set[str] = set()
        self._graded: set[str] = set()  # These weights have had a gradient in some sample.
        self._clear()

    def _clear(self) -> None:
        self._weights: dict[str, _Before] = {}
        self._weighted: set[str] = set()  # These layers have weights of their own.
        self._gradients: dict[str, float] = {}
        self._computed: dict[str, Value] = {}
        self._updated: set[str] = set()
        self._inputs: dict[str, float] = {}
        self._outputs: dict[str, LayerHealth] = {}
        self._activations: dict[str, LayerHealth] = {}  # Each lacks the scale, which the layer's output gives.
        self._trailing: list[str] = []  # The layers from the latest one with weights on.
        self._last_layers: set[str] = set()
        self._symptoms: list[Finding] = []
        self._is_skipped = False
        self._has_failed = False  # Some of the sample is missing, so it would show symptoms that the run has not.
        self._part = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with self._program.error_boundary.attempt("take a sample for Health") as attempt:
            yield
        if attempt.failure:
            self._has_failed = self.is_sampling
            if "health" not in self._program.findings.gaps:
                self._program.findings.add_gap("health", _SAMPLE_LOST.format(attempt.failure))

    @contextmanager
    def _costing(self) -> Iterator[None]:
        """Time a measurement, under the lock: replicas and a graph's taps report from threads of their own."""
        with self._program.lock, self.measuring():
            started = time.monotonic()
            try:
                yield
            finally:
                self._cost += time.monotonic() - started

    def begin(self, step: int, is_viewed: bool, is_armed: bool) -> None:
        self.is_sampling = self.schedule.takes(step, is_viewed, is_armed)
        if self.is_sampling:
            self._cost, self._step, self._is_viewed = 0.0, step, is_viewed
            with self._costing():
                self._loop.sample_began()
                state = list(self._program.state())
                if any("plateau_count" in item.name for item in state):  # Optax's `reduce_on_plateau` keeps it.
                    self._loop.rates.schedule_seen(None, follows_loss=True)
                weights = [item for item in state if item.kind == "weight"]
                self._weights = dict(self._before(item for item in weights if item.trained))
                self._weighted = {each.layer for each in weights}

    def _before(self, weights: Iterable[State]) -> Iterator[tuple[str, _Before]]:
        room = _COPIED_BYTES if self._is_viewed else 0
        for item in weights:
            value = item.read()
            if not math.prod(value.shape):  # FSDP has given all of this weight to other ranks.
                continue
            room -= value.nbytes
            copy = (value if room >= 0 else _thinned(value)).snapshot()
            yield item.name, _Before(item, value.shape, value.norm(), copy)

    def pass_began(self) -> None:
        self._part += 1

    def model_called(self) -> None:
        self._last_layers.update(self._trailing)
        self._trailing = []

    def output(self, name: str, value: Value) -> None:
        catalog, size = self._publisher.catalog, math.prod(value.shape)
        if name in self._outputs or name in self._inputs or not size or value.dtype == "string":
            return
        with self._costing():
            if catalog.kind_of(name) == "input":
                self.data.input(name, value)
                self._inputs |= {name: scale_of(value)} if "float" in value.dtype else {}
                return
            if self._is_viewed and (summary := value.summary()):
                self._publisher.record_summary(name, Moment(self._step, part=self._part), value, summary)
                scale = math.nan if summary.nan or summary.inf else summary.rms or 0.0
                self._outputs[name] = LayerHealth(name, scale, summary.zero / size)
            else:
                self._outputs[name] = LayerHealth(name, scale_of(value))
            self._trailing = [name] if _layer_of(name) in self._weighted else [*self._trailing, name]

    def activation(self, kind: str, layers: Sequence[str], value: Value) -> None:
        if kind not in ("relu", "tanh"):
            with self._costing():
                self.data.scores(kind, value)
            if kind != "sigmoid":
                return
        name = next((each for each in layers if _layer_of(each) in self._weighted), layers[0] if layers else None)
        shape, size = value.shape, math.prod(value.shape)
        if name is None or name in self._activations or len(shape) < 2 or not size:
            return
        with self._costing():
            info, is_relu = self._publisher.known(name), kind == "relu"
            axis = 1 if is_relu and info and info.layout == "channels_first" else len(shape) - 1
            zeros = 1 - value.share_outside(0, 0) if is_relu and self._publisher.is_connected else None
            if is_relu:
                stuck = value.share_of_silent_units(axis)
            else:
                low, high = _SIGMOID_RANGE if kind == "sigmoid" else (-_SATURATED, _SATURATED)
                stuck = value.share_outside(low, high)
            self._activations[name] = LayerHealth(name, math.nan, zeros, kind, stuck, size // shape[axis])

    def updating(
        self, weights: Iterable[str], gradients: Mapping[str, Value], scale: Callable[[], float] | None
    ) -> None:
        with self._costing():
            self._updated.update(weights)
            self._optimized |= self._updated
            self._loop.update_began()
            factor = scale() if scale else 1.0
            for name, value in gradients.items():
                self._gradient(name.removesuffix(".grad"), value, factor)
        self._is_skipped |= bool(scale) and not all(map(math.isfinite, list(self._gradients.values())))

    def computed(self, weight: str, gradient: Value) -> None:
        """Note a gradient, which counts only if no optimizer is given one for that weight."""
        if weight in self._weights and weight not in self._gradients:
            self._computed.setdefault(weight, gradient)

    def _gradient(self, weight: str, value: Value, scale: float) -> None:
        if weight in self._weights and weight not in self._gradients:
            self._gradients[weight] = value.norm() / scale

    def update_skipped(self) -> None:
        """Leave the weights out of this sample, and the sample out of the history, since the step was no usual one."""
        self._is_skipped = self.is_sampling
        self._program.program_step.update_skipped()

    def finish(self) -> None:
        """Judge and publish the sample, now that its step is over."""
        with self._costing():
            for weight, gradient in list(self._computed.items()):
                self._gradient(weight, gradient, 1.0)
            self.model_called()
            for adapter in JudgesSamples.among(self._program.adapters):
                adapter.sample_ended(self._updated)
            if not self._has_failed:
                self._judge_sample()
        self._clear()
        self.is_sampling = self.is_first = False
        self.schedule.sampled(self._cost, self._program.timeline.latest)
        if self.is_thorough:
            self.schedule.due_step = 0
        if self._loop.rates.due_step is not None:
            self.schedule.hurry(self._loop.rates.due_step)
        if self._judge.is_unsure:
            self.schedule.hurry(self._step + 1)
        elif math.isfinite(steps := self.history.steps_to_double(is_followed=self.schedule.is_extra)):
            self.schedule.hurry(self._step + max(_FEWEST_STEPS_WHILE_DRIFTING, round(steps / 2)))

    def _judge_sample(self) -> None:
        has_gradients = self._gradients or (
            self._updated and self._loop.unchanged.placements
        )  # Else an engine has them.
        weights = [*map(self._weight, self._weights)] if has_gradients and not self._is_skipped else []
        sample = HealthSample(self._step, tuple(map(self._layer, self._outputs.values())), tuple(weights))
        self._graded.update(self._gradients)
        self._publish(sample)
        if not self._is_skipped:
            self.history.add(sample, self._inputs)
        self.data.sample_ended(sample, {name: (each.shape, each.copy) for name, each in self._weights.items()})
        for each in weights:
            self._judge.note_weight(each.name, each.norm, has_moved=bool(each.update_norm))
        narrow = {name for name, each in self._weights.items() if each.copy.dtype in ("bfloat16", "float16")}
        self._judge.add(sample, [*self._symptoms, *self._loop.symptoms(sample, narrow, self._sides, self._is_viewed)])
        if self._program.job and self.schedule.is_fixed:
            self._ranks.add(sample)
            self._compare_ranks()
        self._program.findings.flush()

    def _sides(self, name: str) -> tuple[Value, Value]:
        state, shape, _, copy = self._weights[name]
        return _thinned(copy) if copy.shape == shape else copy, _thinned(state.read())

    def _publish(self, sample: HealthSample) -> None:
        self._publisher.flush()
        if self._publisher.connection and (rows := len(sample.layers) + len(sample.weights)):
            self._publisher.connection.offer(messages.Sampled(sample), 300 * rows)

    def _layer(self, layer: LayerHealth) -> LayerHealth:
        """Add a layer's activation to it, unless that is a model's last tanh or sigmoid, which is meant to saturate."""
        found = self._activations.get(layer.name)
        if found is None or (found.activation != "relu" and layer.name in self._last_layers):
            return layer
        zeros = layer.zeros if found.zeros is None or not math.isfinite(layer.scale) else found.zeros
        return structs.replace(found, scale=layer.scale, zeros=zeros)

    def _weight(self, name: str) -> WeightHealth:
        state, shape, norm, copy = self._weights[name]
        size, is_optimized, update = math.prod(shape), name in self._optimized, None
        if name in self._updated or not is_optimized:  # Otherwise its optimizer runs in other steps.
            now = state.read()
            update = (now if copy.shape == shape else _thinned(now)).norm(minus=copy)
            if copy.shape != shape:  # An update may miss the copied elements, and still shows in the whole norm.
                update = update * math.sqrt(size / math.prod(copy.shape)) or abs(now.norm() - norm)
        return WeightHealth(name, state.layer, len(shape), size, norm, self._gradients.get(name), update, is_optimized)

    def _compare_ranks(self) -> None:
        if job := self._program.job:
            adapters = TalksToRanks.among(self._program.adapters)
            self._ranks.compare(job.rank, lambda own: next(filter(None, (each.exchange(own) for each in adapters)), {}))

    def trains_for_first_time(self, gradients: Iterable[str]) -> bool:
        """Return whether one of these, or of the state's gradients, is of a weight that has had none until now."""
        state = {item.name: item for item in self._program.state()}
        graded = {*gradients, *(name for name, item in state.items() if item.kind == "weight_gradient")}
        weights = (state.get(name.removesuffix(".grad")) for name in graded)
        with self.measuring():
            return any(
                each
                and each.name not in self._graded
                and self._loop.unchanged.is_untrained(each.name, each.read().norm())
                for each in weights
            )
        return False

    def program_ended(self) -> None:
        """Look once more at what needs no other step, since the latest sample may be long ago."""
        self._judge.program_ended()
        unchanged = self._judge.unchanged
        with self.measuring():
            for item in self._program.state() if unchanged else ():
                if item.name in unchanged:
                    self._judge.note_weight(item.name, item.read().norm())
            self._compare_ranks()
            self.data.program_ended()

    def find(self, rule: Rule, step: int, text: str, line: Line | None) -> None:
        if (finding := _finding(rule, step, text, line)).key not in self._program.findings.standing:
            self._program.findings.add(finding)
            self._program.findings.flush()

    def withdraw(self, rule: Rule) -> None:
        self._program.findings.withdraw(_finding(rule, self._step, "", None).key)
        self._program.findings.flush()

    def symptom(self, rule: Rule, text: str, line: Line | None, remedy: str = "") -> None:
        self._symptoms.append(structs.replace(_finding(rule, self._step, text, line), remedy=remedy))

    def check_broadcast(self, op: str, shapes: Sequence[Sequence[int | None]], step: int, line: Line | None) -> None:
        """Find a loss that broadcasts a column of predictions against a row of targets. None is an unknown size."""
        column, row = sorted(shapes, key=len, reverse=True)
        if (len(column), len(row)) != (2, 1) or column[1] != 1:
            return
        sizes = {column[0], row[0]} - {None}
        if len(sizes) <= 1 and 1 not in sizes:
            n = row[0] or column[0] or "N"
            text = f"{op} broadcasts ({n}, 1) against ({n},) into ({n}, {n}): each prediction meets every target."
            self.find("broadcast_loss", step, text, line)


def scale_of(value: Value) -> float:
    """Return the root mean square."""
    return value.norm() / math.sqrt(math.prod(value.shape) or 1)


def _finding(rule: Rule, step: int, text: str, line: Line | None) -> Finding:
    places = {"broadcast_loss": "loss", "double_softmax": "loss", "stale_gradients": BEFORE_UPDATE}
    tensor = places.get(rule, STEP_START)
    return Finding(rule, tensor, text, step, line, Breakpoint(tensor))


def _layer_of(name: str) -> str:
    """Return `fc` for its second call, `fc@2`."""
    return name.partition("@")[0]


def _thinned(value: Value) -> Value:
    """Return a part of a weight with some of every row, since an update of an embedding touches only a few rows."""
    shape = value.shape
    if len(shape) < 2 or (size := math.prod(shape)) <= _COPIED_ELEMENTS:
        return value
    axis = max(range(1, len(shape)), key=shape.__getitem__)
    return value.every(math.ceil(size / _COPIED_ELEMENTS), axis)
