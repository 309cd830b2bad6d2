"""The history of every tensor, under one memory budget."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import time as now

from ..schema.catalog import Line
from ..schema.moment import Moment
from ..schema.value_report import Report
from ..tensors.dtypes import Array, size_in_bytes
from ..tensors.libraries import OperandInfo
from ..tensors.packing import unpack
from ..tensors.summary import Summary

UNINITIALIZED = "Uninitialized"
UNSUPPORTED = "Unsupported"

_SAMPLE_BYTES = 1000  # A sample with its summary and its index entries, as measured with tracemalloc.
_ARRAY_BYTES = 300
_SUMMARY_SHARE = 4  # Summaries may fill a quarter of the budget, whatever the values would need.


@dataclass(slots=True, eq=False)
class Sample:
    """One value of a tensor. It is here as `value`, still in the program as `handle`, or dropped."""

    program: str
    name: str
    moment: Moment
    dtype: str
    shape: tuple[int, ...]
    summary: Summary | None = None
    value: Array | None = None
    handle: int | None = None
    id: int = 0
    # A variable, or the result of an expression, is of one stop and of one of its frames.
    stop: int | None = None
    frame: Line | None = None
    info: OperandInfo = field(default_factory=OperandInfo)
    time: float = field(default_factory=now)

    @property
    def step(self) -> int:
        return self.moment.step

    @staticmethod
    def of(program: str, report: Report) -> "Sample":
        value = unpack(report.value) if report.value else None
        head = report.name, report.moment, report.dtype, report.shape
        return Sample(program, *head, report.summary, value, report.handle, info=report.info)


class TensorStore:
    """The samples. Adding takes constant time, and drops the oldest values. Callers hold the engine's lock."""

    def __init__(self, budget: int, ids: Iterator[int] | None = None) -> None:
        # Stores that share their `ids` never give two samples the same one.
        self.budget = budget
        self.dropped_values = 0
        self._ids = ids or itertools.count(1)
        self._samples: OrderedDict[int, Sample] = OrderedDict()
        self._value_sizes: OrderedDict[int, int] = OrderedDict()
        self._value_bytes = 0
        self._histories: dict[str, dict[str, OrderedDict[int, Sample]]] = {}

    @property
    def used(self) -> int:
        return self._value_bytes + len(self._samples) * _SAMPLE_BYTES

    def add(self, sample: Sample) -> Sample:
        sample.id = next(self._ids)
        self._samples[sample.id] = sample
        self._histories.setdefault(sample.program, {}).setdefault(sample.name, OrderedDict())[sample.id] = sample
        while len(self._samples) > max(1, self.budget // _SUMMARY_SHARE // _SAMPLE_BYTES):
            oldest = next(iter(self._samples.values()))
            self.dropped_values += oldest.value is not None
            self.remove(oldest)
        value, sample.value = sample.value, None
        if value is not None:
            self.keep(sample, value)
        self._make_room()
        return sample

    def fits(self, size: int) -> bool:
        return size <= self.budget - self.budget // _SUMMARY_SHARE

    def keep(self, sample: Sample, value: Array) -> None:
        size = size_in_bytes(value) + _ARRAY_BYTES
        if sample.id not in self._samples or sample.value is not None:
            return
        if not self.fits(size):
            self.dropped_values += 1
            return
        sample.value = value
        self._value_sizes[sample.id] = size
        self._value_bytes += size
        self._make_room()

    def get(self, sample_id: int) -> Sample | None:
        return self._samples.get(sample_id)

    def history(self, program: str, name: str) -> list[Sample]:
        return list(self._histories.get(program, {}).get(name, {}).values())

    def latest(self, program: str, name: str, back: int = 0) -> Sample | None:
        newest_first = reversed(self._histories.get(program, {}).get(name, {}).values())
        return next(itertools.islice(newest_first, back, None), None)

    def names(self, program: str) -> list[str]:
        return list(self._histories.get(program, {}))

    def trim(self, program: str, is_counted: Callable[[str], bool], kept: int) -> None:
        """Keep only the latest few of the samples whose names are counted."""
        samples = [each for name in filter(is_counted, self.names(program)) for each in self.history(program, name)]
        for sample in sorted(samples, key=lambda each: each.id)[:-kept]:
            self.remove(sample)

    def forget(self, program: str) -> None:
        for sample in [each for history in self._histories.get(program, {}).values() for each in history.values()]:
            self.remove(sample)
        self._histories.pop(program, None)

    def _make_room(self) -> None:
        while self.used > self.budget and self._value_sizes:
            self._drop_value(self._samples[next(iter(self._value_sizes))])
            self.dropped_values += 1

    def _drop_value(self, sample: Sample) -> None:
        self._value_bytes -= self._value_sizes.pop(sample.id, 0)
        sample.value = None

    def remove(self, sample: Sample) -> None:
        self._drop_value(sample)
        del self._samples[sample.id]
        histories = self._histories[sample.program]
        del histories[sample.name][sample.id]
        if not histories[sample.name]:
            del histories[sample.name]
