"""This reports each call to the agent as the step, the pass or the evaluation batch that it is, and has it run."""

import threading
from functools import partial
from typing import Any

import jax

from ....agent.contract import Agent, ModelCall
from ....agent.stacks import user_stack
from ....schema.catalog import user_line
from .. import private
from ..analysis.layout import Known
from ..analysis.marked_lines import line_sites
from ..analysis.program import Program
from ..origins.checks import Checks
from ..tracing.taps import sight
from .call import Call, ProgramsOwnError
from .holdings import Holdings, Model
from .loops import StepByStep, first_body
from .narration import Narration
from .updates import Updates
from .variants import Result, Selection
from .walker import Values

_RETRACES = 5
_OUT_OF_REACH = "A gradient is computed inside shard_map or the like, where the debugger cannot check it."
_IN_PLACE = "A function that trains is given arrays that it changes in place, so it cannot be run again or checked."
_SEVERAL_PROCESSES = "JAX runs in several processes here, which the debugger does not support: nothing is checked."


class Runner:
    """While nothing is asked for, it only counts steps around the program's own compiled function."""

    def __init__(self, agent: Agent, holdings: Holdings, checks: Checks) -> None:
        self._agent, self._holdings, self._checks = agent, holdings, checks
        self.updates = Updates(agent, holdings, checks)
        self._has_steps = False
        self._fresh: dict[str, tuple[int, int]] = {}  # By function: new traces in a row, and the step of the latest.
        self._lock = threading.RLock()  # Threads that train or evaluate at once take turns.

    def run(self, call: Call) -> Any:
        """Gives what the program's call is to return."""
        was_clear, sight.is_clear = sight.is_clear, True
        try:
            with self._agent.error_boundary:
                if self._concerns_us(call):
                    with self._lock:
                        self._run(call)
            return call.returned()
        except ProgramsOwnError as carrier:
            error = carrier.args[0]
        finally:
            sight.is_clear = was_clear
        raise error

    def _concerns_us(self, call: Call) -> bool:
        program = call.program
        if program.is_sorted and program.role != "bystander":
            return program.is_in_reach
        model, weights = self.updates.weights_among(call.arguments)
        known = Known(weights, bool(model and model.awaits_update), self._has_steps)
        if (program.has_taps and not program.is_sorted) or (weights and known != program.sorted_for):
            self._sort(program, known, model)
        if program.is_sorted and (program.role != "bystander" or program.sites):
            return program.is_in_reach
        self.updates.pass_by(call)
        return False

    def _sort(self, program: Program, known: Known, model: Model | None) -> None:
        agent = self._agent
        program.sort(known, self._holdings.prefix_for)
        if gap := _gap_of(program):
            program.is_in_reach = False
            if program.layout.passes:
                agent.cannot_see(gap, gap)
        elif program.role == "loop":
            inner, turns = first_body(program)
            if not inner.is_sorted:
                self._sort(inner, Known(), None)
            program.model, program.steps = inner.model, turns * inner.steps
            self._list(inner)
        elif program.passes:
            self._has_steps |= program.role == "step"
            program.model = self.updates.model_named(tuple(each.name for each in program.layout.weights))
        elif program.role == "update":
            program.model = model
        if program.is_in_reach and program.role in ("step", "update"):
            program.model.is_updated_by(program.layout)

    def _run(self, call: Call) -> None:
        agent, program, holdings = self._agent, call.program, self._holdings
        if not program.has_run or self._fresh:
            self._note_trace(program)
        if program.role == "loop":
            self._run_loop(call)
            return
        outer = holdings.call
        holdings.enter(call)
        try:
            if not call.has_begun:
                self._begin(call)
            call.first_part = agent.moment.part
            self._compute(call)
            self._end(call)
        finally:
            holdings.leave(call, pins=agent.demand.looks and call.outputs is not None)
            holdings.enter(outer)

    def _note_trace(self, program: Program) -> None:
        agent, name = self._agent, program.name
        if program.has_run or program.role == "bystander":
            self._fresh.pop(name, None)
        elif program.compilation:
            count, step = self._fresh.get(name, (0, -1))
            self._fresh[name] = count + (step != agent.moment.step), agent.moment.step
            if self._fresh[name][0] == _RETRACES:
                text = (
                    f"{name} is compiled again at every step. It is given a static value or a shape that changes, "
                    "or the jitted function is made inside the loop."
                )
                agent.health.find("retracing", agent.moment.step, text, user_line(user_stack()))
        if not program.has_run and program.role != "loop":
            self._list(program)
        program.has_run = True

    def _list(self, program: Program) -> None:
        """A tensor that both compute is described by the function that trains, and not by the one that evaluates."""
        listing = self._agent.listing
        if program.role == "loop":
            return
        if not program.passes:
            program.listing.keep_only_listed_data(listing.known)
        for info in program.listing.infos.values():
            known = listing.known(info.name)
            if known is None or (info.shape is not None and (known.shape is None or program.passes)):
                listing.declare(info)

    def begin_ahead(self, model: Model, weights: Values) -> None:
        """Eager code is about to differentiate. Its step begins now, since its own lines may stop."""
        with self._lock:
            self.updates.before_pass(model, weights)
            self._holdings.hold(model, "gradient", self._holdings.slots_of(model), weights, pins=False)
            self._agent.model_called(ModelCall("grad", records_gradients=True))

    def end_unwatched(self, model: Model) -> None:
        self._agent.backward_began()
        self._agent.backward_ended()
        model.awaits_update = True

    def before_model(self, call: ModelCall) -> None:
        self.updates.notice_lost_weights()
        self._agent.model_called(call)

    def _begin(self, call: Call) -> None:
        agent, program = self._agent, call.program
        if program.passes:
            self.updates.before_pass(program.model, [call.arguments[each.place] for each in program.layout.weights])
            agent.model_called(ModelCall(program.name, records_gradients=True))
        elif program.role == "evaluation":
            self.before_model(ModelCall(program.name, records_gradients=False, in_training_mode=False))
        elif program.role == "update":
            agent.update_began(program.model)
        for site in program.sites if program.role == "bystander" else ():
            if site.point.info.kind == "watch":
                agent.before_watch(site.point.info.name)

    def _compute(self, call: Call) -> None:
        agent, program = self._agent, call.program
        demand, narration = agent.demand, None
        result: Result | None = None
        if demand.samples_health and program.passes:
            self._examine(program)
        if self._is_looked_at(program):
            result = (narration := Narration(agent, call, program.model)).run()
        elif call.is_edited or (demand.until_nan and program.is_checked) or self.updates.drops(program):
            result = call.run_variant(Selection()) if program.compilation else call.result_of_tape()
        else:
            call.run_untouched()
        if program.passes and not narration:
            agent.backward_began()
            agent.backward_ended()
            agent.update_began(program.model)
        if result is None:
            return
        call.is_kept = not self.updates.drops(program)
        if agent.demand.until_nan and program.is_checked and call.is_kept:
            result = self._checks.check(call, result)
        if call.is_stale and call.is_kept:
            result = narration.walk() if narration else call.run_again()
        call.outputs = result.outputs(True) if call.is_kept else call.without_update(result.outputs(False))

    def _is_looked_at(self, program: Program) -> bool:
        demand = self._agent.demand
        if demand.decider.on_lines and program.compilation and line_sites(program, self._agent.marked_lines()):
            return True
        if "breakpoint" in program.roles and self._agent.can_pause:
            return True
        return bool(program.listing.infos) and bool(
            demand.may_pause or demand.live or (demand.samples_health and program.passes)
        )

    def _examine(self, program: Program) -> None:
        health, step = self._agent.health, self._agent.moment.step
        for text, line in program.habits.double_softmax:
            health.suspect("double_softmax", text, line)
        for each in program.habits.broadcasts:
            health.check_broadcast(each.op, each.shapes, step, each.line)

    def _end(self, call: Call) -> None:
        self.updates.after(call)
        if "step" in call.program.roles:
            self._agent.request_step()

    def _run_loop(self, call: Call) -> None:
        agent, program = self._agent, call.program
        demand = agent.demand
        if (
            demand.records
            or demand.may_pause
            or demand.has_views
            or demand.decider.on_lines
            or not program.roles.isdisjoint(("breakpoint", "step"))
        ):
            call.outputs = StepByStep(program, self._run_body).outputs(call.arguments)
        else:
            call.run_untouched()
            agent.updates_ran(program.model, program.steps)

    def _run_body(self, program: Program, arguments: Values) -> Values:
        call = Call(
            program,
            arguments,
            partial(program.compiled, *arguments),
            jax.tree.structure([0] * len(program.jaxpr.out_avals)),
        )
        if self._concerns_us(call):
            self._run(call)
        return list(call.returned())


def _gap_of(program: Program) -> str:
    if jax.process_count() > 1:
        return _SEVERAL_PROCESSES
    if private.has_mutable_arguments(program.jaxpr):
        return _IN_PLACE
    return "" if all(each.weights.is_reachable for each in program.layout.passes) else _OUT_OF_REACH
