"""The map of a leak: which part of an output changes with which part of the input."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import numpy as np

from ...schema.health import LeakMap
from ..contract import CannotRun
from .blocks import relative_change
from .leaks import Leak
from .runs import UNCHANGED
from .trials import LEAST_CHANGE, Trials

_MOST_PARTS = 16


def leak_map(
    trials: Trials, leak: Leak, unit: Literal["position", "example"], is_forbidden: Callable[[range, range], bool]
) -> LeakMap | None:
    """Run the pass once for each part. `is_forbidden` is given a part of the output, and then one of the input."""
    changed, shown = leak.probe.changed, leak.shown
    length = len(changed)
    edges = np.linspace(0, length, min(length, _MOST_PARTS) + 1).round().astype(int)
    cut = int(np.flatnonzero(np.diff(changed))[0]) + 1
    edges[1 + np.abs(edges[1:-1] - cut).argmin()] = cut  # No part is half kept.
    parts = [range(*each) for each in itertools.pairwise(edges.tolist())]
    with suppress(CannotRun, KeyError):
        real = trials.read([shown], UNCHANGED)[shown]
        axes = [axis for axis, size in enumerate(real.shape) if size == length]
        axis = next(iter(axes[unit == "position" and len(axes) > 1 and not axes[0] :]), None)
        if axis is None and not leak.probe.pools:
            return None
        outputs = [range(0)] if axis is None else parts
        columns = []
        for part in parts:
            now = trials.read([shown], leak.probe.edit(np.isin(np.arange(length), part)))[shown]
            if now.shape != real.shape:
                return None
            pairs = [(real, now) if axis is None else (real.take(it, axis), now.take(it, axis)) for it in outputs]
            sizes = (relative_change(*each) for each in pairs)
            columns.append([float(f"{each:.3g}") if each > LEAST_CHANGE else 0.0 for each in sizes])
        forbidden = tuple(tuple(is_forbidden(output, part) for part in parts) for output in outputs)
        starts = tuple(edges.tolist())
        return LeakMap(unit, starts, () if axis is None else starts, tuple(zip(*columns, strict=True)), forbidden)
    return None
