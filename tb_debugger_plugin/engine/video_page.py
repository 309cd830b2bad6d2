"""A Live frame painted as one page of a video, with its cards laid out and drawn as the tab does."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from msgspec import Struct, structs
from PIL import Image, ImageDraw, ImageFont

from ..schema.live import Frame, Section
from ..tensors import limits
from ..tensors.dtypes import Array
from ..tensors.packing import unpack
from ..tensors.pictures import finite_range, usual_value
from .colours import MARKS, Colours, colour, marked

CAPTION = 22  # A video's step is written in a band of this height.
MARGIN = 8
_LONGEST_SIDE = 3840
_SMALLEST = 480, 120
_PLAIN_PAGE = 800, 450
_PLAIN_CARD = 280, 150
_LINE = 15
_AXIS = 50  # A curve leaves this much room for the numbers on its left.
_LEAST_COVER = 0.25  # Square cells that would cover less of their room than this are stretched.
_BACKGROUND = 32, 33, 36
_BORDER = 70, 70, 74
_TEXT = 240, 240, 240
_MUTED = 175, 175, 175
_CURVE = 255, 157, 60

Size = tuple[int, int]


class Card(Struct, frozen=True, forbid_unknown_fields=True):
    """The place of one section on screen, in pixels."""

    name: str
    title: str  # The name, as it is cut to fit.
    x: int
    y: int
    width: int
    height: int

    def __post_init__(self) -> None:
        sides = self.x, self.y, self.width - 1, self.height - 1
        if not all(0 <= side < 1 << 16 for side in sides) or len(self.title) > limits.NAME_LENGTH:
            raise ValueError(
                "a card needs a place from 0, a size from 1 to 65,536 pixels, and a title of a name's length"
            )


def in_a_grid(names: Sequence[str]) -> list[Card]:
    """Return the layout of a video that was asked for without one."""
    across = math.ceil(math.sqrt(len(names)))
    down = math.ceil(len(names) / across)
    width, height = max(_PLAIN_CARD[0], _PLAIN_PAGE[0] // across), max(_PLAIN_CARD[1], _PLAIN_PAGE[1] // down)
    return [
        Card(name, name, at % across * width, at // across * height, width, height) for at, name in enumerate(names)
    ]


def page_size(cards: Sequence[Card]) -> Size:
    """Return the size of a page that holds the cards. Both sides are even, as video needs."""
    sides = zip(_extent(cards), _SMALLEST, strict=True)
    width, height = (min(max(side, least), _LONGEST_SIDE) for side, least in sides)
    return width + width % 2, height + height % 2


def _fitted(cards: Sequence[Card], page: Size) -> list[Card]:
    """Squeeze cards that have come to need more room into the page, since a video has one size."""
    across, down = (min(1, room / needed) for room, needed in zip(page, _extent(cards), strict=True))
    return [
        structs.replace(
            card,
            x=round(card.x * across),
            y=round(card.y * down),
            width=math.ceil(card.width * across),
            height=math.ceil(card.height * down),
        )
        for card in cards
    ]


def _extent(cards: Sequence[Card]) -> Size:
    return max(card.x + card.width for card in cards), max(card.y + card.height for card in cards)


def paint(frame: Frame, colours: Colours, cards: Sequence[Card], page: Size) -> Image.Image:
    """Paint a frame's page, with its step in a band above."""
    sections = {section.name: section for section in frame.sections}
    pictures = (each.picture for each in frame.sections if each.style != "rgb" and not each.history)
    mapped = [unpack(each) for each in pictures if each]
    shared = finite_range(*mapped) if colours.shared_range else None
    image = Image.new("RGB", (page[0], CAPTION + page[1]), _BACKGROUND)
    ImageDraw.Draw(image).text((MARGIN, 4), frame.moment.label(), _TEXT, _font(13))
    for card in _fitted(cards, page):
        section = sections.get(card.name) or Section(card.name, note="Not computed in this frame")
        image.paste(_card(card, section, colours, shared), (card.x, CAPTION + card.y))
    return image


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


@lru_cache(maxsize=512)
def _lettering(text: str, size: int) -> Image.Image:
    """Return a line of text as a mask. That takes longer than all else on a page, and most text repeats."""
    line = " ".join(text.splitlines())
    mask = Image.new("L", (math.ceil(_font(size).getlength(line)) + 1, _LINE + 2))
    ImageDraw.Draw(mask).text((0, 0), line, 255, _font(size))
    return mask


