"""The first call of a traced function: its role and its model are worked out, and its tensors are listed."""

from collections.abc import Sequence
from typing import Any

from ....agent import log
from ....agent.contract import Agent
from ...common.identity import IdentityMap
from ...common.retracing import Retracing
from ..analysis.function import TracedFunction
from ..analysis.roles import WEIGHTS, Hints
from ..audit.variables import paths_of
from ..paths import named
from .call import Call
from .models import Model, Models
from .updates import Updates

_RETRACED = (
    "{} is compiled again at every step. It is given a static value or a shape that changes, "
    "or the jitted function is made inside the loop."
)


class Classifier:
    """What classifies functions. Most have the role `other`, as a data pipeline's do, and run as they are."""

    def __init__(self, agent: Agent, models: Models, updates: Updates) -> None:
        self._agent = agent
        self._models = models
        self._updates = updates
        self._shapes: frozenset[tuple[int, ...]] = frozenset()
        self._has_run: IdentityMap[bool] = IdentityMap()
        self._retracing = Retracing(agent, _RETRACED)

    def note_call(self, call: Call) -> None:
        """Classify the call's function if it is new, or if these arguments say more about one that had no role."""
        function = call.function
        if function.role == "other" or function.may_update:
            model, weights = self._models.among(call.arguments)
            hints = Hints(weights, bool(model and model.awaits_update), self._shapes)
            says_more = hints.awaits_update if function.may_update else hints[:-1] != (function.hints or ())[:-1]
            if (function.is_of_interest and function.hints is None) or (weights and says_more):
                self._classify(function, hints._replace(closes_over_weights=self._has_weights(function.closure)), model)
            if function.role == "other" and not function.taps:
                return
        if self._has_run.get(function):
            self._retracing.old_trace_called(function.name, function)
        elif function.jit_options:
            self._has_run[function] = True
            self._retracing.new_trace_called(function.name, function)

    def _has_weights(self, arrays: Sequence[Any]) -> bool:
        paths = paths_of(arrays) if arrays else ()
        return bool(self._models.among(arrays)[0]) or any(WEIGHTS.fullmatch(named(each)) for each in paths)

    def _classify(self, function: TracedFunction, hints: Hints, given: Model | None) -> None:
        function.classify(hints, self._models.claim_prefix)
        if log.is_on:
            log.note("jax", f"{function.name} has the role {function.role}. {function.gap}".strip())
        if function.gap:
            if function.roles.passes:
                self._agent.report_gap(function.gap, function.gap)
        elif function.role == "loop":
            body, _ = function.first_body
            if body.hints is None:
                self._classify(body, Hints(), None)
            function.set_model(body.model)
        else:
            weights = function.roles.weights
            if function.role == "step":  # A bias has the shape of too much else.
                shapes = {function.jaxpr.in_avals[each.place].shape for each in weights}
                self._shapes |= {each for each in shapes if each[1:]} or shapes
            if function.passes:
                names = tuple(each.name for each in weights)
                is_beside_another = given is not None and not any(each.place in hints.weights for each in weights)
                function.set_model(self._models.named(names) or self._add_model(names, is_beside_another))
            elif function.role == "update":
                function.set_model(given)
            if function.role in ("step", "update"):
                function.model.set_updater(function.role, function.optimizer)
            self._list(function)

    def _add_model(self, names: tuple[str, ...], is_beside_another: bool) -> Model:
        self._updates.notice_lost_weights()  # These may be an earlier model's, just updated and under other names.
        model = self._models.add(names)
        if not is_beside_another:  # A GAN's second model does not take over the counting of steps.
            self._agent.optimizer_made(model)
        self._agent.model_added(replaces_another=False)
        return model

    def _list(self, function: TracedFunction) -> None:
        """List its tensors. One that several functions compute is described by the one that trains."""
        listing = self._agent.listing
        if not function.passes:
            function.descriptions.keep_only_listed_data(listing.known)
        for info in function.descriptions.infos.values():
            known = listing.known(info.name)
            if known is None or (info.shape is not None and (known.shape is None or function.passes)):
                listing.declare(info)
