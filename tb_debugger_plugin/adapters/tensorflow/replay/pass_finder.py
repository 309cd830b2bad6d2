"""Picking a pass out of the journal, and offering the agent its batch, its rows and a way to run it again."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from ....agent.contract import Agent, Batch, Measure, Outcome, RecordedPass, ReplayedPass
from ....agent.contract.reruns import NO_ROWS
from .. import private
from ..capture.variables import Variables
from ..recording.earlier_values import seeds_before
from ..recording.recorder import Recorder
from ..recording.records import RecordedCall, RecordedOp
from ..restoring import GLOBAL_GENERATOR
from ..values import TensorValue, has_numbers, numbers_of
from .call_replay import ShownTensors
from .origin_replay import OriginReplay
from .provenance import Provenance
from .reruns import PassRun
from .training_passes import Changed, TrainingPass, passes_of


class PassFinder:
    """The reader of the journal's passes. A healthy step pays nothing for it, unless the agent asks for its batch."""

    def __init__(self, agent: Agent, recorder: Recorder, variables: Variables) -> None:
        self._agent, self._recorder, self._variables = agent, recorder, variables
        self._journal = recorder.journal
        self.is_shared = False

    def strategy_ran(self, is_shared: bool) -> None:
        """Note whether the latest strategy shares a batch out among several replicas in this process."""
        self.is_shared = is_shared

    def pass_with(self, record: object, batches: Mapping[RecordedCall, Mapping[str, Any]]) -> TrainingPass:
        """Return the record's pass, or else the last. `batches` has the inputs and labels that replays have met."""
        passes = passes_of(self._journal.unbroken(), self._agent.moment)
        found = next((each for each in passes if record in each.records), passes[-1])
        named = self._recorder.arguments.at(found.moment)
        for call in found.calls:
            if call.moment.batch == found.moment.batch:
                named |= batches.get(call, {})
        return replace(found, named=named, is_shared=self.is_shared, parts=self._agent.moment.part + 1)

    def is_pass_open(self) -> bool:
        """Return whether a training pass has begun and not ended. After one, an error may be from the next batch."""
        begun = itertools.takewhile(lambda each: not each.ends_pass, reversed(self._journal.current_step()))
        return any(each.is_in_forward_pass for each in begun) and self._agent.moment.batch is None

    def blame(self, guilty: TrainingPass) -> Batch | None:
        """Mark the pass in the journal as the one that went wrong, and return its batch."""
        self._journal.blame(guilty.records)
        seeds = seeds_before(guilty.records)
        names = {id(handle): f"tensorflow/{name}" for handle, name in self._variables.handle_names.items()}
        generators = {names[key]: seed for key, seed in seeds.items() if key in names}
        if (shared := private.global_generator()) and id(shared.state.handle) in seeds:
            generators[GLOBAL_GENERATOR] = seeds[id(shared.state.handle)]
        tensors = guilty.tensors()
        return Batch(tensors, guilty.moment, generators) if tensors else None

    def latest_pass(self) -> RecordedPass | None:
        return None if self.is_shared else self._measurable(self.pass_with(None, {}))

    def highest_pass(self, measure: Measure) -> ReplayedPass:
        """Replay the pass with the highest loss or, for the gradients' norm, with the largest gradient."""
        journal = self._journal
        candidates, size_of = (journal.losses, _total) if measure == "loss" else (journal.gradients, _norm)
        highest = max(candidates, key=size_of, default=None)
        maker = next((each for each in journal.unbroken() if any(one is highest for one in each.results)), None)
        if maker is None:
            return ReplayedPass("the ops of this step were not kept")
        spill = self._agent.setup.spill
        shown = ShownTensors(spill)
        batches = {}
        for call in self.pass_with(maker, {}).calls:
            if call.function.roles:
                provenance = Provenance(self._variables.handle_names.get, spill.keep)
                replay = OriginReplay(call, provenance, shown, is_running=call is journal.checked_call, asks_xla=False)
                if replay.run(call.exported[call.checked[0]] if call.checked else None):
                    shown = ShownTensors(spill)
                batches[call] = replay.batch
        guilty = self.pass_with(maker, batches)
        eager = [(name, numbers_of(each)) for name, each in self._eager_outputs(guilty).items()]
        tensors = [*shown.tensors.values(), *((name, value, guilty.moment) for name, value in eager if value)]
        found = ReplayedPass(batch=self.blame(guilty), tensors=tensors, passes=len(journal.losses))
        if measure != "loss" and guilty.moment.part:
            return found._replace(why_not="its gradients are a sum over several passes")
        return found._replace(recorded=self._measurable(guilty)) if guilty.by_row else found._replace(why_not=NO_ROWS)

    def _measurable(self, found: TrainingPass) -> RecordedPass:
        """Offer to run the pass as far as its highest loss, or as far as its largest gradient, which stands for all."""
        loss = max(found.own(self._journal.losses), key=_total, default=None)
        gradient = cache(lambda: max(found.own(self._journal.gradients), key=_norm, default=None))

        def rerun(changed: Changed, gradients: bool, outputs: bool) -> Outcome | None:
            target = gradient() if gradients else loss
            eager = self._eager_outputs(found) if outputs else {}
            run = PassRun(found, changed, target, [loss, *eager.values()], keeps_layers=outputs)
            if target is None or run.outcome() is None:
                return None
            layers = {name: run.changed.get(id(each), each) for name, each in eager.items()} | run.layer_outputs
            return Outcome(
                _total(run.changed[id(loss)]) if id(loss) in run.changed else None,
                _norm(run.changed[id(target)]) if gradients else None,
                {name: value for name, each in layers.items() if (value := numbers_of(each))},
            )

        return replace(found, rerun=rerun)

    def _eager_outputs(self, found: TrainingPass) -> dict[str, Any]:
        """Return the layers' outputs. While nothing is tapped none is named, and a layer's last op stands in."""
        outputs: dict[str, Any] = {}
        for op in found.records:
            if not (isinstance(op, RecordedOp) and op.is_in_forward_pass and op.outputs) or op.type == "ReadVariableOp":
                continue
            output = op.outputs[0]
            info = self._agent.listing.known(op.context.layer)
            if self._agent.demand.taps:
                outputs |= dict.fromkeys(self._recorder.ops.layers_of(output), output)
            elif info and has_numbers(output.dtype) and (info.shape or ())[1:] == tuple(output.shape)[1:]:
                outputs[info.name] = output
        return outputs


def _total(loss: Any) -> float:
    return float(TensorValue(loss).numpy().astype(float).sum())


def _norm(gradient: Any) -> float:
    return TensorValue(gradient).norm() if gradient.dtype.is_floating else 0.0
