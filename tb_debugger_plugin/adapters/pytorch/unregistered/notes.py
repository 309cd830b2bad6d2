"""The note of what one place held, and how to bring its numbers back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ....tensors.limits import MIB
from .. import memory, private, reductions
from ..replay.tables import MISSING
from ..values import flaws_of, is_readable
from .places import NUMBERS

UNKNOWN: Any = object()  # It stands for a value that could not be kept.
_SMALL = MIB
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False, slots=True)
class Note:
    """A value. Its methods must run unobserved."""

    item: Any
    tensor: Any = None  # It shares the item's numbers. A tensor with a gradient is only ever replaced, and has none.
    size: int = 0
    copy: Any = None
    address: int = 0
    checksum: int | None = None
    is_written: bool = True  # Else it is only ever replaced, and a large one needs no copy.

    @classmethod
    def of(cls, item: Any) -> "Note":
        """Note it without a copy. A tensor with a graph is kept without that, and only if it is small."""
        if item is MISSING or issubclass(type(item), NUMBERS):
            return cls(item)
        is_array = type(item) is np.ndarray and item.dtype in (np.float32, np.float64) and item.flags.carray
        tensor = torch.from_numpy(item) if is_array else item
        if not _is_plain(tensor):
            return cls(UNKNOWN)
        if not tensor.requires_grad:
            return cls(item, tensor, tensor.nbytes, address=tensor.data_ptr())
        return cls(item if tensor.is_leaf else item.detach() if tensor.nbytes <= _SMALL else UNKNOWN)

    def keep(self, is_written: bool = True) -> "Note":
        self.is_written = is_written
        if self.tensor is not None and (is_written or self.size <= _SMALL):
            self.copy = memory.copy_anywhere(self.tensor.detach())
        return self

    @property
    def is_float(self) -> bool:
        tensor = self.item if self.tensor is None else self.tensor
        return tensor.is_floating_point() if torch.is_tensor(tensor) else isinstance(tensor, float | np.floating)

    @property
    def is_spoiled(self) -> bool:
        """Whether it has a NaN or an Inf, but for a tensor's -Inf, which may be a mask. A copy counts first."""
        numbers = next((each for each in (self.copy, self.tensor) if each is not None), self.item)
        if not (self.is_float and torch.is_tensor(numbers)):
            return self.is_float and not np.isfinite(numbers)
        flaws = flaws_of(numbers)
        return bool(flaws.nan or flaws.pos_inf if torch.is_tensor(self.item) else flaws)

    def is_replaced_by(self, item: Any) -> bool:
        return item is not self.item and self.item is not UNKNOWN

    def fits_copy(self) -> bool:
        """Return whether the tensor still has its memory, shape and dtype."""
        tensor, copy = self.tensor, self.copy
        is_alike = copy is not None and tensor.shape == copy.shape and tensor.dtype is copy.dtype
        return is_alike and not tensor.requires_grad and tensor.data_ptr() == self.address

    def differs(self) -> bool:
        """Return whether the tensor's numbers are no longer the copy's."""
        tensor, copy = self.tensor, self.copy
        if copy is None or not is_readable(tensor) or tensor.requires_grad or tensor.dtype is not copy.dtype:
            return False
        return tensor.shape == copy.shape and not reductions.are_equal(_bits(tensor), _bits(copy))

    def write_back(self) -> bool:
        """Return whether that was needed. After an assignment to `.data`, the memory may be another tensor's."""
        if not self.differs():
            return False
        if self.fits_copy():
            self.tensor.data.copy_(self.copy)
        else:
            self.tensor.data = self.copy.to(self.tensor.device, copy=True)
        return True


def _is_plain(tensor: Any) -> bool:
    """A subclass may refer to its module, as quantized weights do, and would keep that alive."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_readable(tensor):
        return False
    return private.is_dense(tensor) and not (tensor.is_inference() or tensor.is_quantized)


def checksum(tensor: Any) -> int | None:
    """Return a number that changes with the tensor's bits, or None if those cannot be read."""
    return int((bits := _bits(tensor)).sum(dtype=bits.dtype)) if _is_plain(tensor) else None


def _bits(tensor: Any) -> Any:
    """View it as integers, among which a NaN equals itself."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    return plain.view(_INTEGERS[plain.element_size()])
