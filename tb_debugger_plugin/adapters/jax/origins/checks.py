"""This reads a call's check, and hands the agent the evidence on an update."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ....agent.contract import Agent, FrameworkAdapter, Suspect, Update
from ....agent.stacks import current_stack
from ....schema.moment import Moment
from .. import private
from ..running.call import Call
from ..running.holdings import Model
from ..running.numbers import read_numbers
from ..running.variants import Result, unrolled
from ..tracing.taps import Point
from ..values import is_inexact, sum_of_squares, value_of_array


class Evidence(NamedTuple):
    """This is what a `Suspect` holds here. Without a call, it is a weight that eager code has computed."""

    array: Any
    call: Call | None = None
    point: Point | None = None  # Without one, it is among the call's results.
    place: int = 0  # This is its place among those, or among the point's tensors.


class _Awaited(NamedTuple):
    """These gradients are not finite, and the call that is to apply them has yet to come."""

    losses: Sequence[Suspect]
    gradients: Sequence[Suspect]
    moment: Moment


class _Verdict:
    """This is the `contract.Rollback` of an eager update whose new weights the program has not been given yet."""

    is_kept = True

    def take_back(self) -> None:
        """The old weights are still the program's."""

    def finish(self, keep_update: bool) -> None:
        self.is_kept = keep_update


@private.compiled
def _total(arrays: Sequence[Any]) -> Any:
    return sum(map(sum_of_squares, arrays))


def is_flawed(array: Any) -> bool:
    return bool(value_of_array(array).flaws())


class Checks:
    """A healthy call costs one small read. Any other is run again, for the tensors behind its numbers."""

    def __init__(self, agent: Agent, adapter: FrameworkAdapter) -> None:
        self.call: Call | None = None  # The agent is judging this one.
        self._agent, self._adapter = agent, adapter
        self._awaited: dict[Model, _Awaited] = {}

    def check(self, call: Call, result: Result) -> Result:
        """Gives the result that has been checked, and leaves the verdict in `call.is_kept`."""
        program = call.program
        update = read_numbers(program, result.numbers)
        if not update.is_finite and not call.is_edited and program.compilation:
            result = call.run_again(program.checked_points)
            update = read_numbers(program, result.numbers)
        self.call, call.loss = call, update.loss
        try:
            if not update.is_finite or (program.role == "update" and program.model in self._awaited):
                self._judge(call, result, update)
            elif program.passes:
                self._agent.faults.check(self._adapter, update._replace(rollback=call))
        finally:
            self.call = None
        return result

    def _judge(self, call: Call, result: Result, update: Update) -> None:
        agent, program, scale = self._agent, call.program, call.program.books.scale
        events = result.events or (call.run_again(program.checked_points).events if program.checked_points else ())
        losses, gradients = list[Suspect](), list[Suspect]()
        for met in (each for each, _ in unrolled(events) if each.point in program.checked_points):
            if met.point.info.kind == "loss":
                losses.append(Suspect("loss", "loss", Evidence(met.values[0], call, met.point)))
            elif met.point.role == "gradients":
                named = enumerate(zip(program.layout.weight_names[met.point], met.values, strict=True))
                gradients += [
                    Suspect("gradient", f"{name}.grad", Evidence(each, call, met.point, at))
                    for at, (name, each) in named
                ]
        if scale is not None:
            self._report(losses, Update(gradients, (), lambda: float(call.arguments[scale]), call, False, *update[5:]))
            return
        if self._can_wait(call, gradients):
            call.keep_for_later(current_stack())
            self._awaited.setdefault(program.model, _Awaited(losses, gradients, agent.moment))
            return
        if program.role == "update" and (awaited := self._awaited.pop(program.model, None)):
            losses, gradients = list(awaited.losses), list(awaited.gradients)
        outputs = result.outputs(False)
        losses += [Suspect("loss", "loss", Evidence(outputs[at], call, None, at)) for at in program.scalars]
        if program.role == "evaluation" or self._has_dealt_with_it(call, gradients, outputs):
            if bad := self._adapter.first_nonfinite([*losses, *gradients]):
                agent.faults.nonfinite_seen(self._adapter, bad._replace(kind="value"), id(program))
            return
        weights = [
            Suspect("weight", each.name, Evidence(outputs[at], call, None, at))
            for each in program.new_weights
            if (at := each.result) is not None
        ]
        if gradients or self._adapter.first_nonfinite(weights):
            self._report(losses, Update(gradients, weights, None, call, False, *update[5:]))

    def _can_wait(self, call: Call, gradients: Sequence[Suspect]) -> bool:
        """A jitted update can still be taken back, and it may clean the gradients, or the program may never call it."""
        model = call.program.model
        return (
            call.program.role == "gradient"
            and model.updated_by == "update"
            and bool(self._adapter.first_nonfinite(gradients))
        )

    def forgo(self, models: Iterable[Model]) -> None:
        """No update has consumed the bad gradients that these models were waiting to have applied."""
        for model in models:
            awaited = self._awaited.pop(model, None)
            if awaited and (bad := self._adapter.first_nonfinite([*awaited.losses, *awaited.gradients])):
                self._agent.faults.nonfinite_seen(self._adapter, bad._replace(kind="value"), id(model), awaited.moment)

    def _report(self, losses: Sequence[Suspect], update: Update) -> None:
        for each in losses:
            self._agent.faults.loss_computed(self._adapter, each.tensor)
        self._agent.faults.check(self._adapter, update)

    def _has_dealt_with_it(self, call: Call, gradients: Sequence[Suspect], outputs: Sequence[Any]) -> bool:
        """The step has dropped or cleaned its bad gradients itself, as `optax.apply_if_finite` does."""
        if call.program.role == "gradient" or not self._adapter.first_nonfinite(gradients):
            return False
        return not any(map(is_flawed, _learnt_state(call, outputs)))

    def check_written(self, model: Model, weights: Sequence[Any], can_drop: bool) -> bool:
        """Eager code has computed these new weights. This says whether they are to be dropped."""
        if not self._agent.demand.until_nan or model.is_dropping or not is_flawed(_total(weights)):
            self.forgo([model])
            return False
        self._awaited.pop(model, None)
        suspects = [Suspect("weight", name, Evidence(each)) for name, each in zip(model.names, weights, strict=True)]
        verdict = _Verdict()
        self._agent.faults.check(self._adapter, Update(weights=suspects, rollback=verdict if can_drop else None))
        return not verdict.is_kept


def _learnt_state(call: Call, outputs: Sequence[Any]) -> Iterator[Any]:
    """Gives the new weights and the optimizer's new state. A metric that has gone bad trains nothing."""
    for slot in call.program.layout.state:
        if slot.result is not None and slot.kind != "buffer" and is_inexact(outputs[slot.result].dtype):
            yield outputs[slot.result]
