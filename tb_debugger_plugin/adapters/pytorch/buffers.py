"""This copies the buffers that a forward pass can change, so that a skipped batch leaves no trace in them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...tensors.limits import MIB
from ..identity import IdentityMap
from . import private
from .values import TorchValue, is_readable

_COPIED_BYTES = 1024 * MIB


class _Saved(NamedTuple):
    tensor: Any
    copy: Any
    table: dict[str, Any] | None  # A module's buffers, in which the program may put another tensor under `name`.
    name: str


class Buffers:
    """It copies every floating-point buffer, since neither batch norm nor a write to `.data` bumps a version."""

    def __init__(self, on_overflow: Callable[[], None]) -> None:
        self.sources: list[Callable[[], Iterable[Any]]] = []  # These list buffers that no module registers.
        self._owners: IdentityMap[bool] = IdentityMap()
        self._saved: list[_Saved] | None = None
        self._bytes = 0
        self._on_overflow = on_overflow

    def add_model(self, root: Any) -> None:
        """A model that is first called in the middle of a step joins that step's checkpoint."""
        for module in root.modules():
            if private.buffers_of(module) and not self._owners.get(module):
                self._owners[module] = True
                if self._saved is not None:
                    self._save(_entries(module))

    def checkpoint(self) -> None:
        self._saved, self._bytes = [], 0
        for module, _ in self._owners.items():
            self._save(_entries(module))
        for source in self.sources:
            self._save((tensor, None, "") for tensor in source())

    def forget(self) -> None:
        self._saved = None

    def restore(self) -> list[Any]:
        """Gives the tensors that it has written to."""
        saved = self._saved or []
        with private.unobserved():
            for tensor, copy, table, name in saved:
                if copy is not None and _has_changed(tensor, copy):
                    tensor.data.copy_(copy)
                if table is not None:
                    table[name] = tensor
        return [each.tensor for each in saved if each.copy is not None]

    def _save(self, entries: Iterable[tuple[Any, dict[str, Any] | None, str]]) -> None:
        assert self._saved is not None
        with private.unobserved():
            for tensor, table, name in entries:
                if tensor is None:
                    self._saved.append(_Saved(None, None, table, name))
                elif _can_be_spoiled(tensor):
                    self._bytes += tensor.numel() * tensor.element_size()
                    if self._bytes > _COPIED_BYTES:
                        self._on_overflow()
                    else:
                        self._saved.append(_Saved(tensor, tensor.detach().clone(), table, name))


def _entries(module: Any) -> Iterator[tuple[Any, dict[str, Any], str]]:
    table = private.buffers_of(module)
    return ((tensor, table, name) for name, tensor in table.items())


def _has_changed(tensor: Any, copy: Any) -> bool:
    """A constant is left alone, as it may be an expanded view that cannot be written to."""
    return copy.shape == tensor.shape and is_readable(tensor) and not TorchValue(tensor).equals(TorchValue(copy))


def _can_be_spoiled(tensor: Any) -> bool:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return bool(is_float and is_readable(tensor) and tensor.layout is torch.strided and not tensor.is_inference())
