"""The choice of the part of a tensor that a Live section shows, and that choice in words."""

import math
from collections import defaultdict

from msgspec import structs

from ..tensors.pictures import Layout
from .axes import BatchAxis, batch_axes, layouts
from .catalog import Catalog
from .live import Section, Wish
from .moment import Moment

_BATCHED_KINDS = frozenset({"input", "activation", "gradient", "attention"})
_MOST_SHOWN_WHOLE = 1 << 22  # A larger activation is not copied whole, even if it has no batch axis.
_WHY_NO_EXAMPLE = {"none": "no batch axis", "unknown": "batch axis unknown"}


class PartChooser:
    """The chooser of each section's part. Axes are worked out on demand, and again only if the catalog changes."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._version = catalog, -1
        self._axes: dict[str, BatchAxis] = {}
        self._layouts: dict[str, Layout] = {}
        # For a batch size in the catalog, this has the sizes that such inputs have had at one moment of this frame.
        self._sizes: defaultdict[tuple[Moment, int], set[int]] = defaultdict(set)

    def begin_frame(self) -> None:
        self._sizes.clear()

    def listed_axis(self, name: str) -> BatchAxis | None:
        """Return the batch axis by the catalog, or None for a tensor that is no part of a batch, such as a weight."""
        info = self._catalog.tensors[name]
        if info.kind not in _BATCHED_KINDS or self._catalog.kind_of(name.removesuffix(".grad")) == "watch":
            return None
        self._refresh()
        return self._axes.get(name, 0)

    def layout_of(self, name: str) -> Layout:
        info = self._catalog.tensors[name]
        if info.kind in _BATCHED_KINDS:
            self._refresh()
        return self._layouts.get(name, info.layout)

    def blanks(self, wishes: list[Wish], shape: tuple[int, ...], moment: Moment) -> list[Section]:
        """Return the distinct sections that these wishes for one tensor call for, as yet without their pictures."""
        return list(dict.fromkeys(self._blank(wish, shape, moment) for wish in wishes))

    def _refresh(self) -> None:
        if self._version != self._catalog.version:
            self._version, tensors = self._catalog.version, list(self._catalog.tensors.values())
            self._axes, self._layouts = batch_axes(tensors), layouts(tensors)

    def _blank(self, wish: Wish, shape: tuple[int, ...], moment: Moment) -> Section:
        whole = Section(wish.name, shape, moment=moment, show_all=wish.show_all)
        batch = self.listed_axis(wish.name)
        if batch is None or math.prod(shape) == 0 or not shape:
            return whole
        if isinstance(batch, int) and not self._holds(wish.name, shape, batch, moment):
            batch = "unknown"
        if isinstance(batch, int):
            if len(shape) == 1:
                return structs.replace(whole, shows="all examples")
            axis, shows = batch, f"example {wish.example}" + f" on axis {batch}" * bool(batch)
            lacking = f"No example {wish.example}: this batch has examples 0 to {shape[axis] - 1}"
        else:
            is_small = len(shape) <= (3 if batch == "none" else 2) and math.prod(shape) <= _MOST_SHOWN_WHOLE
            if is_small or len(shape) == 1 or shape[0] == 1:
                return structs.replace(whole, shows=f"whole, {_WHY_NO_EXAMPLE[batch]}")
            axis, shows = 0, f"index {wish.example} of axis 0, {_WHY_NO_EXAMPLE[batch]}"
            lacking = f"No index {wish.example}: axis 0 runs from 0 to {shape[0] - 1}"
        if wish.example >= shape[axis]:
            return structs.replace(whole, example=wish.example, note=lacking)
        return structs.replace(whole, example=wish.example, axis=axis, shows=shows)

    def _holds(self, name: str, shape: tuple[int, ...], axis: int, moment: Moment) -> bool:
        """Return whether the listed axis still follows the input's. Its size may have been chance, or unknown."""
        info = self._catalog.tensors[name]
        if info.shape is None:
            return axis < len(shape)
        if len(info.shape) != len(shape):
            return False
        sizes = self._sizes[moment, info.shape[axis]]
        if info.kind == "input":
            sizes.add(shape[axis])
        return not sizes or shape[axis] in sizes
