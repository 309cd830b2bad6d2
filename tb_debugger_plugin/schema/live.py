"""The frames of the Live view, and what its viewers ask for."""

from collections.abc import Callable

from msgspec import Struct, structs

from ..tensors.dtypes import Array, is_text
from ..tensors.packing import Packed, pack
from ..tensors.pictures import Layout, Style, arrange, scale_levels, shrink
from ..tensors.summary import Summary, summarize
from .moment import Moment


class Wish(Struct, frozen=True):
    """A tensor that a viewer wants, and the way in which it wants it."""

    name: str
    example: int = 0
    show_all: bool = False


class KeepRequest(Struct, frozen=True):
    """A viewer's request to have the whole of a tensor added to its history, once."""

    number: int  # Tells one such request from the next.
    name: str


class LiveOrder(Struct, frozen=True):
    """What Live's viewers want between them, and how often."""

    wishes: tuple[Wish, ...]
    fps: float
    keep: KeepRequest | None = None

    def wishes_for(self, name: str) -> list[Wish]:
        return [wish for wish in self.wishes if wish.name == name]


class Section(Struct, frozen=True):
    """One tensor in one frame. Without a picture, `note` says why."""

    name: str
    shape: tuple[int, ...] = ()
    style: Style = "grid"
    picture: Packed | None = None  # float32 [tiles, rows, columns]. For `rgb`, 1, 3 or 4 channels in 0..255.
    strides: tuple[int, ...] = (1, 1, 1)  # A cell has the peak of a block of so many tiles, rows and columns.
    extent: tuple[int, ...] = (1, 1, 1)  # The tiles, rows and columns that the cells cover between them.
    other_ends: Packed | None = None  # If blocks are pooled, the lowest of each whose peak is its highest, and so on.
    summary: Summary | None = None  # Of the part shown, before shrinking. Of a change or a variance, after it.
    note: str = ""
    older: str = ""  # The moment that it is from, if that is not the frame's.
    moment: Moment = Moment()
    example: int | None = None  # The example that was asked for, unless the section is the same for every one.
    axis: int | None = None  # The picture is of index `example` along this axis.
    shows: str = ""  # In words, which part of the tensor that is.
    show_all: bool = False
    is_transposed: bool = False  # The picture's rows are the tensor's columns.
    levels: tuple[float, ...] = (0, 255)  # For `rgb`, these two values are drawn as 0 and as 255.
    measure: str = ""  # The picture and the summary are of this, such as a change, and not of the values.
    history: tuple[float, ...] = ()  # A single number has had these values, of which the last is this one.
    steps: tuple[int, ...] = ()  # The step of each of those.


class Frame(Struct, frozen=True):
    """The sections of one step or evaluation batch."""

    step: int
    sections: tuple[Section, ...]
    batch: int | None = None  # The evaluation batch, while the program evaluates.
    part: int = 0  # The step's last pass that gave a section.
    missed: tuple[str, ...] = ()  # The tensors that were wanted, and were not computed.
    kept: int = 0  # The number of the latest `KeepRequest` that has been served.

    @property
    def moment(self) -> Moment:
        return Moment(self.step, self.batch, self.part)


def dated(section: Section, now: Moment) -> Section:
    return structs.replace(section, older="" if section.moment == now else section.moment.label(now))


def draw_section(blank: Section, read: Callable[[], Array], layout: Layout) -> Section:
    """Add the picture to a section. `read` gives the part of the tensor that it shows."""
    try:
        array = read()
        if is_text(array):
            return structs.replace(blank, note="not numeric: it holds strings")
        if not array.size:
            return structs.replace(blank, note="empty: it has no elements")
        if blank.shows and blank.axis is None and array.ndim > 2:
            # A tensor that all examples share has a size of 1 in the batch's place.
            array = array.squeeze(next(((axis,) for axis in (0, 1) if array.shape[axis] == 1), ()))
        style, tiles = arrange(array, layout)
        picture, other_ends, strides = shrink(style, tiles, blank.show_all)
        levels = scale_levels(picture, array.dtype.name) if style == "rgb" else blank.levels
    except Exception as error:  # One bad section must not end the rest.
        return structs.replace(blank, note=reason_of(error))
    return structs.replace(
        blank,
        style=style,
        picture=pack(picture),
        strides=strides,
        extent=tiles.shape,
        other_ends=None if other_ends is None or style == "rgb" else pack(other_ends),
        summary=summarize(array, sketched=False),
        is_transposed=style == "grid" and layout == "channels_last",
        levels=levels,
    )


def reason_of(error: Exception) -> str:
    return str(error) or type(error).__name__
