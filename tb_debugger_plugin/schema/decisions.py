"""The decision to stop. The server decides for the stock client, and the agent decides for itself."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from ..tensors import expressions
from ..tensors.dtypes import Array
from ..tensors.evaluation import evaluate, show, truth
from ..tensors.libraries import OperandInfo
from ..tensors.names import COMPUTED, Scope, UnknownName
from ..tensors.summary import Summary
from .catalog import DERIVED_KINDS, STEP_START, Catalog, first_call, short_name
from .control import LINE_STEPS, Breakpoint, Orders, Reason
from .moment import Moment, older_note
from .variables import AnyVariables

# A restarted program has its breakpoints before its tensors. It may take this many steps to list what they name.
STEPS_TO_LIST = 2
_STEPS_TO_EXAMINE = 20  # A loss scaler may skip nearly so many updates while it finds its scale.


class Measurable(Protocol):
    """What the decider needs of a tensor that has just been computed."""

    def is_finite(self) -> bool: ...
    def summary(self) -> Summary | None: ...


class Variables(Scope, Protocol):
    """The variables of the frame that a breakpoint is hit in."""

    def array(self, path: str) -> Array: ...
    def info(self, path: str) -> OperandInfo: ...


class OperandSource(Protocol):
    """The source of the values that conditions and log points read."""

    def variables(self) -> Variables | None:
        """Return the variables of the user's innermost frame, if the program's frames can be read."""

    def operand(self, name: str, back: int, now: Moment) -> tuple[Array, Moment]:
        """Return the latest value, or with `back` the one before it. Raise `NoValueYet` if there is none."""

    def info(self, name: str) -> OperandInfo: ...


class NoValueYet(ValueError):
    """The error for an operand that has not been computed since it was asked for, or has no previous value."""

    def __init__(self, name: str, back: int) -> None:
        super().__init__(f"{name} has no {'previous ' if back else ''}value yet")


@dataclass
class Decision:
    """What is to happen at one place. With a `reason`, the program stops."""

    reason: Reason | None = None
    text: str = ""
    record: bool = False
    is_hit: bool = False  # A breakpoint's condition held, whether or not that stops the program.
    logs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Hit:
    """One arrival at a breakpoint's place. Only one at a line comes with its `variables`."""

    place: str
    moment: Moment
    source: OperandSource
    variables: Variables | None = None


def _carry_over(hits: Counter[Breakpoint], points: Sequence[Breakpoint]) -> None:
    """Keep a count for just these breakpoints. One that takes another's place is that one, edited."""
    place = attrgetter("tensor", "file", "line", "action")
    gone = set(hits.copy()) - set(points)  # A copy, as another thread may be counting.
    counts = {place(point): hits.pop(point) for point in gone}
    for point in points:
        if point not in hits:
            hits[point] = counts.pop(place(point), 0)


