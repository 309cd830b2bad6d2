"""The end of each update, whether that is in the gradient's own call, in a later one, or in eager code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ....agent.contract import Agent
from ..analysis.optimizer_scalars import OptimizerScalars
from ..origins.checks import Checks
from .call import Call
from .models import Model, Models
from .skipping import Skips
from .state import StateTracker
from .unseen import UnseenTraining


class Updates:
    """What notices updates. One that no call makes shows only in its effect: the next gradient is of other arrays."""

    def __init__(self, agent: Agent, models: Models, state: StateTracker, checks: Checks) -> None:
        self._agent = agent
        self._models = models
        self._state = state
        self._checks = checks
        self.skips = Skips(agent, models)
        self.unseen = UnseenTraining(agent)

    def before_pass(self, model: Model, weights: Sequence[Any]) -> None:
        """Report what has happened to the model if a pass is given other weights than the last call left."""
        if has_same_weights := model.has(weights):
            pass
        elif model.awaits_update:
            self._agent.update_began(model)
            self._checks.check_written(model, weights, can_drop=False)
            self._end_outside_jit(model)
        elif model.passes_in_a_row > 1 and model.updated_by == "step":  # It is new, or loaded from a checkpoint.
            self._agent.optimizer_made(model)
        if self.skips.trials and not model.awaits_update:
            self.skips.judge_update(model, weights)
        if self.unseen.followed:
            self.unseen.pass_began(weights)
        model.pass_began(has_same_weights)

    def notice_lost_weights(self) -> None:
        """End the update of a model if the program has let go of the weights that it had the gradients of."""
        for model in (each for each in self._models if each.awaits_update and each.weights):
            self._state.unpin()
            if model.weights[0]() is None:
                self._agent.update_began(model)
                self._end(model)

    def after(self, call: Call, is_kept: bool) -> None:
        function = call.function
        period = function.optimizer.period
        assert call.outputs is not None
        if function.role == "gradient":
            function.model.gradients_computed(are_skipped=not is_kept)
            self.skips.gradients_computed(call)
        elif function.role in ("step", "update"):
            if function.model.scalars is not function.optimizer:  # Another phase of the training has begun.
                function.model.set_updater(function.role, function.optimizer)
            if function.role == "update":
                self.skips.update_called(call)
            if period and int(call.outputs[period[0]]) % period[1]:  # It has only added the gradients up.
                function.model.gradients_consumed()
            else:
                self._end(function.model)

    def _end_outside_jit(self, model: Model) -> None:
        if model.updated_by == "step":
            model.set_updater("", OptimizerScalars())
        self._end(model)

    def _end(self, model: Model) -> None:
        model.gradients_consumed()
        if self.skips.trials:
            self.skips.update_ended(model)
        self._agent.update_ended(model)

    def apply_eagerly(
        self, weights: Any, apply: Callable[[], Any], new_weights: Callable[[Any], Any], skipped: Any, is_whole: bool
    ) -> Any:
        """Have a library update these weights in eager code, and check them. Return `skipped` if it must not.

        It `is_whole` if `apply` also runs the optimizer, which has otherwise run by now.
        """
        agent = self._agent
        model = None
        with agent.error_boundary:
            model, places = self._models.among(jax.tree.leaves(weights))
        if model is None or not model.awaits_update or len(places) != len(model.names):
            return apply()
        result = skipped if model.is_skipping else apply()
        with agent.error_boundary:
            model.updater = "optimizer" if is_whole else model.updater
            agent.update_began(model)
            leaves = jax.tree.leaves(new_weights(result))
            if self._checks.check_written(model, [leaves[place] for place in places], can_drop=True):
                result = skipped
                leaves = jax.tree.leaves(weights)
                if not is_whole:
                    self.skips.weights_kept_late()
            self._state.hold_weights(model, [leaves[place] for place in places], pins=agent.demand.inspects)
            self._end_outside_jit(model)
        return result
