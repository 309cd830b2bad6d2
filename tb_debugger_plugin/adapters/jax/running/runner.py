"""One call from start to end: it is reported as a step, a pass or an evaluation batch, computed, and checked."""

import threading
from functools import partial
from typing import Any

from ....agent.contract import Agent
from ..analysis.function import TracedFunction
from ..audit.variables import Variables
from ..experiments.evaluations import Evaluations
from ..origins.checks import Checks
from ..origins.outputs import EVALUATING
from ..tracing.taps import handling
from .call import Call, ProgramsOwnError
from .classifier import Classifier
from .health import sample_gradients, sample_layers
from .inspection import Inspection, is_inspected
from .interpreter import Values
from .loops import StepByStep
from .models import Model, Models
from .reporter import TRAINING
from .state import StateTracker
from .updates import Updates

_UNCOUNTED = "A `while_loop` or `cond` with steps in it has run while nothing was asked for, and counts as one step."


class Runner:
    """The one path that every call takes. While nothing is asked for, it only counts steps around the original."""

    def __init__(self, agent: Agent, models: Models, state: StateTracker, checks: Checks, variables: Variables) -> None:
        self.updates = Updates(agent, models, state, checks)
        self.evaluations = Evaluations(agent)
        self._agent = agent
        self._state = state
        self._checks = checks
        self._variables = variables
        self._classifier = Classifier(agent, models, self.updates)
        self._lock = threading.RLock()  # Threads that train or evaluate at once take turns.

    def run(self, call: Call, has_begun: bool = False) -> Any:
        """Return what the program's call is to return. It `has_begun` if `begin_pass` was called for it."""
        with handling:
            try:
                with self._agent.error_boundary:
                    self._run(call, has_begun)
                return call.returned()
            except ProgramsOwnError as carrier:
                error = carrier.args[0]
        raise error

    def begin_pass(self, model: Model, weights: Values | None = None) -> None:
        """Report a pass that runs before its `Call` exists. With `weights` it is eager, and its own lines may stop."""
        with self._lock:
            if weights is not None:
                self.updates.before_pass(model, weights)
                self._state.hold_weights(model, weights, pins=False)
            self._agent.model_called(TRAINING)

    def begin_evaluation(self) -> None:
        self.updates.notice_lost_weights()
        self._agent.model_called(EVALUATING)

    def _run(self, call: Call, has_begun: bool) -> None:
        agent = self._agent
        function = call.function
        # One without a role may be given one now, and with that another summary.
        if function.is_checked and function.role != "other" and agent.demand.is_steady and agent.demand.until_nan:
            call.start_early()
        self._classifier.note_call(call)
        if function.is_suspect and agent.demand.until_nan:
            self.updates.unseen.called(call)
        if not function.is_followed:
            self.updates.skips.pass_by(call)
        elif function.role == "loop":
            self._run_loop(call)
        else:
            with self._lock:
                outer = self._state.enter(call)
                try:
                    self._begin(call, has_begun)
                    self.updates.after(call, is_kept=self._compute(call))
                    if "step" in function.tap_roles:
                        agent.request_step()
                finally:
                    self._state.leave(call, outer, pins=agent.demand.inspects and call.outputs is not None)

    def _begin(self, call: Call, has_begun: bool) -> None:
        function = call.function
        if self._variables.returns.is_due and function.passes:
            self._variables.search()
        if function.passes and not has_begun:
            self.updates.before_pass(function.model, [call.arguments[each.place] for each in function.roles.weights])
            self._agent.model_called(TRAINING)
        elif function.role == "evaluation":
            self.evaluations.note(call)
            self.begin_evaluation()
        elif function.role == "update":
            self._agent.update_began(function.model)
        for tap in function.taps if function.role == "other" else ():
            if tap.spec.info.kind == "watch":
                self._agent.before_watch(tap.spec.info.name)

    def _compute(self, call: Call) -> bool:
        """Give the call its outputs in the cheapest way that meets the demand. Return whether its update is kept."""
        agent = self._agent
        demand = agent.demand
        function = call.function
        first_pass = agent.moment.part
        is_kept = not (function.role == "update" and function.model.is_skipping)
        samples = demand.samples_health and function.passes and call.outputs is None
        inspection = result = None
        if samples:
            with agent.health.measuring():
                sample_layers(agent, call)
        if call.outputs is not None:
            pass
        elif is_inspected(agent, function):
            inspection = Inspection(agent, call)
            result = inspection.run()
        elif call.is_edited or not is_kept or samples or (demand.until_nan and function.is_checked):
            result = call.start_checked()
        else:
            call.run_original()
        if function.passes and not inspection:
            agent.backward_began()
            agent.backward_ended()
            agent.update_began(function.model)
        if result is None:
            return True
        call.wait_for(result)
        if samples:
            with agent.health.measuring():
                sample_gradients(agent, call, result)
        if is_kept and agent.demand.until_nan and function.is_checked:
            result, is_kept = self._checks.check(call, result, first_pass)
        if is_kept and call.is_stale:
            result = inspection.interpret() if inspection else call.run_again()
        call.set_outputs(result.outputs(True) if is_kept else call.without_update(result.outputs(False)))
        return is_kept

    def _run_loop(self, call: Call) -> None:
        demand = self._agent.demand
        function = call.function
        is_asked = demand.replayable or demand.may_pause or demand.has_views or demand.decider.on_lines
        if call.outputs is None and (is_asked or not function.tap_roles.isdisjoint(("breakpoint", "step"))):
            call.set_outputs(StepByStep(self._agent, function, self._run_body).outputs(call.arguments))
            return
        if call.outputs is None:
            call.run_original()
        if function.model:
            if function.roles.looped[0].inside("while", "cond"):
                self._agent.listing.notice("uncounted steps", _UNCOUNTED)
            self._agent.updates_ran(function.model, function.steps)
        for _ in range(0 if function.model else function.steps):
            self.begin_evaluation()

    def _run_body(self, body: TracedFunction, arguments: Values) -> Values:
        call = Call(body, arguments, partial(body.jitted, *arguments))
        self._run(call, has_begun=False)
        return list(call.returned())
