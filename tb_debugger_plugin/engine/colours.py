"""The colours of numbers, for Live's videos and for the classic PNG mapping."""

from functools import cache
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct

from ..tensors.dtypes import Array

MapName: TypeAlias = Literal["magma", "inferno", "plasma", "viridis", "grey"]

# Evenly spaced stops. The first four sample the CC0 maps by Nathaniel Smith, Stéfan van der Walt and
# Eric Firing. The tab's copy is generated from here.
COLOUR_MAPS = {
    "magma": "000004 140e36 3b0f70 641a80 8c2981 b73779 de4968 f7705c fe9f6d fecf92 fcfdbf",
    "inferno": "000004 160b39 420a68 6a176e 932667 bc3754 dd513a f37819 fca50a f6d746 fcffa4",
    "plasma": "0d0887 41049d 6a00a8 8f0da4 b12a90 cc4778 e16462 f2844b fca636 fcce25 f0f921",
    "viridis": "440154 482475 414487 355f8d 2a788e 21918c 22a884 44bf70 7ad151 bddf26 fde725",
    "grey": "000000 ffffff",
    "signed": "01564d 35978f a6dbd2 f5f5f5 d4b9e3 9163b5 4a1478",
}
MARKS = {"nan": (255, 0, 0), "pos_inf": (0, 0, 255), "neg_inf": (255, 165, 0)}


class Colours(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings that map values to colours."""

    map: MapName = "viridis"
    centred: bool = True  # Data of both signs gets the `signed` map, with zero in its middle.
    shared_range: bool = False  # One range over all sections, not one each.


@cache
def _table(name: str) -> Array:
    stops = np.array([list(bytes.fromhex(stop)) for stop in COLOUR_MAPS[name].split()])
    places = np.linspace(0, len(stops) - 1, 256)
    channels = [np.interp(places, np.arange(len(stops)), channel) for channel in stops.T]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


@np.errstate(all="ignore")
def colour(values: Array, map_name: str, low: float, high: float) -> Array:
    """Return RGB for each value, with NaN and the Infs in their own colours."""
    shares = (values.astype(np.float64) / 2 - low / 2) / (high / 2 - low / 2 or 1)
    return marked(_table(map_name)[np.rint(np.nan_to_num(shares).clip(0, 1) * 255).astype(np.uint8)], values)


def marked(pixels: Array, values: Array) -> Array:
    pixels[values == np.inf] = MARKS["pos_inf"]
    pixels[values == -np.inf] = MARKS["neg_inf"]
    pixels[np.isnan(values)] = MARKS["nan"]
    return pixels
