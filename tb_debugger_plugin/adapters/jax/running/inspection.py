"""Running a call whose tensors somebody wants: compiled where that will do, and else one op at a time."""

import operator

from ....agent.contract import Agent
from ....agent.demand import Demand
from ....tensors.limits import MIB
from ..analysis.dataflow import Tap
from ..analysis.function import TracedFunction
from ..analysis.marked_lines import line_taps
from ..tracing.taps import TapSpec
from ..values import bytes_of
from .call import Call
from .interpreter import Values
from .reporter import Reporter
from .variants import Gatherer, Result, Selection, unrolled

_RETURNED_BYTES = 512 * MIB
_ALWAYS = ("weights", "loss", "gradients", "breakpoint")
_UNSEEN = "Live sees the tensors inside `while_loop` and `cond` only while a breakpoint is set."


def is_inspected(agent: Agent, function: TracedFunction) -> bool:
    """Return whether somebody wants the tensors of its next call, or may stop inside that."""
    demand = agent.demand
    if _line_taps(agent, function) or ("breakpoint" in function.tap_roles and agent.setup.can_pause):
        return True
    return bool((demand.may_pause or demand.live) and function.descriptions.infos)


def _line_taps(agent: Agent, function: TracedFunction) -> list[Tap]:
    is_wanted = agent.demand.decider.on_lines and function.jit_options  # Eager code's lines stop by themselves.
    return function.memoized(line_taps, agent.lines.marked_lines()) if is_wanted else []


class _Edited(Exception):
    """An argument has been edited while the interpreter had the old one."""


class _Stepper(Gatherer):
    """An interpreter that reports each tensor as it comes, so it needs no room for them, and can follow any loop."""

    def __init__(self, call: Call, reporter: Reporter, taps: list[Tap], has_run: bool) -> None:
        super().__init__(call.function, taps, Selection(skips_effects=has_run or reporter.is_catching_up))
        self._call = call
        self._reporter = reporter
        self._has_run = has_run
        self._arguments = list(call.arguments)

    def visit(self, spec: TapSpec, values: Values) -> Values:
        if spec.role not in ("output", "operands"):
            values = self._reporter.visit(spec, values)
        self._skips_effects = self._has_run or self._reporter.is_catching_up
        if self._call.is_stale and any(map(operator.is_not, self._arguments, self._call.arguments)):
            raise _Edited
        return super().visit(spec, values)


class Inspection:
    """One such call. It lasts as long as that does, since an edit at a fault's stop may need one more run."""

    def __init__(self, agent: Agent, call: Call) -> None:
        self._agent = agent
        self._call = call
        self._reporter = Reporter(agent, call)
        self._has_run = call.function.jit_options is None
        self._lines = _line_taps(agent, call.function)

    def run(self) -> Result:
        agent = self._agent
        call = self._call
        self._reporter.report_data()
        if self._has_run or self._lines:
            return self.interpret()
        demand = agent.demand
        selection = self._select(demand)
        is_hidden = any(each.inside("while", "cond") for each in call.function.taps if each.spec in selection.specs)
        if is_hidden and (demand.may_pause or ("breakpoint" in call.function.tap_roles and agent.setup.can_pause)):
            return self.interpret()
        if is_hidden and demand.live:
            agent.listing.notice("control flow", _UNSEEN)
        result = call.start(selection)
        self._has_run = True
        call.wait_for(result)
        for tapped, at in unrolled(result.tapped):
            self._reporter.visit(tapped.spec, tapped.of_iteration(at))
            if call.is_stale or (agent.demand is not demand and self._lacks(selection, demand := agent.demand)):
                return self.interpret()
        return result

    def interpret(self) -> Result:
        taps = [*self._call.function.taps, *self._lines]
        while True:
            self._reporter.start_over()
            try:
                result = self._call.interpret(_Stepper(self._call, self._reporter, taps, self._has_run))
            except _Edited:
                continue
            self._has_run = True
            return result

    def _lacks(self, selection: Selection, demand: Demand) -> bool:
        """Return whether the user has asked, during a stop, for more than was selected."""
        return demand.may_pause and not self._asked_for(demand) <= selection.specs

    def _asked_for(self, demand: Demand) -> set[TapSpec]:
        """Return the taps that are wanted. All calls of a layer are taken or none, so that they keep their numbers."""
        specs = [each.spec for each in self._call.function.taps]
        names = self._call.function.descriptions.names
        asked = {name for each in names.values() for name in each if name in demand.live or demand.decider.wants(name)}
        wanted = {each.info.name for each in specs if demand.wants_all or not asked.isdisjoint(names.get(each, ()))}
        wanted |= {name.removesuffix(".grad") for name in wanted}
        return {each for each in specs if each.info.name in wanted or each.role in _ALWAYS or each.info.kind == "watch"}

    def _select(self, demand: Demand) -> Selection:
        """Return those, and all others that fit, so that one variant serves whatever the user asks for next."""
        taps = self._call.function.taps
        specs = self._asked_for(demand)
        room = _RETURNED_BYTES
        sizes: dict[str, int] = {}
        for tap in (each for each in taps if each.spec.info.name):
            layer = tap.spec.info.name.removesuffix(".grad")
            sizes[layer] = sizes.get(layer, 0) + tap.repeats * sum(bytes_of(node.aval) for node in tap.nodes)
        if demand.keeps or sum(sizes.values()) <= room:
            fitting = {name for name, size in sizes.items() if (room := room - size) >= 0}
            specs |= {each.spec for each in taps if each.spec.info.name.removesuffix(".grad") in fitting}
        return Selection(frozenset(specs))
