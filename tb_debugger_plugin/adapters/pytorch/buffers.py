"""Snapshots of the buffers that a forward pass can change, for Skip update and for a replay to start from."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from ...tensors.limits import MIB
from ..common.identity import IdentityMap
from . import memory, private
from .unregistered.snapshots import Snapshots
from .values import TorchValue, is_readable

_COPIED_BYTES = 1024 * MIB
_Entry = tuple[Any, dict[str, Any] | None, str]


class _Saved(NamedTuple):
    tensor: Any
    copy: Any
    table: dict[str, Any] | None  # A module's buffers, in which the program may put another tensor under `name`.
    name: str
    total_bytes: int  # Those of this buffer and all before it.


class Buffers:
    """The snapshot of every buffer. All are copied, since neither batch norm nor a write to `.data` bumps a version."""

    def __init__(self, on_overflow: Callable[[], None], is_elsewhere: Callable[[Any], bool]) -> None:
        """`is_elsewhere` says whether another thread is training a module, whose buffers are then left alone."""
        self._sources: list[Callable[[], Iterable[Any]]] = []  # These list buffers that no module registers.
        self._is_start_of_recording = False  # The copies are of the moment at which a replay would begin.
        self.is_of_this_step = False  # No update has been made since the copies were.
        self.has_running = False  # `running` may have something.
        self._owners: IdentityMap[bool] = IdentityMap()
        self._saved: list[_Saved] | None = None
        self._on_overflow, self._is_elsewhere = on_overflow, is_elsewhere
        self._unregistered = Snapshots(on_overflow, is_elsewhere)

    def add_model(self, root: Any) -> None:
        """Follow a model's buffers. If it is first called in the middle of a step, they join that step's snapshot."""
        self._unregistered.add_model(root)
        self.has_running = True
        for module in root.modules():
            if private.buffers_of(module) and not self._owners.get(module):
                self._owners[module] = True
                if self._saved is not None:
                    self._save(self._saved, _entries(module))

    def add_source(self, source: Callable[[], Iterable[Any]]) -> None:
        """Follow buffers that no module registers. A source that has a new model is added again, to join the step."""
        if source not in self._sources:
            self._sources.append(source)
        if self._saved is not None:
            known = {id(each.tensor) for each in self._saved}
            self._save(self._saved, [(tensor, None, "") for tensor in source() if id(tensor) not in known])

    def snapshot(self) -> None:
        """Copy the buffers. Most steps have the same ones as the last, and then one op refreshes all the copies."""
        self._is_start_of_recording = self.is_of_this_step = True
        self._unregistered.snapshot()
        self.has_running = bool(self._owners.entries or self._sources or self._unregistered.followed.entries)
        if not (self._owners.entries or self._sources):
            self._saved = []
            return
        entries, saved = self._list(), self._saved or []
        if len(saved) == len(entries) and all(map(_still_fits, saved, entries)):
            if copied := [each for each in saved if each.copy is not None]:
                with private.unobserved(), torch.no_grad():
                    private.copy_each([each.copy for each in copied], [each.tensor for each in copied])
            self._saved = saved
            return
        self._saved = self._save([], entries)

    def _list(self) -> list[_Entry]:
        entries = [entry for module, _ in self._owners.items() for entry in _entries(module)]
        return entries + [(tensor, None, "") for source in self._sources for tensor in source()]

    def recording_moved_on(self) -> None:
        """Note that the recording no longer begins where the copies were made."""
        self._is_start_of_recording = False

    def update_ended(self) -> None:
        self.is_of_this_step = False
        if self._unregistered.is_surveying:
            self._unregistered.end_survey()

    def forget(self) -> None:
        self._unregistered.forget()
        self._saved = None
        self._is_start_of_recording = self.is_of_this_step = False

    def before_step(self) -> list[_Saved]:
        if not self.is_of_this_step:
            return []
        return [*(self._saved or ()), *(_Saved(*each, None, "", 0) for each in self._unregistered.before_step())]

    def running(self) -> dict[Hashable, tuple[Any, Any]]:
        """Return by their place the floats that a forward pass may have changed, each with its copy."""
        found: dict[Hashable, tuple[Any, Any]] = {
            id(tensor) if table is None else (id(table), name): (tensor if table is None else table.get(name), copy)
            for tensor, copy, table, name, _ in self._saved or ()
            if copy is not None and copy.dtype.is_floating_point
        }
        return found | self._unregistered.running()

    def unset_before_step(self) -> set[tuple[int, str]]:
        """Return the identity of the table, and the key, of each buffer that had no tensor then."""
        return {(id(each.table), each.name) for each in self.before_step() if each.tensor is None}

    def roll_back(self) -> list[Any]:
        """Put the snapshot back, and return the tensors written to. Counters and seeds move on after a skip."""
        return self._put_back(self._saved or [], with_counters=False) + self._unregistered.roll_back()

    def _put_back(self, copies: list[_Saved], with_counters: bool) -> list[Any]:
        others = {id(private.buffers_of(module)) for module, _ in self._owners.items() if self._is_elsewhere(module)}
        own = (each for each in copies if id(each.table) not in others)
        saved = [each for each in own if with_counters or _can_be_spoiled(each.tensor)]
        with private.unobserved():
            for tensor, copy, table, name, _ in saved:
                if copy is not None and _has_changed(tensor, copy):
                    tensor.data.copy_(copy)
                if table is not None:
                    table[name] = tensor
        return [each.tensor for each in saved if each.copy is not None]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Start the block from the snapshot, if that fits the recording, and undo the block's changes."""
        present = self._save([], self._list(), tells_overflow=False)
        try:
            if self._is_start_of_recording:
                self._put_back(self._saved or [], with_counters=True)
            with self._unregistered.rewound() if self._is_start_of_recording else nullcontext():
                yield
        finally:
            self._put_back(present, with_counters=True)

    def _save(self, saved: list[_Saved], entries: Iterable[_Entry], tells_overflow: bool = True) -> list[_Saved]:
        """Add copies of these buffers to `saved`, as far as the budget goes."""
        size = saved[-1].total_bytes if saved else 0
        with private.unobserved():
            for tensor, table, name in entries:
                can_copy = tensor is not None and _can_be_copied(tensor)
                size += tensor.numel() * tensor.element_size() if can_copy else 0
                if can_copy and size > _COPIED_BYTES and tells_overflow:
                    self._on_overflow()
                copy = memory.copy_anywhere(tensor.detach()) if can_copy and size <= _COPIED_BYTES else None
                saved.append(_Saved(tensor, copy, table, name, size))
        return saved


def _still_fits(saved: _Saved, entry: _Entry) -> bool:
    tensor, copy = entry[0], saved.copy
    return tensor is saved.tensor and (copy is None or (copy.shape == tensor.shape and copy.dtype is tensor.dtype))


def _entries(module: Any) -> Iterator[tuple[Any, dict[str, Any], str]]:
    table = private.buffers_of(module)
    return ((tensor, table, name) for name, tensor in table.items())


def _has_changed(tensor: Any, copy: Any) -> bool:
    """Return whether it must be put back. A constant may be an expanded view that cannot be written to."""
    return copy.shape == tensor.shape and is_readable(tensor) and not TorchValue(tensor).equals(TorchValue(copy))


def _can_be_spoiled(tensor: Any) -> bool:
    return tensor is None or bool(tensor.is_floating_point() or tensor.is_complex())


def _can_be_copied(tensor: Any) -> bool:
    return is_readable(tensor) and tensor.layout is torch.strided and not (tensor.is_inference() or tensor.is_quantized)
