"""This reports each call to the agent as the step, the pass or the evaluation batch that it is, and has it run."""

import threading
from functools import partial
from typing import Any

from ....agent.contract import Agent
from ..analysis.marked_lines import line_sites
from ..analysis.program import Program
from ..origins.checks import Checks
from ..tracing.taps import sight
from .call import Call, ProgramsOwnError
from .holdings import Holdings, Model
from .loops import StepByStep
from .narration import Narration
from .sampling import sample_gradients, sample_layers
from .sorting import Sorter
from .teller import TRAINING
from .updates import Updates
from .variants import Result
from .walker import Values

_EVALUATING = TRAINING._replace(records_gradients=False, in_training_mode=False)


class Runner:
    """While nothing is asked for, it only counts steps around the program's own compiled function."""

    def __init__(self, agent: Agent, holdings: Holdings, checks: Checks) -> None:
        self._agent, self._holdings, self._checks = agent, holdings, checks
        self.updates, self._sorter = Updates(agent, holdings, checks), Sorter(agent, holdings)
        self._lock = threading.RLock()  # Threads that train or evaluate at once take turns.

    def run(self, call: Call) -> Any:
        """Gives what the program's call is to return."""
        with sight:
            try:
                with self._agent.error_boundary:
                    self._run(call)
                return call.returned()
            except ProgramsOwnError as carrier:
                error = carrier.args[0]
        raise error

    def begin_ahead(self, model: Model, weights: Values | None = None) -> None:
        """A pass is about to run, ahead of its `Call`. With `weights` it is eager, and its own lines may stop."""
        with self._lock:
            if weights is not None:
                self.updates.before_pass(model, weights)
                self._holdings.hold(model, "gradient", self._holdings.slots_of(model), weights, pins=False)
            self._agent.model_called(TRAINING)

    def end_unwatched(self, model: Model) -> None:
        self._agent.backward_began()
        self._agent.backward_ended()
        model.awaits_update = True

    def begin_evaluation(self) -> None:
        self.updates.notice_lost_weights()
        self._agent.model_called(_EVALUATING)

    def _run(self, call: Call) -> None:
        agent, program, holdings = self._agent, call.program, self._holdings
        if not self._sorter.takes(call):
            self.updates.pass_by(call)
        elif program.role == "loop":
            self._run_loop(call)
        else:
            with self._lock:
                outer = holdings.enter(call)
                try:
                    self._begin(call)
                    self._compute(call)
                    self.updates.after(call)
                    if "step" in program.roles:
                        agent.request_step()
                finally:
                    holdings.leave(call, outer, pins=agent.demand.inspects and call.outputs is not None)

    def _begin(self, call: Call) -> None:
        agent, program = self._agent, call.program
        if program.passes and not call.has_begun:
            self.updates.before_pass(program.model, [call.arguments[each.place] for each in program.layout.weights])
            agent.model_called(TRAINING)
        elif program.role == "evaluation":
            self.begin_evaluation()
        elif program.role == "update":
            agent.update_began(program.model)
        for site in program.sites if program.role == "bystander" else ():
            if site.point.info.kind == "watch":
                agent.before_watch(site.point.info.name)
        call.first_part = agent.moment.part

    def _compute(self, call: Call) -> None:
        agent, program = self._agent, call.program
        demand, is_dropped = agent.demand, self.updates.drops(program)
        samples = demand.samples_health and program.passes and call.outputs is None
        narration: Narration | None = None
        result: Result | None = None
        if samples:
            sample_layers(agent, call)
        if call.outputs is not None:
            pass
        elif self._is_looked_at(program):
            result = (narration := Narration(agent, call)).run()
        elif call.is_edited or is_dropped or samples or (demand.until_nan and program.is_checked):
            result = call.start_checked()
        else:
            call.run_untouched()
        if program.passes and not narration:
            agent.backward_began()
            agent.backward_ended()
            agent.update_began(program.model)
        if result is None:
            return
        call.wait_for(result)
        if samples:
            sample_gradients(agent, call, result)
        call.is_kept = not is_dropped
        if agent.demand.until_nan and program.is_checked and call.is_kept:
            result = self._checks.check(call, result)
        if call.is_stale and call.is_kept:
            result = narration.walk() if narration else call.run_again()
        call.outputs = result.outputs(True) if call.is_kept else call.without_update(result.outputs(False))

    def _is_looked_at(self, program: Program) -> bool:
        agent, demand = self._agent, self._agent.demand
        if demand.decider.on_lines and program.compilation and line_sites(program, agent.lines.marked_lines()):
            return True
        if "breakpoint" in program.roles and agent.setup.can_pause:
            return True
        return bool((demand.may_pause or demand.live) and program.listing.infos)

    def _run_loop(self, call: Call) -> None:
        agent, program, demand = self._agent, call.program, self._agent.demand
        is_asked = demand.replayable or demand.may_pause or demand.has_views or demand.decider.on_lines
        if call.outputs is None and (is_asked or not program.roles.isdisjoint(("breakpoint", "step"))):
            call.outputs = StepByStep(agent, program, self._run_body).outputs(call.arguments)
            return
        if call.outputs is None:
            call.run_untouched()
        agent.updates_ran(program.model, program.steps)

    def _run_body(self, program: Program, arguments: Values) -> Values:
        call = Call(program, arguments, partial(program.compiled, *arguments))
        self._run(call)
        return list(call.returned())
