"""These are the frames of the Live view."""

from collections.abc import Callable

from msgspec import Struct

from ..tensors.dtypes import Array, is_text
from ..tensors.packing import Packed, pack
from ..tensors.pictures import Layout, Style, arrange, shrink
from ..tensors.summary import Summary, summarize

BATCHED_KINDS = frozenset({"input", "activation", "gradient", "attention"})


class LiveOrder(Struct, frozen=True):
    """This says which tensors Live wants, and how often."""

    tensors: tuple[str, ...]
    fps: float
    batch_element: int = 0
    show_all: bool = False


class Section(Struct, frozen=True):
    """A section is one tensor in one frame. Without a picture, `note` says why."""

    name: str
    shape: tuple[int, ...] = ()
    style: Style = "grid"
    picture: Packed | None = None  # float32 [tiles, rows, columns]. For `rgb`, 1, 3 or 4 channels in 0..255.
    strides: tuple[int, ...] = (1, 1, 1)  # The picture holds every nth tile, row and column.
    summary: Summary | None = None  # Of the batch element shown, before shrinking.
    note: str = ""
    older: str = ""  # The moment that it is from, if that is not the frame's.


class Frame(Struct, frozen=True):
    """A frame holds the sections of one step or evaluation batch."""

    step: int
    sections: tuple[Section, ...]
    batch: int | None = None  # The evaluation batch, while the program evaluates.


def draw_section(
    name: str, shape: tuple[int, ...] | None, read: Callable[[], Array], layout: Layout, show_all: bool
) -> Section:
    """`shape` is the whole tensor's, where `read` gives only one batch element."""
    try:
        array = read()
        shape = array.shape if shape is None else shape
        if is_text(array):
            return Section(name, shape, note="not numeric: it holds strings")
        if not array.size:
            return Section(name, shape, note="empty: it has no elements")
        style, tiles = arrange(array, layout)
        picture, strides = shrink(style, tiles, show_all)
    except Exception as error:  # `read` may be a user's function; one bad section must not end the rest.
        return Section(name, shape or (), note=str(error) or type(error).__name__)
    summary = summarize(array, sketched=False)
    if style == "rgb" and array.dtype.kind not in "iu" and (summary.max or 0) <= 1:
        picture *= 255
    return Section(name, shape, style, pack(picture), strides, summary)
