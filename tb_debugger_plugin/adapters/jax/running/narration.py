"""This runs a call whose tensors somebody wants: compiled where that will do, and else one op at a time."""

import operator

from ....agent.contract import Agent
from ....agent.demand import Demand
from ....tensors.limits import MIB
from ..analysis.dataflow import Site
from ..analysis.marked_lines import line_sites
from ..tracing.taps import Point
from ..values import bytes_of
from .call import Call, Gatherer
from .teller import Teller
from .variants import Result, Selection, unrolled
from .walker import Values

_RETURNED_BYTES = 512 * MIB
_ALWAYS = ("weights", "loss", "gradients", "breakpoint")
_UNSEEN = "Live sees the tensors inside `while_loop` and `cond` only while a breakpoint is set."


class _Edited(Exception):
    """An argument has been edited while the walker had the old one."""


class _Stepper(Gatherer):
    """It tells each tensor as it is computed, so it needs no room for them, and can follow any loop."""

    def __init__(self, call: Call, teller: Teller, sites: list[Site], has_run: bool) -> None:
        super().__init__(call.program, sites, has_run or teller.is_catching_up)
        self._call, self._teller, self._has_run = call, teller, has_run
        self._arguments = list(call.arguments)

    def meet(self, point: Point, values: Values) -> Values:
        values = self._teller.meet(point, values)
        self.is_silent = self._has_run or self._teller.is_catching_up
        if self._call.is_stale and any(map(operator.is_not, self._arguments, self._call.arguments)):
            raise _Edited
        return super().meet(point, values)


class Narration:
    """It lasts as long as its call, since an edit at a fault's stop may need the call to be run once more."""

    def __init__(self, agent: Agent, call: Call) -> None:
        self._agent, self._call, self._program = agent, call, call.program
        self._teller = Teller(agent, call)
        self._has_run = call.program.compilation is None
        self._lines = (
            line_sites(call.program, agent.lines.marked_lines())
            if agent.demand.decider.on_lines and not self._has_run
            else []
        )

    def run(self) -> Result:
        agent, call, program = self._agent, self._call, self._program
        self._teller.tell_data()
        if self._has_run or self._lines:
            return self.walk()
        demand = agent.demand
        selection = self._select(demand)
        is_hidden = any(each.inside("while", "cond") for each in program.sites if each.point in selection.points)
        if is_hidden and self._may_pause(demand):
            return self.walk()
        if is_hidden and demand.live:
            agent.listing.notice("control flow", _UNSEEN)
        result, self._has_run = call.start(selection), True
        call.wait_for(result)
        for met, turns in unrolled(result.events):
            self._teller.meet(met.point, [each[turns] for each in met.values] if turns else met.values)
            if call.is_stale or (agent.demand is not demand and self._lacks(selection, demand := agent.demand)):
                return self.walk()
        return result

    def walk(self) -> Result:
        sites = [*self._program.sites, *self._lines]
        while True:
            self._teller.start_over()
            try:
                result = _Stepper(self._call, self._teller, sites, self._has_run).result(list(self._call.arguments))
            except _Edited:
                continue
            self._has_run, self._call.is_stale = True, False
            return result

    def _may_pause(self, demand: Demand) -> bool:
        return demand.may_pause or ("breakpoint" in self._program.roles and self._agent.setup.can_pause)

    def _lacks(self, selection: Selection, demand: Demand) -> bool:
        """The user has asked for more during a stop."""
        return demand.may_pause and not self._asked_for(demand) <= selection.points

    def _asked_for(self, demand: Demand) -> set[Point]:
        """All calls of a layer are taken or none, so that they keep their numbers."""
        names, sites = self._program.listing.names, self._program.sites
        is_wanted = (
            demand.wants_all
            or any(name in demand.live or demand.decider.wants(name) for name in names.get(each.point, ()))
            for each in sites
        )
        wanted = {each.point.info.name for each, flag in zip(sites, is_wanted, strict=True) if flag}
        wanted |= {name.removesuffix(".grad") for name in wanted}
        return {
            each.point
            for each in sites
            if each.point.info.name in wanted or each.point.role in _ALWAYS or each.point.info.kind == "watch"
        }

    def _select(self, demand: Demand) -> Selection:
        """Where all tensors fit they are all taken, so that one variant serves whatever the user asks for next."""
        program = self._program
        points, room = self._asked_for(demand), _RETURNED_BYTES
        sizes: dict[str, int] = {}
        for site in (each for each in program.sites if each.point.info.name):
            layer = site.point.info.name.removesuffix(".grad")
            sizes[layer] = sizes.get(layer, 0) + site.repeats * sum(bytes_of(node.aval) for node in site.nodes)
        if demand.keeps or sum(sizes.values()) <= room:
            fitting = {name for name, size in sizes.items() if (room := room - size) >= 0}
            points |= {each.point for each in program.sites if each.point.info.name.removesuffix(".grad") in fitting}
        return Selection(frozenset(points))
