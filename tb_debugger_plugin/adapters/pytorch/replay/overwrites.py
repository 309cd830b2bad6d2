"""Telling a replay's result that differs from one that the program has overwritten without PyTorch's knowledge."""

from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from .. import private
from ..unregistered.notes import checksum
from ..values import storage_of, tensors_in


class Overwrites:
    """The results that are unlike the program's, until the replay has shown why.

    A kernel may write to a tensor and bump no version, as Liger's cross entropy leaves the gradients in the logits.
    """

    def __init__(self) -> None:
        self._unlike: list[tuple[Any, int | None]] = []
        self._given: dict[int, StorageWeakRef] = {}  # The reference keeps another storage from getting the same key.

    def note_unlike(self, replayed: Any) -> None:
        with private.unobserved():
            self._unlike.append((replayed.detach(), checksum(replayed)))

    def given_to_function(self, args: Any) -> None:
        """Note a custom Function's arguments. Its `backward` may write to them, and not every replay runs that."""
        with private.unobserved():
            for tensor in tensors_in(args) if not private.is_transformed() else ():
                if private.has_plain_storage(tensor) and (key := storage_of(tensor)):
                    self._given[key] = StorageWeakRef(tensor.untyped_storage())

    def settle(self) -> bool:
        """Return whether some result differs that neither the replay has overwritten since, nor a Function may have."""
        unlike, self._unlike = self._unlike, []
        with private.unobserved():
            return any(storage_of(each) not in self._given and checksum(each) == then for each, then in unlike)
