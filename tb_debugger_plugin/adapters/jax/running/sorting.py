"""This decides what a program is when it is first called, and lists its tensors."""

import jax

from ....agent.contract import Agent
from ...common.retracing import Retracing
from .. import private
from ..analysis.layout import Known
from ..analysis.program import Program
from .call import Call
from .holdings import Holdings, Model
from .loops import first_body

_MOST_MODELS = 64
_RETRACED = (
    "{} is compiled again at every step. It is given a static value or a shape that changes, "
    "or the jitted function is made inside the loop."
)
_OUT_OF_REACH = "A gradient is computed inside shard_map or the like, where the debugger cannot check it."
_IN_PLACE = "A function that trains is given arrays that it changes in place, so it cannot be run again or checked."
_SEVERAL_PROCESSES = "JAX runs in several processes here, which the debugger does not support: nothing is checked."


class Sorter:
    """Most jitted functions are bystanders, such as a data pipeline's. Those are left to run as they are."""

    def __init__(self, agent: Agent, holdings: Holdings) -> None:
        self._agent, self._holdings = agent, holdings
        self._has_steps = False
        self._retracing = Retracing(agent, _RETRACED)

    def takes(self, call: Call) -> bool:
        """Says whether the call is one to report."""
        program = call.program
        if not program.is_sorted or program.role == "bystander":
            model, weights = self._holdings.weights_among(call.arguments)
            known = Known(weights, bool(model and model.awaits_update), self._has_steps)
            if (program.has_taps and not program.is_sorted) or (weights and known != program.sorted_for):
                self._sort(program, known, model)
            if not program.is_sorted or (program.role == "bystander" and not program.sites):
                return False
        if program.has_run:
            self._retracing.old_trace_called(program.name, program)
        elif program.compilation:
            program.has_run = True
            self._retracing.new_trace_called(program.name, program)
        return program.is_in_reach

    def _sort(self, program: Program, known: Known, model: Model | None) -> None:
        program.sort(known, self._holdings.prefix_for)
        if gap := _gap_of(program):
            program.is_in_reach = False
            if program.layout.passes:
                self._agent.report_gap(gap, gap)
        elif program.role == "loop":
            inner, turns = first_body(program)
            if not inner.is_sorted:
                self._sort(inner, Known(), None)
            program.model, program.steps = inner.model, turns * inner.steps
        else:
            self._has_steps |= program.role == "step"
            program.model = (
                self._model_of(program, is_beside_another=model is not None)
                if program.passes
                else model
                if program.role == "update"
                else None
            )
            if program.role in ("step", "update"):
                program.model.books, program.model.updated_by = program.books, program.role
            self._list(program)

    def _model_of(self, program: Program, is_beside_another: bool) -> Model:
        models, names = self._holdings.models, tuple(each.name for each in program.layout.weights)
        if names not in models:
            if len(models) == _MOST_MODELS:
                del models[next(iter(models))]
            models[names] = Model(names)
            if not is_beside_another:  # A GAN's second model does not take over the counting of steps.
                self._agent.optimizer_made(models[names])
            self._agent.model_added(replaces_another=False)
        return models[names]

    def _list(self, program: Program) -> None:
        """A tensor that both compute is described by the function that trains, and not by the one that evaluates."""
        listing = self._agent.listing
        if not program.passes:
            program.listing.keep_only_listed_data(listing.known)
        for info in program.listing.infos.values():
            known = listing.known(info.name)
            if known is None or (info.shape is not None and (known.shape is None or program.passes)):
                listing.declare(info)


def _gap_of(program: Program) -> str:
    if jax.process_count() > 1:
        return _SEVERAL_PROCESSES
    if private.has_mutable_arguments(program.jaxpr):
        return _IN_PLACE
    return "" if all(each.weights.is_reachable for each in program.layout.passes) else _OUT_OF_REACH
