"""Replaying a call that has raised, as far as the op that raised, to show what went into that op."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from ....agent.contract import FailedStep, Outcome
from ....agent.faults import examples
from ....agent.faults.nonfinite.origins import Flow, TracedOp
from ....agent.setup import Setup
from ....agent.values import Flaws
from ...common.identity import IdentityMap
from ..graphs.annotations import OpContext, context_of
from ..graphs.functions import Function, is_random
from ..graphs.interpreter import Scope
from ..graphs.wrapper import written_variables
from ..recording.journal import Journal
from ..recording.records import RecordedCall
from ..values import lines_of, numbers_of
from .call_replay import CallReplay, CannotReplay, ShownTensors
from .pass_finder import PassFinder


def failed_step(error: BaseException, journal: Journal, passes: PassFinder, setup: Setup) -> FailedStep | None:
    """Return what the journal can tell of the step that the error has ended."""
    journal.blame([])
    causes = [id(each) for each in (error, error.__cause__) if each]
    calls = (each for each in reversed(journal.records) if isinstance(each, RecordedCall))
    call = next((each for each in calls if each.error and id(each.error()) in causes), None)
    if call is None:
        batch = passes.blame(passes.pass_with(None, {})) if passes.is_pass_open() else None
        return FailedStep(batch=batch) if batch else None
    shown = ShownTensors(setup.spill)
    replay = _FailedCallReplay(call, shown if setup.shows_faults else None)
    replay.run()
    guilty = passes.pass_with(call, {call: replay.batch})
    batch = passes.blame(guilty)
    if replay.op is None:
        return FailedStep(batch=batch)
    guilty = replace(guilty, rerun=lambda rows, *_: _FailedCallReplay(call.with_tensors(rows)).run())
    return FailedStep(list(shown.tensors.values()), batch, replay.op, examples.find(guilty, [replay.op]))


class _FailedCallReplay(CallReplay):
    """A replay that shows nothing that follows from a new random draw, or from a variable that may have changed."""

    def __init__(self, recorded: RecordedCall, shown: ShownTensors | None = None) -> None:
        super().__init__(recorded, shown)
        self.op: TracedOp | None = None  # The one that raises.
        self._differs: IdentityMap[bool] = IdentityMap()
        for place in written_variables(recorded.function, recorded.inputs).keys() - recorded.earlier.keys():
            self._differs[recorded.inputs[place]] = True

    def run(self) -> Outcome | None:
        """Return whether the error comes again, or None if the call cannot be run."""
        error = self._recorded.error() if self._recorded.error else None
        try:
            self.run_call()
        except CannotReplay:
            return None
        except tf.errors.OpError as again:
            # The real call may name another node: its ops run side by side, and some are fused or folded away.
            self.op = self.op if type(again) is type(error) else None
            return Outcome(has_fault=True) if self.op else None
        return Outcome()

    def _real_outputs(self, function: Function, node: Any, scope: Scope) -> list[Any] | None:
        return self._recorded.effects.get((function.name, node.name)) or super()._real_outputs(function, node, scope)

    def computed(self, function: Function, reference: str, tensor: Any, scope: Scope) -> None:
        if not self._differs.get(tensor):
            super().computed(function, reference, tensor, scope)

    def run_node(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        try:
            if node.op == "Assert":  # It gives nothing, so a replay would leave it out.
                tf.raw_ops.Assert(condition=inputs[0], data=inputs[1:])
            outputs = super().run_node(function, node, inputs, scope)
        except tf.errors.OpError:
            self.op = self._traced(function, node, inputs, scope.context)
            raise
        if is_random(node) or (node.op != "Shape" and any(map(self._differs.get, inputs))):
            for each in outputs:
                self._differs[each] = True
        return outputs

    def _traced(self, function: Function, node: Any, inputs: list[Any], context: OpContext) -> TracedOp:
        op = context.forward if isinstance(context.forward, tf.Operation) else function.op(node.name)
        known = (None if self._differs.get(each) else each for each in inputs)
        given = (self._copies[id(each)].read_value() if id(each) in self._copies else each for each in known)
        flows = [Flow(Flaws(), numbers_of(each)) for each in given]
        layer = context_of(op).layer or context.layer
        return TracedOp(op.type, node.op, context.phase, lines_of(op.traceback), Flaws(), None, flows, layer=layer)
