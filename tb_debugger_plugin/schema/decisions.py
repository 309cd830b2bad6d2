"""Whether to stop. The server decides for the stock client; our client decides for itself."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from ..tensors import expressions
from ..tensors.dtypes import Array
from ..tensors.evaluation import Operands, evaluate, show, truth
from ..tensors.summary import Summary
from .catalog import STEP_START, Catalog, first_call, short_name
from .control import Breakpoint, Orders, Reason


class Measurable(Protocol):
    def is_finite(self) -> bool: ...
    def summary(self) -> Summary | None: ...


@dataclass
class Verdict:
    reason: Reason | None = None
    text: str = ""
    record: bool = False
    logs: list[str] = field(default_factory=list)


class Decider:
    """One set of orders, indexed for the questions asked at every tensor."""

    def __init__(self, orders: Orders, catalog: Catalog, hits: Counter[Breakpoint], short_names: bool) -> None:
        """`hits` outlives the orders. With `short_names`, a tensor also answers to its short name."""
        self.orders, self.plan = orders, orders.plan
        self._catalog, self._hits, self._short_names = catalog, hits, short_names
        self._targets = frozenset(self.plan.tensors)
        self._on_all = self.plan.condition is not None and not self._targets
        self._breakpoints: dict[str, list[Breakpoint]] = {}
        stopping = self.plan.mode in ("step", "pause", "continue")
        for point in orders.breakpoints:
            if self.plan.mode != "detach" and (stopping or point.action != "break"):
                self._breakpoints.setdefault(point.tensor, []).append(point)
        for gone in set(hits.copy()) - set(orders.breakpoints):  # A copy, as another thread may be counting.
            del hits[gone]
        active = [point for points in self._breakpoints.values() for point in points]
        self._texts = {text for point in active for text in (point.condition, point.message) if text}
        self._certain = [p.tensor for p in active if p.action == "break" and not (p.condition or p.from_hit)]
        self._parsed: dict[str, expressions.Expression | str] = {}
        self._parsed_at = -1
        self._operands: dict[str, int] = {}

    @property
    def is_idle(self) -> bool:
        """Whether no tensor can stop the program or is to be recorded."""
        return not (self._breakpoints or self._targets or self._on_all)

    def expects_stop(self, step: int) -> bool:
        """Whether a stop is near, so that the step's other tensors are worth keeping to look at."""
        if self.plan.mode == "to_step":
            return step + 1 >= self.plan.step
        return self.plan.mode in ("step", "pause", "to_tensor") or any(map(self._catalog.resolve, self._certain))

    def wants(self, name: str) -> bool:
        if self._on_all or name in self.operands():
            return True
        return any(key in self._breakpoints or key in self._targets for key in self._keys(name))

    def operands(self) -> dict[str, int]:
        """The tensors that conditions and log points read, and how many values back."""
        if self._texts and self._parsed_at != self._catalog.version:
            self._parsed_at = self._catalog.version
            self._parsed = {text: self._parse(text) for text in self._texts}
            parsed = [each for each in self._parsed.values() if not isinstance(each, str)]
            self._operands = dict(sorted(operand for each in parsed for operand in each.operands))
        return self._operands

    def at_step_start(self, step: int, operands: Operands) -> Verdict:
        verdict = self._check_breakpoints(STEP_START, step, operands)
        if self.plan.mode == "pause":
            verdict.reason, verdict.text = "pause", f"Paused at the start of step {step}"
        elif self.plan.mode == "step" or (self.plan.mode == "to_step" and step >= self.plan.step):
            verdict.reason, verdict.text = "step_start", f"Start of step {step}"
        return verdict

    def at_tensor(self, name: str, step: int, value: Measurable | None, operands: Operands) -> Verdict:
        verdict = self._check_breakpoints(name, step, operands)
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
            return expressions.parse(text, self._catalog.resolve)
        except ValueError as error:
            return str(error)

    def _check_breakpoints(self, name: str, step: int, operands: Operands) -> Verdict:
        def value_of(text: str) -> Array:
            self.operands()
            parsed = self._parsed[text]
            if isinstance(parsed, str):
                raise ValueError(parsed)
            return evaluate(parsed, operands, step)

        verdict = Verdict()
        for key in self._keys(name) if self._breakpoints else ():
            for point in self._breakpoints.get(key, ()):
                try:
                    self._check(point, name, value_of, verdict)
                except NoValueYet:
                    continue
                except ValueError as error:
                    # As in an IDE, a broken condition stops: running past it would hide the mistake.
                    problem = f"Cannot evaluate the {point.action} point at {name}: {error}"
                    verdict.logs.append(problem)
                    if point.action == "break":
                        verdict.reason, verdict.text = "breakpoint", problem
        return verdict

    def _check(self, point: Breakpoint, name: str, value_of: Callable[[str], Array], verdict: Verdict) -> None:
        if point.condition and not truth(value_of(point.condition)):
            return
        self._hits[point] += 1
        if self._hits[point] < point.from_hit:
            return
        if point.action == "log":
            verdict.logs.append(f"{point.message} = {show(value_of(point.message))}")
        elif point.action == "watch":
            verdict.record = True
        else:
            verdict.reason = "breakpoint"
            verdict.text = f"Breakpoint at {name}" + (f": {point.condition}" if point.condition else "")


class NoValueYet(ValueError):
    """An operand has not been computed since it was asked for, or has no previous value."""

    def __init__(self, name: str, back: int) -> None:
        super().__init__(f"{name} has no {'previous ' if back else ''}value yet")
