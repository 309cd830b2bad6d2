"""This copies the buffers that a forward pass can change, for Skip update and for a replay to start from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...tensors.limits import MIB
from ..common.identity import IdentityMap
from . import memory, private
from .values import TorchValue, is_readable

_COPIED_BYTES = 1024 * MIB
_Entry = tuple[Any, dict[str, Any] | None, str]


class _Saved(NamedTuple):
    tensor: Any
    copy: Any
    table: dict[str, Any] | None  # A module's buffers, in which the program may put another tensor under `name`.
    name: str


class Buffers:
    """It copies every buffer, since neither batch norm nor a write to `.data` bumps a version."""

    def __init__(self, on_overflow: Callable[[], None], is_elsewhere: Callable[[Any], bool]) -> None:
        """`is_elsewhere` says whether another thread is training a module, whose buffers are then left alone."""
        self.sources: list[Callable[[], Iterable[Any]]] = []  # These list buffers that no module registers.
        self.is_start_of_recording = False  # The copies are of the moment at which a replay would begin.
        self.is_of_this_step = False  # No update has been made since the copies were.
        self._owners: IdentityMap[bool] = IdentityMap()
        self._saved: list[_Saved] | None = None
        self._bytes = 0
        self._on_overflow, self._is_elsewhere = on_overflow, is_elsewhere

    def add_model(self, root: Any) -> None:
        """A model that is first called in the middle of a step joins that step's checkpoint."""
        for module in root.modules():
            if private.buffers_of(module) and not self._owners.get(module):
                self._owners[module] = True
                if self._saved is not None:
                    self._save(_entries(module))

    def add_source(self, source: Callable[[], Iterable[Any]]) -> None:
        """A source is added again when it has a new model, whose buffers then join this step's checkpoint."""
        if source not in self.sources:
            self.sources.append(source)
        if self._saved is not None:
            known = {id(each.tensor) for each in self._saved}
            self._save((tensor, None, "") for tensor in source() if id(tensor) not in known)

    def checkpoint(self) -> None:
        """Most steps have the same buffers as the last, and then one op refreshes all the copies."""
        self.is_start_of_recording = self.is_of_this_step = True
        if not (self._owners.entries or self.sources):
            self._saved = []
            return
        entries, saved = self._list(), self._saved or []
        if len(saved) == len(entries) and all(map(_still_fits, saved, entries)):
            if copied := [each for each in saved if each.copy is not None]:
                with private.unobserved(), torch.no_grad():
                    private.copy_each([each.copy for each in copied], [each.tensor for each in copied])
            self._saved = saved
            return
        self._saved, self._bytes = [], 0
        self._save(entries)

    def _list(self) -> list[_Entry]:
        entries = [entry for module, _ in self._owners.items() for entry in _entries(module)]
        return entries + [(tensor, None, "") for source in self.sources for tensor in source()]

    def forget(self) -> None:
        self._saved, self.is_start_of_recording, self.is_of_this_step = None, False, False

    def before_step(self) -> list[_Saved]:
        return self._saved or [] if self.is_of_this_step else []

    def unset_before_step(self) -> set[tuple[int, str]]:
        """Gives the identity of the table, and the key, of each buffer that had no tensor then."""
        return {(id(each.table), each.name) for each in self.before_step() if each.tensor is None}

    def restore(self, with_counters: bool = False) -> list[Any]:
        """Gives the tensors that it has written to. Counters and seeds move on after a skipped batch."""
        others = {id(private.buffers_of(module)) for module, _ in self._owners.items() if self._is_elsewhere(module)}
        own = (each for each in self._saved or () if id(each.table) not in others)
        saved = [each for each in own if with_counters or _can_be_spoiled(each.tensor)]
        with private.unobserved():
            for tensor, copy, table, name in saved:
                if copy is not None and _has_changed(tensor, copy):
                    tensor.data.copy_(copy)
                if table is not None:
                    table[name] = tensor
        return [each.tensor for each in saved if each.copy is not None]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The block starts from the checkpoint, if that fits the recording, and its changes are undone."""
        present = Buffers(lambda: None, self._is_elsewhere)
        present._saved, present._owners = [], self._owners
        present._save(self._list())
        try:
            if self.is_start_of_recording:
                self.restore(with_counters=True)
            yield
        finally:
            present.restore(with_counters=True)

    def _save(self, entries: Iterable[_Entry]) -> None:
        assert self._saved is not None
        with private.unobserved():
            for tensor, table, name in entries:
                can_copy = tensor is not None and _can_be_copied(tensor)
                self._bytes += tensor.numel() * tensor.element_size() if can_copy else 0
                if can_copy and self._bytes > _COPIED_BYTES:
                    can_copy = False
                    self._on_overflow()
                copy = memory.copy_anywhere(tensor.detach()) if can_copy else None
                self._saved.append(_Saved(tensor, copy, table, name))


def _still_fits(saved: _Saved, entry: _Entry) -> bool:
    tensor, copy = entry[0], saved.copy
    return tensor is saved.tensor and (copy is None or (copy.shape == tensor.shape and copy.dtype is tensor.dtype))


def _entries(module: Any) -> Iterator[tuple[Any, dict[str, Any], str]]:
    table = private.buffers_of(module)
    return ((tensor, table, name) for name, tensor in table.items())


def _has_changed(tensor: Any, copy: Any) -> bool:
    """A constant is left alone, as it may be an expanded view that cannot be written to."""
    return copy.shape == tensor.shape and is_readable(tensor) and not TorchValue(tensor).equals(TorchValue(copy))


def _can_be_spoiled(tensor: Any) -> bool:
    return tensor is None or bool(tensor.is_floating_point() or tensor.is_complex())


def _can_be_copied(tensor: Any) -> bool:
    return is_readable(tensor) and tensor.layout is torch.strided and not (tensor.is_inference() or tensor.is_quantized)
