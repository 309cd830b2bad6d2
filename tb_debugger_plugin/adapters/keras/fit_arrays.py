"""Finding a batch's rows in the arrays that `fit` was given.

Keras shuffles inside its input pipeline, which keeps no indices. So a row is looked up by its values, after a fault.
"""

import inspect
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import keras
import numpy as np

from ...agent.contract import Agent, Batch, RowSources
from ...agent.faults import examples
from ...agent.faults.nonfinite.origins import listed
from ...schema.origin import Examples
from ...tensors.dtypes import Array
from ...tensors.limits import MIB
from ..common.identity import IdentityMap
from ..common.patches import Patches
from ..registry import value_of
from . import private

_SEARCH_SECONDS = 10
_PROBES = 16  # So many of a row's elements are compared first, which leaves few rows to compare in full.
_PIECE_BYTES = 16 * MIB
_SOURCES = {"fit": "the arrays that Keras was given", "evaluate": "the validation arrays"}


class FitArrays:
    """The data that `fit` and `evaluate` were given. It is held only weakly, so it goes when they let go of it."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        self._agent = agent
        self._data: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        patches.wrap(private.EpochIterator, "__init__", self._iterator_made)
        self._of_error: IdentityMap[Any] = IdentityMap()
        if keras.backend.backend() == "tensorflow":  # On PyTorch the batch's loader has its indices.
            patches.wrap(private.EpochIterator, "catch_stop_iteration", self._run_epoch)

    def _iterator_made(self, original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, *args, **kwargs)
        with self._agent.error_boundary:
            self._data[private.purpose_of_iterator(inspect.currentframe())] = iterator.data_adapter

    def _run_epoch(self, original: Callable[..., Any], iterator: Any) -> ExitStack:
        """Keep the data for as long as an error lives, since a graph's is looked into after `fit` has ended."""

        def note(kind: object, error: BaseException | None, trace: object) -> None:
            with suppress(TypeError):  # Python's own errors take no weak reference, and neither does None.
                self._of_error[error] = iterator.data_adapter

        stack = ExitStack()
        stack.enter_context(original(iterator))
        stack.push(note)
        return stack

    def with_indices(self, found: Examples, batch: Batch, parts: int) -> Examples:
        """Add the examples' places in the arrays, where they can be found. `parts` counts the step's passes."""
        purpose = "fit" if batch.moment.batch is None else "evaluate"
        arrays = [each for each in map(_as_array, private.arrays_of(self._data.get(purpose))) if each is not None]
        shown = batch.tensors.get(found.tensor)
        is_known = any(each.index is not None for each in found.worst_first)
        if not (arrays and shown and found.worst_first) or is_known or found.axis:
            return found
        size = shown.shape[0]
        tensors = [each.numpy() for each in batch.tensors.values() if each.shape[:1] == (size,)]
        rows = [each.row for each in found.worst_first]
        deadline = time.monotonic() + _SEARCH_SECONDS
        places = {row: _places_of(row, tensors, arrays) for row in rows if time.monotonic() < deadline}
        indices = [each[0] if len(each := places.get(row, [])) == 1 else None for row in range(size)]
        is_found = any(each is not None for each in indices)
        source = _SOURCES[purpose] if is_found else _why_not(places, _SOURCES[purpose])
        sources = RowSources(indices if is_found else None, source, found.part, parts, found.tensor, 0, found.labels)
        return examples.named(rows, sources)


def _why_not(places: Mapping[int, list[int]], source: str) -> str:
    if equal := next(iter(places.values()), None):
        return f"{listed('example', equal)} of {source} are all equal to it"
    return f"no example of {source} is equal to it"


def _as_array(data: Any) -> Array | None:
    """Return None for what is not numbers in memory, such as text, a sparse matrix or a data set in a file."""
    with suppress(ValueError, TypeError):
        if isinstance(data, np.ndarray) or hasattr(data, "iloc"):
            array = np.asarray(data.to_numpy(float) if hasattr(data, "iloc") else data)
            return array if array.dtype.kind in "biuf" else None
        if keras.ops.is_tensor(data) and hasattr(data, "__array__"):
            return _as_array(value_of(data).numpy())
    return None


def _places_of(row: int, tensors: list[Array], arrays: list[Array]) -> list[int]:
    """Return each index at which every array has what some tensor has in this row. The true one is among them."""
    places = None
    for array in arrays:
        alike = [each[row] for each in tensors if each.dtype.kind not in "OSU" and each[0].size == array[0].size]
        if alike:
            among = np.arange(len(array)) if places is None else places
            places = np.unique(np.concatenate([_equal_rows(array, among, each) for each in alike]))
    return [] if places is None else places.tolist()


@np.errstate(all="ignore")
def _equal_rows(array: Array, among: Array, row: Array) -> Array:
    """Return the places `among` the array's that equal the row. Keras may have cast the array to the row's dtype."""
    array = array.reshape(-1, 1) if array.ndim == 1 else array
    flat = row.reshape(-1)

    def kept(places: Array, values: Array, wanted: Array) -> Array:
        values = values.reshape(len(places), len(wanted))
        values = values if wanted.dtype.kind in "biu" else values.astype(wanted.dtype)
        matches: Array = places[((values == wanted) | ((values != values) & (wanted != wanted))).all(1)]
        return matches

    for column in np.unique(np.linspace(0, flat.size - 1, min(_PROBES, flat.size), dtype=int)):
        among = kept(among, array[(among, *np.unravel_index(column, array.shape[1:]))], flat[column : column + 1])
    pieces = np.array_split(among, 1 + len(among) * array[0].nbytes // _PIECE_BYTES)
    return np.concatenate([kept(each, array[each], flat) for each in pieces])
