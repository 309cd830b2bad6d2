"""The check of a call: its summary is read, and the agent is handed the evidence on the update."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ....agent.contract import Agent, FrameworkAdapter, Suspect, Update
from ....agent.faults.nonfinite.handled import Results
from ....agent.faults.nonfinite.origins import HELD_SINCE, TracedOp, chain_to
from ....agent.stacks import current_stack
from ....schema.moment import Moment
from .. import private
from ..running.call import Call
from ..running.models import Model
from ..running.summary import Verdict, read_summary, read_verdict
from ..running.variants import Result, unrolled
from ..tracing.taps import TapSpec
from ..values import flaws_of, sum_of_squares
from .outputs import OutputChecks
from .replay import Replay

_MOST_TRACED = 4  # A buffer that goes bad and recovers all the time is meant to.


class CheckedCall(NamedTuple):
    """A call with what was known of it at its check."""

    call: Call
    first_pass: int  # The number of its first pass within the step.
    loss: float | None
    spoiled: Mapping[str, TracedOp]  # By their names, earlier calls' ops have spoiled these buffers.


class Evidence(NamedTuple):
    """What a `Suspect` holds here. Without a call, it is a weight that eager code has computed."""

    array: Any
    checked: CheckedCall | None = None
    spec: TapSpec | None = None  # Without one, it is among the call's outputs.
    place: int = 0  # Its place among those, or among the tap's tensors.


class _Pending(NamedTuple):
    """Gradients that are not finite, and whose update has yet to come."""

    losses: Sequence[Suspect]
    gradients: Sequence[Suspect]
    moment: Moment


class _Decision:
    """The `Rollback` of an update, which is easy: the program has not been given the new weights yet."""

    is_kept = True

    def take_back(self) -> None:
        """Do nothing, since the old weights are still the program's."""

    def finish(self, keep_update: bool) -> None:
        self.is_kept = keep_update


@private.compiled
def _total(arrays: Sequence[Any]) -> Any:
    return sum(map(sum_of_squares, arrays))


