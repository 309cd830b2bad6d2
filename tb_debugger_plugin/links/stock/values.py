"""The stock client's values, measured only when something asks."""

import numpy as np
from msgspec import Struct

from ...engine.store import UNINITIALIZED, UNSUPPORTED
from ...protocol.stock_events import Value
from ...schema.moment import Moment
from ...schema.value_report import Report
from ...tensors.dtypes import TENSORFLOW_TYPES, computable, is_text, size_in_bytes
from ...tensors.packing import pack_in_place
from ...tensors.summary import Summary, summarize

_PILL_LENGTH = 14


class StockValue(Struct):
    """A value that the client has sent in the current run."""

    value: Value
    moment: Moment
    is_reported: bool = False

    @property
    def size(self) -> int:
        return 0 if self.value.array is None else size_in_bytes(self.value.array)

    def is_finite(self) -> bool:
        array = self.value.array
        return array is None or array.dtype.kind in "biuO" or bool(np.isfinite(computable(array)).all())

    def summary(self) -> Summary | None:
        array = self.value.array
        return None if array is None or is_text(array) else summarize(array)

    def report(self, name: str, handle: int | None) -> Report:
        value = self.value
        if value.array is None:
            dtype = f"{UNSUPPORTED} ({value.dtype})" if value.initialized else UNINITIALIZED
            return Report(name, self.moment, dtype, value.shape)
        return Report(name, self.moment, value.dtype, value.shape, self.summary(), pack_in_place(value.array), handle)


def report_of_pill(name: str, moment: Moment, value: Value) -> Report:
    """Return a report from the output of DebugNumericSummary, which is a health pill."""
    pill = value.array
    if pill is None or pill.dtype != np.float64 or pill.ndim != 1 or len(pill) < _PILL_LENGTH:
        raise ValueError(f"malformed numeric summary of {name}")
    whole = np.concatenate([pill[:8], pill[12:]])
    if not (np.abs(whole) < 2**62).all():
        raise ValueError(f"malformed numeric summary of {name}")
    initialized, size, nan, neg_inf, negative, zero, positive, pos_inf, dtype, _, *shape = map(int, whole)
    low, high, mean, variance = map(float, pill[8:12]) if negative + zero + positive else [None] * 4
    summary = Summary(size, nan, neg_inf, negative, zero, positive, pos_inf, low, high, mean, variance)
    label = TENSORFLOW_TYPES.get(dtype % 100, "") if initialized else UNINITIALIZED
    return Report(name, moment, label, tuple(shape), summary)
