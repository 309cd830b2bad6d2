"""Putting aside, as a variant runs, what is needed to finish its call without it: a failed call returns nothing.

That is what the variables held before, and the result of each op that must not run twice, such as taking a batch.
They go into TensorFlow's staging areas, which copy nothing. A call that succeeds ends by emptying them.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .. import devices, private
from .function_defs import add_constant, add_node, must_run
from .functions import Function

_NUMBERS = itertools.count()


class _Area(NamedTuple):
    name: str
    device: str
    dtypes: list[int]


class Staging:
    """The staging areas of one variant. It adds the nodes that fill them, and takes the tensors out after a failure."""

    def __init__(self) -> None:
        self.effects: set[str] = set()  # The names of the nodes that must not run twice.
        self.misses_effects = False  # Some of those are in a loop, or involve other processes, and leave nothing.
        self._areas: dict[Hashable, _Area] = {}

    def put(
        self, definition: Any, key: Hashable, tensors: Sequence[tuple[str, int]], device: str, after: Sequence[str] = ()
    ) -> str:
        """Add a node that puts the tensors aside under the key, and return a control input on it."""
        tensors = tensors or [(add_constant(definition, False, tf.bool, device), tf.bool.as_datatype_enum)]
        area = _Area(f"tb_debugger_staging_{next(_NUMBERS)}", device, [dtype for _, dtype in tensors])
        node = _add(definition, "Stage", self._areas.setdefault(key, area), [*(each for each, _ in tensors), *after])
        return f"^{node.name}"

    def put_effect(self, definition: Any, function: Function, node: Any, in_loop: bool) -> bool:
        """Note a node that must not run twice, and return whether its results could be put aside."""
        self.effects.add(node.name)
        if in_loop or node.op.startswith(("Collective", "Nccl")):
            self.misses_effects = True
            return False
        results = [(reference, dtype.as_datatype_enum) for reference, dtype in function.outputs(node)]
        self.put(definition, (function.name, node.name), results, node.device or devices.HOST, [f"^{node.name}"])
        return True

    def empty(self, definition: Any, after: str) -> None:
        """Add the nodes that end a call which has succeeded."""
        for area in self._areas.values():
            _add(definition, "StageClear", area, [after])

    def take(self) -> dict[Hashable, list[list[Any]]]:
        """Take what a failed call has left under each key, in the order that it was put there."""
        found = {}
        for key, area in self._areas.items():
            with private.unobserved(), tf.device(area.device):
                where = {"dtypes": [tf.as_dtype(each) for each in area.dtypes], "shared_name": area.name}
                if count := int(tf.raw_ops.StageSize(**where)):
                    found[key] = [list(tf.raw_ops.Unstage(**where)) for _ in range(count)]
        return found


def _add(definition: Any, op: str, area: _Area, inputs: Sequence[str]) -> Any:
    node = add_node(definition, op, inputs, area.device, dtypes=area.dtypes)
    node.attr["shared_name"].s = area.name.encode()
    must_run(definition, node.name)
    return node