class Decider:
    """One set of orders, indexed for the questions that are asked at every tensor."""

    def __init__(self, orders: Orders, catalog: Catalog, hits: Counter[Breakpoint], short_names: bool) -> None:
        # `hits` outlives the orders. With `short_names`, a tensor also answers to its short name.
        self.orders, self.plan, self.catalog = orders, orders.plan, catalog
        self._hits, self._short_names = hits, short_names
        self._targets = frozenset(self.plan.tensors)
        self._on_all = self.plan.condition is not None and not self._targets
        self._stops_at_breakpoints = self.plan.mode in ("step", "pause", "continue", *LINE_STEPS)
        active = [point for point in orders.breakpoints if self._is_active(point)]
        self._breakpoints: dict[str, list[Breakpoint]] = {}
        for point in active:
            if not point.file:
                self._breakpoints.setdefault(point.tensor, []).append(point)
        self.on_lines = tuple(point for point in active if point.file)
        self.follows_lines = bool(self.on_lines) or self.plan.mode in LINE_STEPS
        _carry_over(hits, orders.breakpoints)
        self._texts = {text for point in active for text in (point.condition, point.message) if text}
        stopping = [each for each in active if each.action == "break" and each.tensor and self._stops_at_breakpoints]
        self._certain = [point.tensor for point in stopping if not (point.condition or point.from_hit)]
        self.can_stop = bool(stopping or self._targets or self._on_all)
        self.is_idle = not (self._breakpoints or self._targets or self._on_all)
        self._parsed: dict[str, expressions.Expression] = {}  # Those that read no variable, wherever evaluated.
        self._parsed_at = -1
        self._operands: dict[str, int] = {}

    def _is_active(self, point: Breakpoint) -> bool:
        """Return whether a breakpoint must be met. One that the plan runs past still counts its hits.

        Run until NaN and the experiments count only for one that waits for its nth hit, as counting would take a graph
        out of XLA.
        """
        only_checks = self.plan.mode in ("until", "examine") and self.plan.condition is None
        return self.plan.mode != "detach" and (point.action != "break" or bool(point.from_hit) or not only_checks)

    def expects_stop(self, step: int) -> bool:
        """Return whether a stop is certain to come soon."""
        if self.plan.mode == "to_step":
            return step + 1 >= self.plan.step
        if self.plan.mode == "examine":  # Its own stop keeps no tensors ahead, so compiled code stays as it is.
            return step >= self.plan.step + _STEPS_TO_EXAMINE
        return self.plan.mode in ("step", "pause", "to_tensor") or any(map(self.catalog.resolve, self._certain))

    def wants(self, name: str) -> bool:
        if self._on_all or name in self.operands():
            return True
        return not self.is_idle and any(key in self._breakpoints or key in self._targets for key in self._keys(name))

    def operands(self) -> dict[str, int]:
        """Return the tensors that conditions and log points read, and how many values back."""
        if self._texts and self._parsed_at != self.catalog.version:
            self._parsed_at = self.catalog.version
            parsed = {text: each for text in self._texts if (each := self._parse(text))}
            self._parsed = {text: each for text, each in parsed.items() if len(each.tensors) == len(each.operands)}
            self._operands = dict(sorted(operand for each in parsed.values() for operand in each.tensors))
        return self._operands

    def at_step_start(self, moment: Moment, source: OperandSource) -> Decision:
        decision, step = self._check_breakpoints(STEP_START, moment, source), moment.step
        if self.plan.mode == "pause":
            decision.reason, decision.text = "pause", f"Paused at the start of step {step}"
        elif self.plan.mode == "step" or (self.plan.mode == "to_step" and step >= self.plan.step):
            decision.reason, decision.text = "step_start", f"Start of step {step}"
        elif self.plan.mode == "examine" and self.expects_stop(step):
            decision.reason, decision.text = "step_start", f"Start of step {step}, with no update to experiment on"
        return decision

    def at_evaluation_batch(self, moment: Moment) -> Decision:
        if self.plan.mode == "pause":
            return Decision("pause", f"Paused at the start of evaluation batch {moment.batch}")
        if self.plan.mode == "step":
            return Decision("step_start", f"Start of evaluation batch {moment.batch}")
        return Decision()

    def at_later_pass(self, moment: Moment) -> Decision:
        """Decide at a pass after a step's first, so that Pause need not wait for a step of many batches to end."""
        if self.plan.mode == "pause":
            return Decision("pause", f"Paused at the start of pass {moment.part} of step {moment.step}")
        return Decision()

    def at_tensor(self, name: str, moment: Moment, value: Measurable | None, source: OperandSource) -> Decision:
        decision = self._check_breakpoints(name, moment, source)
        targeted = bool(self._targets) and not self._targets.isdisjoint(self._keys(name))
        condition = self.plan.condition
        if self.plan.mode == "to_tensor" and targeted:
            decision.reason, decision.text = "reached", f"Reached {name}"
        elif condition and value and (targeted or (self._on_all and self.catalog.kind_of(name) not in DERIVED_KINDS)):
            summary = value.summary() if condition.is_statistic or not value.is_finite() else None
            if summary and (why := condition.explain(summary)):
                decision.reason, decision.text = "condition", f"{name}: {why}"
        return decision

    def at_line(
        self, points: Iterable[Breakpoint], moment: Moment, source: OperandSource, variables: Variables
    ) -> Decision:
        decision = Decision()
        for point in points:
            self._meet(point, _Hit(f"{os.path.basename(point.file)}:{point.line}", moment, source, variables), decision)
        return decision

    def _keys(self, name: str) -> set[str]:
        keys = {name, first_call(name)}
        return keys | set(map(short_name, keys)) if self._short_names and "/" in name else keys

    def _parse(self, text: str) -> expressions.Expression | None:
        try:
            return expressions.parse(text, self.catalog.resolve, AnyVariables())
        except ValueError:
            return None

    def _check_breakpoints(self, name: str, moment: Moment, source: OperandSource) -> Decision:
        decision = Decision()
        for key in self._keys(name) if self._breakpoints else ():
            for point in self._breakpoints.get(key, ()):
                self._meet(point, _Hit(name, moment, source), decision)
        return decision

    def _meet(self, point: Breakpoint, hit: _Hit, decision: Decision) -> None:
        try:
            self._check(point, hit, decision)
        except NoValueYet:
            return
        except ValueError as error:
            # As in an IDE, a broken condition stops: running past it would hide the mistake.
            problem = f"Cannot evaluate the {point.action} point at {hit.place}: {error}"
            decision.logs.append(problem)
            if point.action == "break" and self._stops_at_breakpoints:
                decision.reason, decision.text = "breakpoint", problem

    def _check(self, point: Breakpoint, hit: _Hit, decision: Decision) -> None:
        text = f"Breakpoint at {hit.place}"
        if point.condition:
            holds, note = self._evaluate(point.condition, hit)
            if not truth(holds):
                return
            text += f": {point.condition}{note}"
        self._hits[point] += 1
        decision.is_hit |= point.action == "break"
        if self._hits[point] < point.from_hit:
            return
        if point.action == "log":
            value, note = self._evaluate(point.message, hit)
            decision.logs.append(f"{point.message} = {show(value)}{note}")
        elif point.action == "watch":
            decision.record = True
        elif self._stops_at_breakpoints:
            decision.reason, decision.text = "breakpoint", text

    def _evaluate(self, text: str, hit: _Hit) -> tuple[Array, str]:
        """Return the value, and a remark in brackets if an operand is from an earlier moment."""
        self.operands()
        parsed, variables = None if hit.variables else self._parsed.get(text), hit.variables
        if parsed is None:
            variables = variables or hit.source.variables()
            try:
                parsed = expressions.parse(text, self.catalog.resolve, variables)
            except UnknownName:
                if hit.moment.step < STEPS_TO_LIST:
                    raise NoValueYet(text, 0) from None
                raise
        moments: dict[str, Moment] = {}

        def read(name: str, back: int) -> Array:
            if variables and name.startswith(COMPUTED):
                return variables.array(name.removeprefix(COMPUTED))
            array, computed_at = hit.source.operand(name, back, hit.moment)
            if not back:
                moments[name] = computed_at
            return array

        def info(name: str) -> OperandInfo:
            return variables.info(name[1:]) if variables and name.startswith(COMPUTED) else hit.source.info(name)

        value = evaluate(parsed, read, info, hit.moment.step)
        note = older_note(moments, hit.moment)
        return value, note and f" ({note})"
