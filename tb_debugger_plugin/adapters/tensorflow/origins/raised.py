"""This runs a call that has raised again, as far as the op that raised, to show what went into that op."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ....agent.faults.examples import Blame, blame
from ....agent.faults.origins import Flow, TracedOp
from ....agent.values import Flaws
from ...common.identity import IdentityMap
from ..graphs.annotations import Setting, annotations_of
from ..graphs.functions import Function, Key, is_random
from ..graphs.wrapper import written_variables
from ..values import lines_of
from .entries import Called, numbers_of
from .passes import Pass
from .replay import Shown
from .rerun import CannotReplay, Rerun


class FailedCall(Rerun):
    """Nothing is shown that follows from a new random draw, or from a variable that the real call may have changed."""

    def __init__(self, called: Called, shown: Shown | None = None) -> None:
        super().__init__(called)
        self.batch: dict[str, Any] = {}
        self.op: TracedOp | None = None
        self._shown = shown
        self._differs: IdentityMap[bool] = IdentityMap()
        for place in written_variables(called.function, called.inputs).keys() - called.earlier.keys():
            self._differs[called.inputs[place]] = True

    def run(self) -> bool | None:
        """Says whether the error comes again, and gives None if the call cannot be run."""
        error = self.called.error() if self.called.error else None
        try:
            self.call(self.called.function, self.called.inputs, (), self.called.setting)
        except CannotReplay:
            return None
        except tf.errors.OpError as again:
            # The real call may name another node: its ops run side by side, and some are fused or folded away.
            self.op = self.op if type(again) is type(error) else None
            return self.op is not None or None
        return False

    def recorded(self, function: Function, node: Any, path: Key | None) -> list[Any] | None:
        return self.called.effects.get((function.name, node.name)) or super().recorded(function, node, path)

    def computed(self, function: Function, reference: str, tensor: Any, path: Key | None) -> None:
        for info in () if self._differs.get(tensor) else function.listed.get(reference, ()):
            if info.kind in ("input", "labels") and path is not None:
                self.batch[info.name] = tensor
            if self._shown and (info.kind != "layer_input" or self._shown.has_spare_room):
                self._shown.keep(info.name, tensor, self.called.moment)

    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        try:
            if node.op == "Assert":  # It gives nothing, so a replay would leave it out.
                tf.raw_ops.Assert(condition=inputs[0], data=inputs[1:])
            outputs = super().run_node(function, node, inputs, path, setting)
        except tf.errors.OpError:
            self.op = self._traced(function, node, inputs, setting)
            raise
        if is_random(node) or (node.op != "Shape" and any(map(self._differs.get, inputs))):
            for each in outputs:
                self._differs[each] = True
        return outputs

    def _traced(self, function: Function, node: Any, inputs: list[Any], setting: Setting) -> TracedOp:
        op = setting.forward if isinstance(setting.forward, tf.Operation) else function.op(node.name)
        known = (None if self._differs.get(each) else each for each in inputs)
        given = (self.copies[id(each)].read_value() if id(each) in self.copies else each for each in known)
        flows = [Flow(Flaws(), numbers_of(each)) for each in given]
        layer = annotations_of(op.graph).setting_of(op).layer or setting.layer
        return TracedOp(op.type, node.op, setting.phase, lines_of(op.traceback), Flaws(), None, flows, layer=layer)


def rows_that_raise(called: Called, op: TracedOp, guilty: Pass, size: int) -> Blame:
    """Runs the call with some rows replaced by others, until it is clear which of them it cannot take."""

    def trial(rows: Sequence[int]) -> bool | None:
        return FailedCall(called.with_tensors(guilty.rearranged(rows))).run()

    return blame([op], size, trial if guilty.by_row else None)
