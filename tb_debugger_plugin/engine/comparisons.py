"""The comparison of run recordings for the tab, with their tensors cut down to pictures."""

import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import numpy as np

from ..comparison.facts import facts_of
from ..comparison.judging import Judgement
from ..comparison.outcome import name_of, outcome_of, phase_of, place_of, sides_of
from ..comparison.result import Phase
from ..comparison.steps import NothingInCommon
from ..comparison.tensors import Tensor, are_sampled_alike
from ..saved.digests import matrix_size, sampled_indices
from ..saved.runs import open_run
from ..tensors.dtypes import Array, computable
from ..tensors.packing import pack
from .bodies import CellRequest, ComparedCell, ComparedPicture, ComparedRow, ComparedTensors, Comparison, RunChoice

_ROWS, _COLUMNS = 72, 192  # A picture has no more cells than this, so that each gets a pixel.


class Comparisons:
    """The maker of comparisons, one at a time. It keeps the latest."""

    def __init__(self, path_of: Callable[[str], Path]) -> None:
        self._path_of, self._lock = path_of, threading.Lock()
        self._latest: tuple[object, Judgement] | None = None

    def _judgement(self, asked: RunChoice) -> Judgement:
        if asked.tolerance is not None and asked.tolerance < 0:
            raise ValueError(f"the tolerance must be 0 or more, not {asked.tolerance:g}")
        a, b = open_run(self._path_of(asked.a)), open_run(self._path_of(asked.b))
        key = asked, a.header, b.header  # A folder may have been recorded anew.
        with self._lock:
            if self._latest is None or self._latest[0] != key:
                try:
                    self._latest = key, Judgement(a, b, asked.tolerance)
                except NothingInCommon as error:
                    raise ValueError(f"the recordings have nothing in common: {error}") from None
            return self._latest[1]

    def compare(self, asked: RunChoice) -> Comparison:
        judgement = self._judgement(asked)
        rows: dict[tuple[int, str, str], ComparedRow] = {}
        first = None
        for number, verdict in enumerate(judgement.verdicts):
            name = name_of(verdict, 1)
            if (key := (verdict.part, verdict.role, name)) not in rows:
                rows[key] = ComparedRow(name, phase_of(verdict), verdict.part, [None] * len(judgement.steps))
            rows[key].cells[verdict.step] = ComparedCell(number, verdict.error)
            first = number if verdict is judgement.first else first
        ordered = sorted(rows.values(), key=lambda row: (row.part, get_args(Phase).index(row.phase)))
        return Comparison(outcome_of(judgement), [b.number for _, b in judgement.steps], ordered, first)

    def compared_tensors(self, asked: CellRequest) -> ComparedTensors:
        judgement = self._judgement(asked.runs)
        if not 0 <= asked.cell < len(judgement.verdicts):
            raise ValueError(f"the comparison has no tensor number {asked.cell}")
        verdict = judgement.verdicts[asked.cell]
        a, b = verdict.a, verdict.b
        first, second, difference = _matrix(a), _matrix(b), None
        if a and b and first is not None and second is not None and are_sampled_alike(a, b):
            with np.errstate(all="ignore"):
                second, b = second.reshape(first.shape), a  # A reshaped tensor is drawn as A has it.
                is_same = (first == second) | (np.isnan(first) & np.isnan(second))
                difference = np.where(is_same, 0.0, second * verdict.factor - first)
        pictures = _picture(a, first, difference), _picture(b, second, difference), _picture(a, difference, difference)
        note = _note(a or b, first if a else second, difference is not None)
        facts = facts_of(verdict)
        return ComparedTensors(place_of(judgement, verdict), facts, *sides_of(judgement, verdict), *pictures, note)


def _matrix(tensor: Tensor | None) -> Array | None:
    sample = tensor.read().sample if tensor else None
    if tensor is None or sample is None or not sample.size:
        return None
    return computable(sample).astype(np.float64).reshape(-1, len(sampled_indices(matrix_size(tensor.shape))[1]))


def _picture(tensor: Tensor | None, matrix: Array | None, difference: Array | None) -> ComparedPicture | None:
    if tensor is None or matrix is None:
        return None
    rows, columns = sampled_indices(size := matrix_size(tensor.shape))
    places = rows[:, None] * size[1] + columns
    shown = _most_telling(matrix if difference is None else difference)
    return ComparedPicture(pack(matrix.take(shown)), pack(places.take(shown).astype(np.float64)), tensor.shape)


def _most_telling(matrix: Array) -> Array:
    """Split the matrix into a picture's cells, and return the flat index of the largest element in each."""
    tall, wide = math.ceil(matrix.shape[0] / _ROWS), math.ceil(matrix.shape[1] / _COLUMNS)
    padding = (0, -matrix.shape[0] % tall), (0, -matrix.shape[1] % wide)
    indices = np.pad(np.arange(matrix.size).reshape(matrix.shape), padding, mode="edge")
    rows = len(indices) // tall
    blocks = indices.reshape(rows, tall, -1, wide).swapaxes(1, 2).reshape(rows, -1, tall * wide)
    return np.take_along_axis(blocks, np.abs(matrix.take(blocks)).argmax(axis=2)[..., None], axis=2)[..., 0]


def _note(tensor: Tensor | None, matrix: Array | None, has_difference: bool) -> str:
    if tensor is None or matrix is None:
        return ""
    sampled = f"The recording has a sample of {matrix.size:,} of its {tensor.size:,} elements."
    notes = [] if tensor.is_whole else [sampled]
    if matrix.shape[0] > _ROWS or matrix.shape[1] > _COLUMNS:
        which = "the one that differs most" if has_difference else "the largest"
        notes.append(f"Where neighbours share a cell, it shows {which}.")
    return " ".join(notes)
