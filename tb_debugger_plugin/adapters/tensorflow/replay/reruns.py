"""Running a recorded pass again on a changed batch. None of the program's Python runs, and no variable changes."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ....agent.contract import Outcome
from ....schema.catalog import TensorInfo
from .. import private
from ..graphs.annotations import OpContext, layers_among
from ..graphs.functions import Function
from ..graphs.interpreter import Scope
from ..recording.records import Record, RecordedCall, RecordedOp
from ..values import FreedTensor, flaws_of
from .call_replay import CallReplay, CannotReplay, Reached
from .training_passes import Changed, TrainingPass

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "LookupTableFindV2")


class _BadGradient(Exception):
    """A gradient op has given a NaN or an Inf, in a run that has no target."""


class PassRun:
    """One run of a pass's records. Only those that a changed tensor reaches are run, and only as far as the target."""

    def __init__(
        self, real: TrainingPass, changed: Changed, target: Any, kept: Iterable[Any] = (), keeps_layers: bool = False
    ) -> None:
        """If the pass did not compute the `target`, which may be a sum over passes, any bad gradient ends the run."""
        self.changed = dict(changed)  # The target and the `kept` tensors stay in it. Others go after their last use.
        self.layer_outputs: dict[str, Any] = {}  # Those inside compiled calls, with `keeps_layers`.
        makers = (place for place, each in enumerate(real.records) if any(one is target for one in each.results))
        last = next(makers, None)
        self._records = real.records if last is None else real.records[: last + 1]  # No later use keeps a tensor.
        self._target = None if last is None else id(target)
        self._sources = set(changed)
        self._kept = set(map(id, kept))
        self._keeps_layers = keeps_layers

    def outcome(self) -> Outcome | None:
        """Run, and return whether the target is non-finite, or None if the change does not reach it."""
        last_use = {id(each): record for record in self._records for each in record.inputs}
        for record in self._records:
            try:
                self._run(record)
            except _BadGradient:
                return Outcome(has_fault=True)
            if self._target in self.changed:
                return Outcome(has_fault=bool(flaws_of(self.changed[self._target])))
            for key in map(id, record.inputs):
                if last_use[key] is record and key not in self._sources and key not in self._kept:
                    self.changed.pop(key, None)
        return Outcome() if self._target is None else None

    def _run(self, record: Record) -> None:
        results = record.results
        is_affected = any(id(each) in self.changed for each in (*record.inputs, *results))
        if isinstance(record, RecordedCall):
            with suppress(Reached):
                outputs = _CallRerun(record, self).run_call() if is_affected else []
                self.changed |= zip(map(id, record.outputs), outputs, strict=False)
        elif (is_affected or FreedTensor in map(type, results)) and self._sources.isdisjoint(map(id, results)):
            outputs = self._execute(record)
            self.changed |= zip(map(id, results), outputs, strict=False)
            self.op_ran(record.context, outputs)

    def op_ran(self, context: OpContext, outputs: list[Any]) -> None:
        if self._target is None and context.phase == "backward" and any(map(flaws_of, outputs)):
            raise _BadGradient

    def computed_in_call(self, infos: Iterable[TensorInfo], real: Any, tensor: Any) -> None:
        """Take a tensor from inside a call. `real` is what the real call exported in its place, or None."""
        if self._keeps_layers:
            self.layer_outputs |= dict.fromkeys(layers_among(infos), tensor)
        if real is not None and (id(real) in self._kept or id(real) == self._target):
            self.changed[id(real)] = tensor
            if id(real) == self._target:
                raise Reached

    def _execute(self, op: RecordedOp) -> list[Any]:
        """Run an eager op again. A random one keeps its first draw, and a write is left out."""
        if op.type in _READS or not private.op_definition(op.type).is_stateful:
            inputs = [self.changed.get(id(each), each) for each in op.inputs]
            if FreedTensor in map(type, inputs):
                raise CannotReplay("an input was not kept")
            return private.run_op(op.type, inputs, op.attributes or (), len(op.outputs))
        if op.outputs and not op.type.startswith(("Random", "TruncatedNormal", "Rng")):
            raise CannotReplay(f"running {op.type} again could disturb the program")
        return []


class _CallRerun(CallReplay):
    """A compiled call's share of a `PassRun`."""

    def __init__(self, real: RecordedCall, run: PassRun) -> None:
        super().__init__(real.with_tensors(run.changed))
        self._real, self._run = real, run

    def computed(self, function: Function, reference: str, tensor: Any, scope: Scope) -> None:
        real = self._real.exported.get((*scope.path, reference))
        self._run.computed_in_call(function.listed.get(reference, ()), real, tensor)

    def run_node(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        outputs = super().run_node(function, node, inputs, scope)
        self._run.op_ran(scope.context, outputs)
        return outputs