class Checks:
    """The checks of updates. A healthy call costs one small read, and any other is run again for its tensors."""

    def __init__(self, agent: Agent, adapter: FrameworkAdapter) -> None:
        self.current: CheckedCall | None = None  # The agent is judging this one.
        self.has_overflowed = False  # The latest pass was not finite.
        self.spoiled: dict[str, TracedOp] = {}
        self._buffers_traced = 0
        self.outputs = OutputChecks(agent, adapter)
        self._agent = agent
        self._adapter = adapter
        self._pending: dict[Model, _Pending] = {}

    def check(self, call: Call, result: Result, first_pass: int) -> tuple[Result, bool]:
        """Return the result that has been checked, and whether its update is to be kept."""
        function = call.function
        if function.outputs:
            self.outputs.judge(call, found := read_verdict(result.summary))
            if found >= Verdict.BAD:
                return result, True
        decision = _Decision()
        update = read_summary(function, result.summary, decision)
        if not update.is_finite and not call.is_edited and function.jit_options:
            result = call.run_again(function.checked_specs)
            update = read_summary(function, result.summary, decision)
        if function.passes:
            self.has_overflowed = not update.is_finite
        self.current = CheckedCall(call, first_pass, update.loss, self.spoiled)
        try:
            if not update.is_finite or (function.role == "update" and function.model in self._pending):
                self._judge(self.current, result, update._replace(is_finite=False))
            elif function.passes:
                self._agent.faults.check(self._adapter, update)
        finally:
            self.current = None
        if function.running_buffers and decision.is_kept:
            self._trace_buffers(call, read_verdict(result.summary))
        return result, decision.is_kept

    def _trace_buffers(self, call: Call, verdict: Verdict) -> None:
        """Find the ops that have spoiled buffers while the call is at hand, for the audit or a later fault to name."""
        running = call.function.running_buffers
        for slot, _ in running if self.spoiled else ():
            if slot.name in self.spoiled and not flaws_of(call.arguments[slot.place]):
                del self.spoiled[slot.name]
        if verdict == Verdict.SPOILED_BUFFER and self._buffers_traced < _MOST_TRACED:
            self._buffers_traced += 1
            with self._agent.attempt("explain a NaN or Inf"):
                ends = Replay(call, self._agent.setup.spill, False, self.spoiled).sources_of_results()
                for slot, at in running:
                    if (end := ends[at]) and slot.name not in self.spoiled:
                        chain_to(end)[0].remark = HELD_SINCE.format(self._agent.moment.step)
                        self.spoiled[slot.name] = end

    def _judge(self, checked: CheckedCall, result: Result, update: Update) -> None:
        """Hand the agent the tensors behind a bad summary, unless the program deals with them, or still may."""
        call = checked.call
        function = call.function
        losses, gradients = _losses_and_gradients(checked, result)
        if (scale := function.optimizer.scale) is not None:
            self._report(losses, update._replace(gradients=gradients, scale=lambda: float(call.arguments[scale])))
            return
        if self._can_wait(call, gradients):
            call.keep_for_later(current_stack())
            self._pending.setdefault(function.model, _Pending(losses, gradients, self._agent.moment))
            return
        if function.role == "update" and (pending := self._pending.pop(function.model, None)):
            losses, gradients = list(pending.losses), list(pending.gradients)
        outputs = result.outputs(False)
        losses += [Suspect("loss", "loss", Evidence(outputs[at], checked, None, at)) for at in function.metrics]
        if function.role == "evaluation" or self._has_dealt_with_it(call, gradients, outputs):
            if bad := self._adapter.first_nonfinite([*losses, *gradients]):
                self._agent.faults.nonfinite_seen(self._adapter, bad._replace(kind="value"), id(function))
            return
        named = function.new_weights.items()
        weights = [Suspect("weight", name, Evidence(outputs[at], checked, None, at)) for at, name in named]
        if gradients or self._adapter.first_nonfinite(weights):
            self._report(losses, update._replace(gradients=gradients, weights=weights))

    def _can_wait(self, call: Call, gradients: Sequence[Suspect]) -> bool:
        """Return whether to leave bad gradients to their jitted update, which may clean them or never be called."""
        model = call.function.model
        has_jitted_update = call.function.role == "gradient" and model.updated_by == "update"
        return has_jitted_update and model.updater != "optimizer" and bool(self._adapter.first_nonfinite(gradients))

    def report_unused(self, models: Iterable[Model]) -> None:
        """Report the bad gradients of these models that no update has consumed."""
        for model in models:
            pending = self._pending.pop(model, None)
            if pending and (bad := self._adapter.first_nonfinite([*pending.losses, *pending.gradients])):
                self._agent.faults.nonfinite_seen(self._adapter, bad._replace(kind="value"), id(model), pending.moment)

    def _report(self, losses: Sequence[Suspect], update: Update) -> None:
        for each in losses:
            self._agent.faults.loss_computed(self._adapter, each.tensor)
        self._agent.faults.check(self._adapter, update)

    def _has_dealt_with_it(self, call: Call, gradients: Sequence[Suspect], outputs: Sequence[Any]) -> bool:
        """Return whether the step has dropped or cleaned its bad gradients itself, as `optax.apply_if_finite` does."""
        if call.function.role == "gradient" or not self._adapter.first_nonfinite(gradients):
            return False
        # A buffer, such as a metric, trains nothing even if it has gone bad.
        results = (each.result for each in call.function.roles.state if each.kind != "buffer")
        ends = (outputs[each] for each in results if each is not None)
        return Results(lambda each: bool(flaws_of(each))).first_unhandled(ends) is None

    def check_written(self, model: Model, weights: Sequence[Any], can_drop: bool) -> bool:
        """Check the new weights that eager code has computed, and return whether they are to be dropped."""
        if not self._agent.demand.until_nan or model.is_skipping or not flaws_of(_total(weights)):
            self.report_unused([model])
            return False
        suspects = [Suspect("weight", name, Evidence(each)) for name, each in zip(model.names, weights, strict=True)]
        if (pending := self._pending.pop(model, None)) and (bad := self._adapter.first_nonfinite(suspects)):
            cause = self._adapter.first_nonfinite([*pending.losses, *pending.gradients])
            suspects = [bad._replace(tensor=(cause or bad).tensor)]
        decision = _Decision()
        self._agent.faults.check(self._adapter, Update(weights=suspects, rollback=decision if can_drop else None))
        return not decision.is_kept


def _losses_and_gradients(checked: CheckedCall, result: Result) -> tuple[list[Suspect], list[Suspect]]:
    function = checked.call.function
    tapped = result.tapped or (checked.call.run_again(function.checked_specs).tapped if function.checked_specs else ())
    losses: list[Suspect] = []
    gradients: list[Suspect] = []
    for spec, values in ((each.spec, each.values) for each, _ in unrolled(tapped)):
        if spec.role == "gradients":
            for at, name in enumerate(function.roles.weight_names[spec]):
                gradients.append(Suspect("gradient", f"{name}.grad", Evidence(values[at], checked, spec, at)))
        elif spec in function.checked_specs:
            losses.append(Suspect("loss", "loss", Evidence(values[0], checked, spec)))
    return losses, gradients
