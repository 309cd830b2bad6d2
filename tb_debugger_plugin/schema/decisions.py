"""This decides whether to stop. The server decides for the stock client, and the agent decides for itself."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from ..tensors import expressions
from ..tensors.dtypes import Array
from ..tensors.evaluation import evaluate, show, truth
from ..tensors.summary import Summary
from .catalog import STEP_START, Catalog, first_call, short_name
from .control import Breakpoint, Orders, Reason
from .moment import Moment, older_note

# A restarted program has its breakpoints before its tensors. It may take this many steps to list what they name.
STEPS_TO_LIST = 2


class Measurable(Protocol):
    """The decider needs this much of a tensor that has just been computed."""

    def is_finite(self) -> bool: ...
    def summary(self) -> Summary | None: ...


class OperandSource(Protocol):
    """It gives conditions and log points their values."""

    def operand(self, name: str, back: int) -> tuple[Array, Moment]:
        """Gives the latest value, or with `back` the one before it. Raises `NoValueYet` if there is none."""


class NoValueYet(ValueError):
    """An operand has not been computed since it was asked for, or has no previous value."""

    def __init__(self, name: str, back: int) -> None:
        super().__init__(f"{name} has no {'previous ' if back else ''}value yet")


@dataclass
class Verdict:
    """A verdict says what is to happen at one place. With a `reason`, the program stops."""

    reason: Reason | None = None
    text: str = ""
    record: bool = False
    is_hit: bool = False  # A breakpoint's condition held, whether or not that stops the program.
    logs: list[str] = field(default_factory=list)


class Decider:
    """A decider indexes one set of orders for the questions that are asked at every tensor."""

    def __init__(self, orders: Orders, catalog: Catalog, hits: Counter[Breakpoint], short_names: bool) -> None:
        """`hits` outlives the orders. With `short_names`, a tensor also answers to its short name."""
        self.orders, self.plan, self.catalog = orders, orders.plan, catalog
        self._hits, self._short_names = hits, short_names
        self._targets = frozenset(self.plan.tensors)
        self._on_all = self.plan.condition is not None and not self._targets
        self._stops_at_breakpoints = self.plan.mode in ("step", "pause", "continue")
        active = [point for point in orders.breakpoints if self._is_active(point)]
        self._breakpoints: dict[str, list[Breakpoint]] = {}
        for point in active:
            self._breakpoints.setdefault(point.tensor, []).append(point)
        for gone in set(hits.copy()) - set(orders.breakpoints):  # A copy, as another thread may be counting.
            del hits[gone]
        self._texts = {text for point in active for text in (point.condition, point.message) if text}
        stopping = [point for point in active if point.action == "break" and self._stops_at_breakpoints]
        self._certain = [point.tensor for point in stopping if not (point.condition or point.from_hit)]
        self.can_stop = bool(stopping or self._targets or self._on_all)
        self.is_idle = not (self._breakpoints or self._targets or self._on_all)
        self._parsed: dict[str, expressions.Expression | str] = {}
        self._parsed_at = -1
        self._operands: dict[str, int] = {}

    def _is_active(self, point: Breakpoint) -> bool:
        """A breakpoint that the plan runs past still counts its hits.

        Run until NaN counts only for one that waits for its nth hit, as counting would take a graph out of XLA.
        """
        is_until_nan = self.plan.mode == "until" and self.plan.condition is None
        return self.plan.mode != "detach" and (point.action != "break" or bool(point.from_hit) or not is_until_nan)

    def expects_stop(self, step: int) -> bool:
        """Says whether a stop is certain to come soon."""
        if self.plan.mode == "to_step":
            return step + 1 >= self.plan.step
        return self.plan.mode in ("step", "pause", "to_tensor") or any(map(self.catalog.resolve, self._certain))

    def wants(self, name: str) -> bool:
        if self._on_all or name in self.operands():
            return True
        return not self.is_idle and any(key in self._breakpoints or key in self._targets for key in self._keys(name))

    def operands(self) -> dict[str, int]:
        """Gives the tensors that conditions and log points read, and how many values back."""
        if self._texts and self._parsed_at != self.catalog.version:
            self._parsed_at = self.catalog.version
            self._parsed = {text: self._parse(text) for text in self._texts}
            parsed = [each for each in self._parsed.values() if not isinstance(each, str)]
            self._operands = dict(sorted(operand for each in parsed for operand in each.operands))
        return self._operands

    def at_step_start(self, moment: Moment, source: OperandSource) -> Verdict:
        verdict, step = self._check_breakpoints(STEP_START, moment, source), moment.step
        if self.plan.mode == "pause":
            verdict.reason, verdict.text = "pause", f"Paused at the start of step {step}"
        elif self.plan.mode == "step" or (self.plan.mode == "to_step" and step >= self.plan.step):
            verdict.reason, verdict.text = "step_start", f"Start of step {step}"
        return verdict

    def at_evaluation_batch(self, moment: Moment) -> Verdict:
        if self.plan.mode == "pause":
            return Verdict("pause", f"Paused at the start of evaluation batch {moment.batch}")
        if self.plan.mode == "step":
            return Verdict("step_start", f"Start of evaluation batch {moment.batch}")
        return Verdict()

    def at_later_pass(self, moment: Moment) -> Verdict:
        """Pause need not wait for the end of a step that accumulates many batches."""
        if self.plan.mode == "pause":
            return Verdict("pause", f"Paused at the start of pass {moment.part} of step {moment.step}")
        return Verdict()

    def at_tensor(self, name: str, moment: Moment, value: Measurable | None, source: OperandSource) -> Verdict:
        verdict = self._check_breakpoints(name, moment, source)
        targeted = bool(self._targets) and not self._targets.isdisjoint(self._keys(name))
        condition = self.plan.condition
        if self.plan.mode == "to_tensor" and targeted:
            verdict.reason, verdict.text = "reached", f"Reached {name}"
        elif condition and value and (targeted or self._on_all):
            summary = value.summary() if condition.is_statistic or not value.is_finite() else None
            if summary and (why := condition.explain(summary)):
                verdict.reason, verdict.text = "condition", f"{name}: {why}"
        return verdict

    def _keys(self, name: str) -> set[str]:
        keys = {name, first_call(name)}
        return keys | set(map(short_name, keys)) if self._short_names and "/" in name else keys

    def _parse(self, text: str) -> expressions.Expression | str:
        try:
            return expressions.parse(text, self.catalog.resolve)
        except ValueError as error:
            return str(error)

    def _check_breakpoints(self, name: str, moment: Moment, source: OperandSource) -> Verdict:
        verdict = Verdict()
        for key in self._keys(name) if self._breakpoints else ():
            for point in self._breakpoints.get(key, ()):
                try:
                    self._check(point, name, moment, source, verdict)
                except NoValueYet:
                    continue
                except ValueError as error:
                    # As in an IDE, a broken condition stops: running past it would hide the mistake.
                    problem = f"Cannot evaluate the {point.action} point at {name}: {error}"
                    verdict.logs.append(problem)
                    if point.action == "break" and self._stops_at_breakpoints:
                        verdict.reason, verdict.text = "breakpoint", problem
        return verdict

    def _check(self, point: Breakpoint, name: str, moment: Moment, source: OperandSource, verdict: Verdict) -> None:
        text = f"Breakpoint at {name}"
        if point.condition:
            holds, note = self._evaluate(point.condition, moment, source)
            if not truth(holds):
                return
            text += f": {point.condition}{note}"
        self._hits[point] += 1
        verdict.is_hit |= point.action == "break"
        if self._hits[point] < point.from_hit:
            return
        if point.action == "log":
            value, note = self._evaluate(point.message, moment, source)
            verdict.logs.append(f"{point.message} = {show(value)}{note}")
        elif point.action == "watch":
            verdict.record = True
        elif self._stops_at_breakpoints:
            verdict.reason, verdict.text = "breakpoint", text

    def _evaluate(self, text: str, moment: Moment, source: OperandSource) -> tuple[Array, str]:
        """Gives the value, and a remark in brackets if an operand is from an earlier moment."""
        self.operands()
        parsed = self._parsed[text]
        if isinstance(parsed, str):
            raise NoValueYet(text, 0) if moment.step < STEPS_TO_LIST else ValueError(parsed)
        moments: dict[str, Moment] = {}

        def read(name: str, back: int) -> Array:
            array, computed_at = source.operand(name, back)
            if not back:
                moments[name] = computed_at
            return array

        value = evaluate(parsed, read, moment.step)
        note = older_note(moments, moment)
        return value, note and f" ({note})"
