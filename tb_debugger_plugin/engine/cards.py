"""The layout of a Live video: where each section lies on its page."""

import math
from collections.abc import Sequence

from msgspec import Struct, structs

from ..tensors import limits

_LONGEST_SIDE = 3840
_SMALLEST = 480, 120
_PLAIN_PAGE = 800, 450
_PLAIN_CARD = 280, 150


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


def page_size(cards: Sequence[Card]) -> tuple[int, int]:
    """Return the size of a page that holds the cards. Both sides are even, as video needs."""
    width, height = (
        min(max(side, least), _LONGEST_SIDE) for side, least in zip(_extent(cards), _SMALLEST, strict=True)
    )
    return width + width % 2, height + height % 2


def fitted(cards: Sequence[Card], page: tuple[int, int]) -> list[Card]:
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


def _extent(cards: Sequence[Card]) -> tuple[int, int]:
    return max(card.x + card.width for card in cards), max(card.y + card.height for card in cards)
