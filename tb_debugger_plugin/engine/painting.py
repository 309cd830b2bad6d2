"""This turns frames and tensors into pixels, for recordings and for the classic PNG mapping."""

import math
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct
from PIL import Image, ImageDraw, ImageFont

from ..schema.live import Frame, Section
from ..tensors.dtypes import Array
from ..tensors.packing import unpack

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

WIDTH = 800
CAPTION = 22
MARGIN = 8
_MOST_HEIGHT = 256
_BACKGROUND = (32, 33, 36)


class Colours(Struct, frozen=True, forbid_unknown_fields=True):
    """These settings map values to colours."""

    map: MapName = "viridis"
    centred: bool = True  # Data of both signs gets the `signed` map, with zero in its middle.
    shared_range: bool = False  # One range over all sections, not one each.


@cache
def _table(name: str) -> Array:
    stops = np.array([list(bytes.fromhex(stop)) for stop in COLOUR_MAPS[name].split()])
    places = np.linspace(0, len(stops) - 1, 256)
    channels = [np.interp(places, np.arange(len(stops)), channel) for channel in stops.T]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


def finite_range(*arrays: Array) -> tuple[float, float]:
    finite = [part for part in (array[np.isfinite(array)] for array in arrays) if part.size]
    if not finite:
        return 0.0, 0.0
    return float(min(part.min() for part in finite)), float(max(part.max() for part in finite))


@np.errstate(all="ignore")
def colour(values: Array, map_name: str, low: float, high: float) -> Array:
    """RGB for each value, with NaN and the Infs in their own colours."""
    shares = (values.astype(np.float64) / 2 - low / 2) / (high / 2 - low / 2 or 1)
    return _marked(_table(map_name)[np.rint(np.nan_to_num(shares).clip(0, 1) * 255).astype(np.uint8)], values)


def _marked(pixels: Array, values: Array) -> Array:
    pixels[values == np.inf] = MARKS["pos_inf"]
    pixels[values == -np.inf] = MARKS["neg_inf"]
    pixels[np.isnan(values)] = MARKS["nan"]
    return pixels


def paint(frame: Frame, colours: Colours) -> Image.Image:
    """The step, then each section under its caption. Both sides are even, as video needs."""
    pictures = {section.name: unpack(section.picture) for section in frame.sections if section.picture}
    mapped = [pictures[each.name] for each in frame.sections if each.picture and each.style != "rgb"]
    shared = finite_range(*mapped) if colours.shared_range else None
    parts = [_section(section, pictures.get(section.name), colours, shared) for section in frame.sections]
    width = max([WIDTH, *(part.shape[1] + 2 * MARGIN for part in parts)])
    height = CAPTION + sum(CAPTION + part.shape[0] for part in parts) + MARGIN
    image = Image.new("RGB", (width + width % 2, height + height % 2), _BACKGROUND)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(13)
    pen.text((MARGIN, 4), f"step {frame.step}", font=font)
    top = CAPTION
    for section, part in zip(frame.sections, parts, strict=True):
        pen.text((MARGIN, top + 4), _caption(section), font=font)
        image.paste(Image.fromarray(part), (MARGIN, top + CAPTION))
        top += CAPTION + part.shape[0]
    return image


def _caption(section: Section) -> str:
    text, summary = f"{section.name}  {list(section.shape)}  {section.note}", section.summary
    if summary and summary.mean is not None:
        text += f"range {summary.min:.3g} to {summary.max:.3g}  mean {summary.mean:.3g}"
    if summary and (summary.nan or summary.inf):
        text += f"  {summary.nan} NaN  {summary.inf} Inf"
    return " ".join(text[:300].splitlines())


def _section(section: Section, values: Array | None, colours: Colours, shared: tuple[float, float] | None) -> Array:
    if values is None:
        return np.full((2, 2, 3), _BACKGROUND, np.uint8)
    if section.style == "rgb":
        return _enlarged(_photograph(values))
    low, high = shared or finite_range(values)
    map_name: str = colours.map
    if colours.centred and low < 0 < high:
        map_name, low, high = "signed", -max(-low, high), max(-low, high)
    pixels = colour(values, map_name, low, high)
    if section.style == "bars":
        return _bars(values[0, 0], pixels[0, 0], min(low, 0), max(high, 0))
    return _enlarged(_tiled(pixels))


def _photograph(channels: Array) -> Array:
    levels = np.nan_to_num(np.moveaxis(channels, 0, -1)).clip(0, 255)
    if len(channels) == 4:
        alpha = levels[..., 3:] / 255
        levels = levels[..., :3] * alpha + np.array(_BACKGROUND) * (1 - alpha)
    pixels = np.broadcast_to(levels, (*levels.shape[:2], 3)).round().astype(np.uint8)
    with np.errstate(all="ignore"):
        return _marked(pixels, channels.sum(axis=0, dtype=np.float64))


def _bars(values: Array, pixels: Array, low: float, high: float) -> Array:
    levels = np.linspace(high, low, 64)[:, None]
    slack = (high - low) / 126
    filled = (levels >= np.minimum(values, 0) - slack) & (levels <= np.maximum(values, 0) + slack)
    image = np.where((filled | ~np.isfinite(values))[..., None], pixels, _BACKGROUND).astype(np.uint8)
    return image.repeat(max(1, (WIDTH - 2 * MARGIN) // len(values)), axis=1)


def _tiled(tiles: Array) -> Array:
    count, rows, columns, _ = tiles.shape
    if count == 1:
        return np.asarray(tiles[0])
    across = min(count, math.ceil(math.sqrt(count * 4 * rows / columns)))
    spare = -count % across
    padded = np.full((count + spare, rows + 1, columns + 1, 3), _BACKGROUND, np.uint8)
    padded[:count, :rows, :columns] = tiles
    return padded.reshape(-1, across, rows + 1, columns + 1, 3).swapaxes(1, 2).reshape(-1, across * (columns + 1), 3)


def _enlarged(pixels: Array) -> Array:
    scale = max(1, min((WIDTH - 2 * MARGIN) // pixels.shape[1], _MOST_HEIGHT // pixels.shape[0]))
    return pixels.repeat(scale, axis=0).repeat(scale, axis=1)
