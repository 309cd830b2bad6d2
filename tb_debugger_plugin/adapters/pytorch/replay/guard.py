"""The guard, which sees each op of a replay before it runs and keeps it from touching the real program."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .. import memory, private
from ..origins.op_kinds import OpKind
from ..values import is_readable, tensors_in

_POINT_TO_POINT = re.compile("send|recv|p2p")  # Ranks that wait for each other ahead of these would never meet.


class CannotReplay(BaseException):
    """The refusal of what is not safe to do twice. It is no Exception, so that no model swallows it."""


class Guard:
    """The keeper of what a replay's ops overwrite, unless the replay made that tensor itself."""

    def __init__(self, all_ranks_enter: Callable[[], bool] | None = None, saves: bool = True) -> None:
        """`all_ranks_enter` is asked ahead of each collective op."""
        self.has_met_real_graph = False  # A backward pass would then run into the program's own graph.
        self._all_ranks_enter = all_ranks_enter
        self._saves = saves
        self._first_node = private.next_sequence_number()
        self._own: dict[int, StorageWeakRef] = {}
        self._saved: dict[tuple[Any, ...], tuple[Any, Any, Any]] = {}

    def before(self, kind: OpKind, args: Any, kwargs: Any) -> None:
        if kind.role == "collective" and _POINT_TO_POINT.search(kind.name):
            raise CannotReplay("it sends tensors from one rank to another")
        if kind.role == "collective" and not (self._all_ranks_enter and self._all_ranks_enter()):
            raise CannotReplay("it uses a collective op, to which the other ranks' replays have not come")
        if kind.role == "nothing":
            return
        if torch.is_grad_enabled() and self._saves:
            self.has_met_real_graph |= any(map(self._has_real_graph, tensors_in(args)))
        places = (*kind.written, 3, 4) if kind.is_batch_norm else kind.written
        targets = [kwargs.get(each) if isinstance(each, str) else args[each : each + 1] for each in places]
        for tensor in tensors_in(targets) if self._saves else ():
            key = (tensor.data_ptr(), tensor.shape, tensor.stride()) if self._is_real(tensor) else None
            if key and key not in self._saved:
                self._saved[key] = tensor, memory.copy_anywhere(tensor.detach()), private.version_keeper(tensor)

    def after(self, kind: OpKind, args: Any, result: Any) -> None:
        given = {private.storage_key(each) for each in tensors_in(args) if _is_dense(each)}
        for tensor in filter(_is_dense, tensors_in(result)):
            if (key := private.storage_key(tensor)) not in given and not kind.written:
                self._own[key] = StorageWeakRef(tensor.untyped_storage())

    def _is_real(self, tensor: Any) -> bool:
        return _is_dense(tensor) and private.storage_key(tensor) not in self._own

    def _has_real_graph(self, tensor: Any) -> bool:
        """Return whether its graph is the program's. Each thread numbers from 0, so an old number does not tell."""
        base = private.viewed(tensor)
        nodes = (each.grad_fn for each in (tensor, base) if each is not None)
        is_old = all(node is not None and private.sequence_number(node) < self._first_node for node in nodes)
        return is_old and self._is_real(tensor)

    def undo(self) -> None:
        """Put back what was overwritten. It can be called again, after code that writes to the same tensors."""
        with private.unobserved(), torch.inference_mode():
            for tensor, earlier, version in reversed(self._saved.values()):
                with version:
                    if tensor.shape == earlier.shape:
                        tensor.data.copy_(earlier)


def _is_dense(tensor: Any) -> bool:
    return private.has_plain_storage(tensor) and is_readable(tensor)
