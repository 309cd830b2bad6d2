"""This runs a pass again with some rows of its batch replaced by others, to see whether its fault comes again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import tensorflow as tf

from .. import private
from ..graphs.annotations import Setting
from ..graphs.functions import Function, Key
from .entries import Called, Dropped, Executed, flaws_of
from .passes import Pass
from .rerun import CannotReplay, Reached, Rerun

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "LookupTableFindV2")


class Trial:
    """It runs the recorded ops, so none of the program's Python code runs again, and no variable changes."""

    def __init__(self, guilty: Pass, suspect: Any) -> None:
        """If the pass did not compute the `suspect`, which may be a sum over passes, any bad gradient counts."""
        self._entries, self._rearranged = guilty.entries, guilty.rearranged
        self._suspect = (
            suspect if any(each is suspect for entry in self._entries for each in results_of(entry)) else None
        )
        self._last_use = {id(each): entry for entry in self._entries for each in entry.inputs}
        self._changed: dict[int, Any] = {}  # The key is the id of the tensor that the real pass had there.

    def __call__(self, rows: Sequence[int]) -> bool | None:
        with self._trying():
            self._changed = self._rearranged(rows)
            return self._run()
        return None

    def suspect_with(self, changes: Callable[[], dict[int, Any]]) -> Any:
        """Gives what the suspect becomes with these changes to the batch, or None if that cannot be computed."""
        with self._trying():
            self._changed = changes()
            self._run()
            return self._changed.get(id(self._suspect))
        return None

    def _trying(self) -> "ExitStack[bool]":
        stack: ExitStack[bool] = ExitStack()
        stack.callback(setattr, self, "_changed", {})
        stack.enter_context(suppress(CannotReplay, tf.errors.OpError))
        return stack

    def _run(self) -> bool | None:
        changed, sources = self._changed, set(self._changed)
        for entry in self._entries:
            results = results_of(entry)
            is_affected = any(id(each) in changed for each in (*entry.inputs, *results))
            if isinstance(entry, Called):
                if is_affected and self._call(entry):
                    return True
            elif (is_affected or Dropped in map(type, results)) and sources.isdisjoint(map(id, results)):
                changed |= dict(zip(map(id, results), outputs := self._execute(entry), strict=False))
                if self._suspect is None and entry.setting.phase == "backward" and any(map(flaws_of, outputs)):
                    return True
            if id(self._suspect) in changed:
                return bool(flaws_of(changed[id(self._suspect)]))
            for each in entry.inputs:
                if self._last_use[id(each)] is entry and id(each) not in sources:
                    changed.pop(id(each), None)
        return False if self._suspect is None else None

    def _given(self, entry: Executed | Called) -> list[Any]:
        inputs = [self._changed.get(id(each), each) for each in entry.inputs]
        if Dropped in map(type, inputs):
            raise CannotReplay("an input was not kept")
        return inputs

    def _execute(self, op: Executed) -> list[Any]:
        """A random op keeps its first draw, and a write is left out."""
        if op.type in _READS or not private.op_definition(op.type).is_stateful:
            return private.run_op(op.type, self._given(op), op.attributes or (), len(op.outputs or ()))
        if op.outputs and not op.type.startswith(("Random", "TruncatedNormal", "Rng")):
            raise CannotReplay(f"running {op.type} again could disturb the program")
        return []

    def _call(self, called: Called) -> bool:
        """Says whether a bad gradient has come up that counts."""
        rerun = _Following(called.with_tensors(self._changed), called, self._suspect)
        with suppress(Reached):
            outputs = rerun.call(called.function, rerun.called.inputs, (), called.setting)
            self._changed |= dict(zip(map(id, called.outputs), outputs, strict=True))
        self._changed |= rerun.found
        return rerun.has_bad_gradient


class _Following(Rerun):
    """It runs a call as far as the suspect."""

    def __init__(self, called: Called, real: Called, suspect: Any) -> None:
        super().__init__(called)
        self.found: dict[int, Any] = {}
        self.has_bad_gradient = False
        self._key = next((key for key, each in real.exported.items() if each is suspect), None)
        self._suspect = suspect

    def computed(self, function: Function, reference: str, tensor: Any, path: Key | None) -> None:
        if path is not None and (*path, reference) == self._key:
            self.found[id(self._suspect)] = tensor
            raise Reached

    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        outputs = super().run_node(function, node, inputs, path, setting)
        if self._suspect is None and setting.phase == "backward" and any(map(flaws_of, outputs)):
            self.has_bad_gradient = True
            raise Reached
        return outputs


def results_of(entry: Executed | Called) -> list[Any]:
    return [*(entry.outputs or ()), *(entry.exported.values() if isinstance(entry, Called) else ())]
