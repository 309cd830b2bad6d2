"""This ends each update, whether it is in the gradient's own call, in a later one, or in eager code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ....agent.contract import Agent
from ..analysis.layout import Known
from ..analysis.program import Program
from ..origins.checks import Checks
from .call import Call
from .holdings import Holdings, Model


class Updates:
    """An update that no jitted call makes shows only in its effect: the next gradient is of other arrays."""

    def __init__(self, agent: Agent, holdings: Holdings, checks: Checks) -> None:
        self._agent, self._holdings, self._checks = agent, holdings, checks
        self._models = holdings.models
        self._zeros: Sequence[Any] = ()  # These have taken the place of gradients whose update is to be skipped.

    def drops(self, program: Program) -> bool:
        return program.role == "update" and program.model.is_dropping

    def before_pass(self, model: Model, weights: Sequence[Any]) -> None:
        if model.has(weights):
            model.steps_in_a_row += 1
            return
        if model.awaits_update:
            self._agent.update_began(model)
            self._checks.check_written(model, weights, can_drop=False)
            self._end(model)
        elif model.steps_in_a_row > 1 and model.updated_by == "step":
            # It has been made anew, or loaded from a checkpoint.
            self._agent.optimizer_made(model)
        model.steps_in_a_row = 0

    def notice_lost_weights(self) -> None:
        """The program has let go of the weights that it had the gradients of, so it has updated them."""
        for model in self._models.values():
            if model.awaits_update and model.weights and model.weights[0]() is None:
                self._agent.update_began(model)
                self._end(model)

    def after(self, call: Call) -> None:
        program, outputs = call.program, call.outputs
        model, period = program.model, program.books.period
        assert outputs is not None
        if program.role == "gradient":
            model.awaits_update = True
            if not call.is_kept:
                model.is_dropping, self._zeros = True, outputs
        elif program.role in ("step", "update"):
            if period and int(outputs[period[0]]) % period[1]:  # It has only added the gradients up.
                model.awaits_update = model.is_dropping = False
            else:
                self._end(model)

    def _end(self, model: Model) -> None:
        model.awaits_update, model.is_dropping, self._zeros = False, False, ()
        self._agent.update_ended(model)

    def pass_by(self, call: Call) -> None:
        """A call that is given a skipped step's gradients but no weights, as `tx.update` is, keeps its state too."""
        zeros = set(map(id, self._zeros))
        if zeros and not zeros.isdisjoint(map(id, call.arguments)):
            if not call.program.is_sorted:
                call.program.sort(Known(), self._holdings.prefix_for)
            call.outputs = call.without_update(call.start_checked().outputs(False))
            self._zeros = [*self._zeros, *(call.outputs[place] for place in call.program.gradient_results)]

    def apply_eagerly(
        self, weights: Any, apply: Callable[[], Any], new_weights: Callable[[Any], Any], skipped: Any
    ) -> Any:
        """A library is about to update these weights in eager code. `skipped` is what it gives if it must not."""
        agent, model, leaves = self._agent, None, list[Any]()
        with agent.error_boundary:
            model, places = self._holdings.weights_among(jax.tree.leaves(weights))
        if model is None or not model.awaits_update or len(places) != len(model.names):
            return apply()
        result = skipped if model.is_dropping else apply()
        with agent.error_boundary:
            agent.update_began(model)
            leaves = jax.tree.leaves(new_weights(result))
            if self._checks.check_written(model, [leaves[place] for place in places], can_drop=True):
                result, leaves = skipped, jax.tree.leaves(weights)
            holdings = self._holdings
            holdings.hold(
                model, "gradient", holdings.slots_of(model), [leaves[place] for place in places], agent.demand.inspects
            )
            self._end(model)
        return result
