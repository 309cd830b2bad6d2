"""A call that fails returns nothing. So a variant puts aside, as it runs, what is needed to finish its call without it.

That is what the variables held before, and the result of each op that must not run twice, such as taking a batch.
They go into TensorFlow's staging areas, which copy nothing. A call that succeeds ends by emptying them.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .. import private
from .definitions import add_constant, add_node, must_run

_NUMBERS = itertools.count()


class _Area(NamedTuple):
    name: str
    device: str
    dtypes: list[int]


class Stash:
    """It adds the nodes that put tensors aside to one variant, and takes the tensors out after a failure."""

    def __init__(self) -> None:
        self.effects: set[str] = set()  # These are the names of the nodes that must not run twice.
        self.misses_effects = False  # Some of those are in a loop, or involve other processes, and leave no record.
        self._areas: dict[Hashable, _Area] = {}

    def put(
        self, definition: Any, key: Hashable, tensors: Sequence[tuple[str, int]], device: str, after: Sequence[str] = ()
    ) -> str:
        """Adds a node that puts the tensors aside under the key, and gives a control input on it."""
        tensors = tensors or [(add_constant(definition, False, tf.bool, device), tf.bool.as_datatype_enum)]
        area = _Area(f"tb_debugger_stash_{next(_NUMBERS)}", device, [dtype for _, dtype in tensors])
        node = _add(definition, "Stage", self._areas.setdefault(key, area), [*(each for each, _ in tensors), *after])
        return f"^{node.name}"

    def empty(self, definition: Any, after: str) -> None:
        """Adds the nodes that end a call which has succeeded."""
        for area in self._areas.values():
            _add(definition, "StageClear", area, [after])

    def take(self) -> dict[Hashable, list[list[Any]]]:
        """Gives what a failed call has left under each key, in the order that it was put there."""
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