def _card(card: Card, section: Section, colours: Colours, shared: tuple[float, float] | None) -> Image.Image:
    image = Image.new("RGB", (card.width, card.height), _BACKGROUND)
    pen, room = ImageDraw.Draw(image), (card.width - 2 * MARGIN, card.height - 3 * _LINE - MARGIN)
    pen.line([(0, 0), (card.width - 1, 0), (card.width - 1, card.height)], _BORDER)
    title = _lettering(card.title[-200:], 12)
    # The end of a name says most, so it is the start that a narrow card hides.
    image.paste(_TEXT, (min(MARGIN, card.width - MARGIN - title.width), 2), title)
    image.paste(_MUTED, (MARGIN, 2 + _LINE), _lettering(_subtitle(section), 11))
    image.paste(_MUTED, (MARGIN, card.height - _LINE - 1), _lettering(_caption(section), 11))
    if section.picture is None:
        image.paste(_MUTED, (MARGIN, card.height // 2), _lettering(section.note[:200], 11))
    elif min(room) > 0:
        image.paste(_picture(section, unpack(section.picture), colours, shared, room), (MARGIN, 2 * _LINE + 4))
    return image


def _subtitle(section: Section) -> str:
    shape = f"[{','.join(map(str, section.shape))}]" if section.shape else ""
    older, pooled = section.older and f"from {section.older}", "pooled" * (max(section.strides) > 1)
    return "  ".join(filter(None, (older, pooled, shape, section.shows, section.measure)))


def _caption(section: Section) -> str:
    if section.history:
        return f"{section.history[-1]:.4g}  steps {section.steps[0]} to {section.steps[-1]}"
    text, summary = "", section.summary
    if summary and (summary.nan or summary.inf):
        text += f"{summary.nan} NaN  {summary.inf} Inf  "
    if summary and summary.mean is not None:
        digits = _digits_apart(summary.min or 0, summary.max or 0)
        text += f"{summary.min:.{digits}g} to {summary.max:.{digits}g}, mean {summary.mean:.{digits}g}"
    return text


def _digits_apart(low: float, high: float) -> int:
    return next((digits for digits in range(3, 10) if f"{low:.{digits}g}" != f"{high:.{digits}g}"), 3)


def _picture(
    section: Section, values: Array, colours: Colours, shared: tuple[float, float] | None, room: Size
) -> Image.Image:
    if section.history:
        return _curve(np.array(section.history), np.array(section.steps), room)
    aspect = section.extent[2] / section.extent[1]
    if section.style == "rgb":
        return _mosaic(_photograph(values)[None], _brightness(values)[None], aspect, room, may_stretch=False)
    low, high = shared or finite_range(values)
    map_name: str = colours.map
    if colours.centred and low < 0 < high:
        map_name, low, high = "signed", -max(-low, high), max(-low, high)
    pixels = colour(values, map_name, low, high)
    if section.style == "bars":
        return _bars(values[0, 0], pixels[0, 0], min(low, 0), max(high, 0), room)
    is_image_like = section.style == "tiles" and max(aspect, 1 / aspect) <= 2
    return _mosaic(pixels, values, aspect, room, may_stretch=not is_image_like)


def _photograph(channels: Array) -> Array:
    levels = np.nan_to_num(np.moveaxis(channels, 0, -1)).clip(0, 255)
    if len(channels) == 4:
        alpha = levels[..., 3:] / 255
        levels = levels[..., :3] * alpha + np.array(_BACKGROUND) * (1 - alpha)
    pixels = np.broadcast_to(levels, (*levels.shape[:2], 3)).round().astype(np.uint8)
    return marked(pixels, _brightness(channels))


@np.errstate(all="ignore")
def _brightness(channels: Array) -> Array:
    return np.asarray(channels.sum(axis=0, dtype=np.float64))


def _bars(values: Array, pixels: Array, low: float, high: float, room: Size) -> Image.Image:
    """Draw bars. Where several share a column, the longest is drawn, so that no spike or NaN is lost."""
    shown = np.arange(room[0]) * len(values) // room[0]
    by_length = np.argsort(np.abs(values))
    shown[by_length * room[0] // len(values)] = by_length
    values, levels = values[shown], np.linspace(high, low, room[1])[:, None]
    slack = (high - low) / (2 * room[1])
    filled = (levels >= np.minimum(values, 0) - slack) & (levels <= np.maximum(values, 0) + slack)
    image = Image.new("RGB", room, _BORDER)
    image.paste(Image.fromarray(pixels[shown][None]).resize(room), mask=Image.fromarray(filled | ~np.isfinite(values)))
    return image


def _mosaic(tiles: Array, values: Array, aspect: float, room: Size, may_stretch: bool) -> Image.Image:
    """Arrange the tiles so that they are largest, by the rule of the tab's `fitMosaic`."""
    count, rows, columns, _ = tiles.shape
    gap = 0 if count == 1 else 1 if count > 64 else 3

    def room_of_tile(across: int) -> tuple[float, float]:
        return max(1, (room[0] + gap) / across - gap), max(1, (room[1] + gap) / math.ceil(count / across) - gap)

    across = max(range(1, count + 1), key=lambda each: min(room_of_tile(each)[1], room_of_tile(each)[0] / aspect))
    wide, tall = room_of_tile(across)
    if not may_stretch or min(tall, wide / aspect) ** 2 * aspect >= _LEAST_COVER * wide * tall:
        wide, tall = min(wide, tall * aspect), min(tall, wide / aspect)
    width, height = max(1, int(wide)), max(1, int(tall))
    scaled = _peaks(tiles, values, min(height, rows), min(width, columns))
    scaled = scaled.take(_cells_under(height, scaled.shape[1]), 1).take(_cells_under(width, scaled.shape[2]), 2)
    down = math.ceil(count / across)
    padded = np.full((down * across, height + gap, width + gap, 3), _BACKGROUND, np.uint8)
    padded[:count, :height, :width] = scaled
    joined = padded.reshape(down, across, height + gap, -1).swapaxes(1, 2).reshape(down * (height + gap), -1, 3)
    image = Image.new("RGB", room, _BACKGROUND)
    image.paste(Image.fromarray(joined), (max(0, room[0] + gap - joined.shape[1]) // 2, 0))
    return image


def _peaks(tiles: Array, values: Array, height: int, width: int) -> Array:
    """Give a pixel that several cells share the colour of the most unusual one. A NaN or an Inf comes first."""
    count, rows, columns = values.shape
    if (rows, columns) == (height, width):
        return tiles
    distance = np.nan_to_num(np.abs(values.astype(np.float64) - usual_value(values)), nan=np.inf).ravel()
    tile, row, column = np.ogrid[:count, :rows, :columns]
    pixel = ((tile * height + row * height // rows) * width + column * width // columns).ravel()
    furthest = np.zeros(count * height * width)
    np.maximum.at(furthest, pixel, distance)
    chosen = np.flatnonzero(distance == furthest[pixel])
    cell = np.empty(len(furthest), np.intp)
    cell[pixel[chosen]] = chosen
    return tiles.reshape(-1, 3)[cell].reshape(count, height, width, 3)


def _cells_under(pixels: int, cells: int) -> Array:
    return (2 * np.arange(pixels) + 1) * cells // (2 * pixels)


def _curve(values: Array, steps: Array, room: Size) -> Image.Image:
    image = Image.new("RGB", room, _BACKGROUND)
    pen, (low, high) = ImageDraw.Draw(image), finite_range(values)
    along = steps - steps[0] if (np.diff(steps) > 0).all() else np.arange(len(steps))
    xs = along / (along[-1] or 1) * (room[0] - _AXIS - 2) + _AXIS
    ys = (room[1] - 3) * ((high - values) / (high - low) if high > low else np.full(len(values), 0.5)) + 1
    points = [(x, y) for x, y, value in zip(xs, ys, values, strict=True) if math.isfinite(value)]
    pen.line(points * (2 if len(points) == 1 else 1), _CURVE, 2)
    for x in xs[~np.isfinite(values)]:
        pen.line([(x, 0), (x, room[1])], MARKS["nan"])
    digits = _digits_apart(low, high)
    pen.text((2, 0), f"{high:.{digits}g}", _MUTED, _font(10))
    pen.text((2, room[1] - 12), f"{low:.{digits}g}", _MUTED, _font(10))
    return image
