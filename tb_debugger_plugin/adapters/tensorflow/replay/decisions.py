"""Finding out what a compiled call did with a model's bad output, of which nothing shows in its results."""

from contextlib import suppress
from typing import Any

import tensorflow as tf

from ..graphs.functions import DECISIONS, Function
from ..graphs.interpreter import Scope
from ..recording.records import RecordedCall
from ..values import is_bad_output
from .call_replay import CallReplay, CannotReplay, Reached


class _Search(CallReplay):
    """A replay that ends at the first op which decides something by a bad tensor, once a model has given one."""

    has_met_output = False

    def computed(self, function: Function, reference: str, tensor: Any, scope: Scope) -> None:
        self.has_met_output |= reference in function.model_outputs and is_bad_output(tensor)

    def run_node(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        if self.has_met_output and deciding_input(node, inputs) is not None:
            raise Reached
        return super().run_node(function, node, inputs, scope)


def deciding_input(node: Any, inputs: list[Any]) -> Any:
    """Return the bad tensor by which the node decides something, or None."""
    return next(filter(is_bad_output, inputs), None) if node.op.startswith(DECISIONS) else None


def is_cleaned(call: RecordedCall) -> bool:
    """Return whether a replay shows that the function has removed it."""
    search = _Search(call)
    with suppress(Reached, CannotReplay, tf.errors.OpError):
        search.run_call()
        return search.has_met_output
    return False
