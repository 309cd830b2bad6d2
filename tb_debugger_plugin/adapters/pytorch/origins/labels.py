"""What the user knows an op's inputs as: a weight, a buffer, a layer's output or the model's input."""

from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from .. import private
from ..models import Models
from ..values import is_readable, tensors_in

_DERIVED = "computed from "


class Labels:
    """The names of the tensors of one replay, or of one traced step."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._state: dict[int, str] | None = None  # By address, since weights may be views of one flat tensor.
        self._named: dict[int, tuple[StorageWeakRef, str]] = {}  # By storage.

    def afresh(self) -> "Labels":
        return Labels(self._models)

    def name(self, item: Any, label: str) -> None:
        """Name the tensors in it that have no name yet."""
        for tensor in filter(_is_plain, tensors_in(item)):
            if not self.of(tensor):
                self._named[private.storage_key(tensor)] = StorageWeakRef(tensor.untyped_storage()), label

    def op_ran(self, args: Any, result: Any, writes: bool) -> None:
        """Name what comes of one weight or buffer alone, such as its cast, or a variance with an epsilon added."""
        if writes and _is_plain(result):
            self._named.pop(private.storage_key(result), None)
        if (
            len(inputs := list(tensors_in(args))) == 1
            and (label := self.of(inputs[0]))
            and not label.startswith("the ")
        ):
            self.name(result, _DERIVED + label.removeprefix(_DERIVED))

    def of(self, tensor: Any) -> str:
        if not _is_plain(tensor):
            return ""
        if self._state is None:
            roots = self._models.roots()
            state = [(each, name) for root, prefix in roots for name, each in root.named_buffers(prefix)]
            shards = ((private.local_shard(each), name) for each, name in [*state, *self._models.weight_names.items()])
            self._state = {each.data_ptr(): name for each, name in shards if _is_plain(each)}
        return self._state.get(tensor.data_ptr()) or self._named.get(private.storage_key(tensor), (None, ""))[1]


def _is_plain(tensor: Any) -> bool:
    return is_readable(tensor) and private.has_plain_storage(tensor) and bool(tensor.numel())
