"""Finding the forward op that made an autograd node, by the node's number. A backward op is blamed on it."""

import threading
from typing import Any, NamedTuple

from ....agent.stacks import RawStack
from .. import private
from ..threads import ThreadSet


class SeenOp(NamedTuple):
    """An op, and where it ran."""

    op: str
    stack: RawStack
    layer: str = ""


class ForwardOps:
    """The step's forward ops, in a table for each kind of thread, since every thread numbers its nodes from 0.

    The kinds are the thread that calls the model, `DataParallel`'s replicas, and autograd's own threads, on which
    checkpoints are computed again.
    """

    def __init__(self) -> None:
        self.replica_threads = ThreadSet()
        self.callers = ThreadSet()  # These have started a backward pass from outside any other.
        self.nested = ThreadSet()  # These are running a backward pass inside another, over nodes of their own.
        self._model: dict[int, SeenOp] = {}
        self._replicas: dict[int, SeenOp] = {}
        self._autograd: dict[int, SeenOp] = {}

    def __len__(self) -> int:
        return len(self._model) + len(self._replicas) + len(self._autograd)

    def clear(self) -> None:
        self._model, self._replicas, self._autograd = {}, {}, {}

    def own(self) -> dict[int, SeenOp]:
        thread = threading.get_ident()
        if thread in self.replica_threads:
            return self._replicas
        return self._autograd if thread not in self.callers and private.in_backward() else self._model

    def of(self, node: Any) -> SeenOp:
        number, name = private.sequence_number(node), node.name()
        # An in-place op on a view is wrapped in a node made just after its own.
        wraps = "CopySlices" in name
        nearby = range(number - 1, number - 4, -1) if wraps else [number]
        tables = [self.own()] if threading.get_ident() in self.nested else []
        tables += [self._model, self._replicas, self._autograd]
        found = [table[each] for each in nearby for table in tables if each in table]
        alike = (each for each in found if name.lower().startswith(each.op.replace("_", "")))
        seen = next(alike, None) or next(iter(found), SeenOp(name, []))
        is_builtin = wraps or name[-1].isdigit()  # Else the node of a custom Function, which names it best.
        return seen if is_builtin else seen._replace(op=name)
