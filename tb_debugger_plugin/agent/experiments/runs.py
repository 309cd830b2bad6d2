"""Runs of one pass, each with something changed, and the tensors that are read from them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from ...schema.catalog import Line
from ...tensors.dtypes import Array
from ..contract import ForwardPass, Op, Operand
from ..values import Value
from .dataflow import Dataflow, Node, Sites, Tensor

_Read = TypeVar("_Read")


class Edit(NamedTuple):
    """What a run has in the place of the real pass's data."""

    batch: Sequence[Array] | None = None
    entry: tuple[Node, Tensor, Array] | None = None  # This op alone is given the array in the place of the tensor.


UNCHANGED = Edit()


class Run(Generic[_Read]):
    """One run, which has `read` the wanted tensors. Making it runs the pass, and may raise `CannotRun`."""

    def __init__(
        self,
        forward: ForwardPass,
        flow: Dataflow,
        wanted: Collection[Tensor],
        read: Callable[[Tensor, Value], _Read],
        edit: Edit = UNCHANGED,
        held: Mapping[Tensor, Array] = {},
        located: Collection[Node] = (),
    ) -> None:
        """The `held` tensors are made to stay as they were. The `located` ops have their stacks taken."""
        self.values: dict[Tensor, _Read] = {}
        self.stacks: dict[Node, tuple[Line, ...]] = {}
        self._flow, self._wanted, self._read, self._edit, self._held = flow, set(wanted), read, edit, held
        self._located = set(located)
        self._sites = Sites()
        self._node: Node | None = None
        forward.run_ops(self, edit.batch)
        # Where the data decides how often an op runs, as in a loop over experts, its calls cannot be paired.
        uneven = {key for key, count in flow.sites.counts.items() if self._sites.counts[key] != count}
        self.values = {it: each for it, each in self.values.items() if not (it.maker and it.maker.site[:2] in uneven)}

    def before(self, op: Op) -> Mapping[int, Array]:
        self._node = node = self._flow.nodes.get(self._sites.next(op))
        if node is None:
            return {}
        for tensor, operand in zip(node.inputs, op.inputs, strict=False):
            if tensor.maker is None and tensor in self._wanted and tensor not in self.values:
                self.values[tensor] = self._read(tensor, operand.value)
        if (entry := self._edit.entry) and entry[0] is node:
            return {node.inputs.index(entry[1]): entry[2]}
        return {}

    def after(self, op: Op, outputs: Sequence[Operand]) -> Mapping[int, Array]:
        if (node := self._node) is None:
            return {}
        if node in self._located:
            self.stacks[node] = op.stack()
        replaced: dict[int, Array] = {}
        for place, (tensor, operand) in enumerate(zip(node.outputs, outputs, strict=False)):
            value = operand.value
            if tensor in self._held and value.shape == tensor.shape:
                value = Value(replaced.setdefault(place, self._held[tensor]))
            if tensor in self._wanted:
                self.values[tensor] = self._read(tensor, value)
        return replaced
