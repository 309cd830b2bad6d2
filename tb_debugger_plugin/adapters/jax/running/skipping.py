"""Skipping an update that is not made in its gradient's own call, and finding out whether that can be done.

The gradients become zeros, which the program can still log or clip. Optax's `update` is then left uncalled, and a
jitted call that takes the zeros keeps its state. Other code cannot be left out, so a skip is right only if that code
does nothing with zeros. Plain gradient descent is known by its first steps, and anything else is not skipped.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ....agent.contract import Agent
from ....agent.faults import standing_down
from ..analysis.roles import Hints
from ..values import is_inexact
from .call import Call
from .descent import Trial
from .models import Model, Models, Reference, references_to

_TRIALS = 3  # Momentum shows from the second update on.
_UNKNOWN = "it is made outside jax.jit, and neither by Optax nor by plain gradient descent"
_GIVEN_ZEROS = "the optimizer runs outside jax.jit, and was given zeros for gradients"
_TOO_LATE = "the optimizer runs outside jax.jit, and had been called before its result was found to be bad"


class Skips:
    """What follows gradients from their call to their update, in a model's first steps and in each skipped one."""

    def __init__(self, agent: Agent, models: Models) -> None:
        self._agent = agent
        self._models = models
        self.trials: dict[Model, Trial] = {}  # These updates have yet to be judged.
        # These arrays are a model's gradients, or what jitted calls have made of them.
        self._followed: dict[Model, list[Reference]] = {}

    def gradients_computed(self, call: Call) -> None:
        function, model = call.function, call.function.model
        is_new = model.trials < _TRIALS and not (model.updater or model.no_skip) and self._agent.demand.until_nan
        if (is_new or model.is_skipping) and model.updated_by != "step" and call.outputs is not None:
            gradients = [call.outputs[place] for place in function.gradient_results()]
            alive = [each for each in self._followed.get(model, ()) if each() is not None]
            self._followed[model] = alive + references_to(gradients)
            if model not in self.trials:
                self.trials[model] = Trial([call.arguments[each.place] for each in function.roles.weights])
            self.trials[model].add(gradients, is_skipped=model.is_skipping)

    def update_ended(self, model: Model) -> None:
        self._followed.pop(model, None)

    def judge_update(self, model: Model, weights: Sequence[Any]) -> None:
        """Judge the latest update by the weights that it has left, which the next pass has been given."""
        if (trial := self.trials.pop(model, None)) is None:
            return
        if model.updated_by == "step":  # The gradient was only for looking at.
            return
        is_plain = trial.has_led_to(weights)
        if not is_plain and (trial.is_skipped or not model.updater):
            model.no_skip = _UNKNOWN
        if trial.is_skipped and not (is_plain and (model.updater or model.trials > 1)):
            self._agent.report_gap("skip given zeros", standing_down.skipped_in_part(_GIVEN_ZEROS))
        model.trials += not trial.is_skipped

    def weights_kept_late(self) -> None:
        self._agent.report_gap("skip came late", standing_down.skipped_in_part(_TOO_LATE))

    def update_called(self, call: Call) -> None:
        """Note a jitted call that changes the weights. It is the whole update if it has the gradients, or state."""
        function = call.function
        if (model := function.model) in self._followed:
            weights = {each.place for each in function.roles.state if each.kind == "weight"}
            if _carries(call, function.roles.pairs.keys() - weights) or (not model.updater and self._given_to(call)):
                model.updater = "call"

    def pass_by(self, call: Call) -> None:
        """Follow gradients through a call that changes no weights, such as a jitted `tx.update`."""
        if not (self._followed and (model := self._given_to(call))):
            return
        function = call.function
        if function.hints is None:
            function.classify(Hints(), self._models.claim_prefix)
        if function.gap:
            return
        own = {id(each()) for each in self._followed[model]}
        if _carries(call, (place for place in function.roles.pairs if id(call.arguments[place]) not in own)):
            model.updater = "optimizer"
        if model.is_skipping:
            call.set_outputs(call.without_update(call.start_checked().outputs(False)))
        else:
            call.run_original()
        assert call.outputs is not None
        self._followed[model] += references_to([call.outputs[place] for place in function.gradient_results()])

    def _given_to(self, call: Call) -> Model | None:
        given = set(map(id, call.arguments))
        return next(
            (model for model, held in self._followed.items() if any(id(each()) in given for each in held)), None
        )

    def call_optimizer(self, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call Optax's `update`, unless these are the skipped gradients, whatever has been done to them since."""
        with self._agent.error_boundary:
            waiting = [each for each in self._models if each.awaits_update]
            for model in waiting:
                model.updater = "optimizer"
            given = dict(zip(("updates", "state"), args, strict=False)) | kwargs
            if {"updates", "state"} <= given.keys() and self._are_skipped(given["updates"], waiting):
                return jax.tree.map(jnp.zeros_like, given["updates"]), given["state"]
        return update(*args, **kwargs)

    def _are_skipped(self, gradients: Any, waiting: Sequence[Model]) -> bool:
        """Return whether they are zeros, or what dividing those gives, or else a sum that has taken zeros in."""
        if not any(each.is_skipping for each in waiting):
            return False
        leaves = jax.tree.leaves(gradients)
        if self._models.among(leaves)[0]:  # These are weights, of which the program keeps a moving average.
            return False
        if not any((jnp.abs(each) > 0).any() for each in leaves):
            return True
        return len(waiting) == 1 and waiting[0] in self.trials and self.trials[waiting[0]].is_sum_of_several(leaves)


def _carries(call: Call, places: Iterable[int]) -> bool:
    """Return whether any of these arguments, whose next values the call returns, could be an optimizer's moments."""
    return any(is_inexact(call.function.jaxpr.in_avals[place].dtype) for place in places)
