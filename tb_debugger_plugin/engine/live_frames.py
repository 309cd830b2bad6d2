"""Live's recent frames, and what one viewer has asked to see of them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct, structs

from ..schema.live import Frame, Section, Wish, dated
from ..tensors import limits
from ..tensors.dtypes import Array
from ..tensors.packing import pack, unpack
from ..tensors.summary import summarize
from .colours import Colours

_FRAMES = 150
_FRAME_BYTES = 48 * limits.MIB
_HISTORY_POINTS = 500
_HISTORIES = 256


class LiveSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """One viewer's choices."""

    tensors: tuple[str, ...]  # The sections on screen, in order.
    fps: float = 10  # 0 asks for no new frames.
    batch_element: int = 0
    show_all: bool = False
    mode: Literal["values", "variance", "change"] = "values"
    window: int = 15  # The frames that `variance` looks back over.
    colours: Colours = Colours()

    def __post_init__(self) -> None:
        if len(self.tensors) > limits.LIVE_SECTIONS:
            raise ValueError(f"Live shows at most {limits.LIVE_SECTIONS} sections at a time")
        if not (0 <= self.fps <= 60 and 2 <= self.window <= _FRAMES and 0 <= self.batch_element < 1 << 31):
            raise ValueError(f"Live needs 0 to 60 frames a second, a window of 2 to {_FRAMES}, and an element from 0")

    def wish_for(self, name: str) -> Wish:
        return Wish(name, self.batch_element, self.show_all)


class _Point(NamedTuple):
    frame: int
    step: int
    value: float


class Frames:
    """A program's recent frames, numbered from 1. The caller holds the engine's lock."""

    def __init__(self) -> None:
        self.newest = 0
        self._frames: deque[Frame] = deque()
        self._bytes = 0
        # A single number's history is by its name and example, and the one that was added to last comes last.
        self._histories: dict[tuple[str, int | None], deque[_Point]] = {}

    @property
    def oldest(self) -> int:
        return self.newest - len(self._frames) + 1

    def add(self, frame: Frame) -> None:
        """Add a frame. A tensor that the step has not computed keeps its last picture, which says where it is from."""
        self.newest += 1
        for section in {(each.name, each.example): each for each in frame.sections if _is_scalar(each)}.values():
            self._add_point(section)
        earlier = self._frames[-1].sections if self._frames else ()
        held = (dated(each, frame.moment) for each in earlier if each.name in frame.missed)
        self._frames.append(frame := structs.replace(frame, sections=(*frame.sections, *held)))
        self._bytes += _size(frame)
        while len(self._frames) > _FRAMES or (self._bytes > _FRAME_BYTES and len(self._frames) > 2):
            self._bytes -= _size(self._frames.popleft())

    def _add_point(self, section: Section) -> None:
        assert section.picture is not None
        key = section.name, section.example
        points = self._histories[key] = self._histories.pop(key, deque(maxlen=_HISTORY_POINTS))
        point = _Point(self.newest, section.moment.step, unpack(section.picture).item())
        if not points or points[-1][1:] != point[1:]:  # A paused program draws its stop again at each change of view.
            points.append(point)
        if len(self._histories) > _HISTORIES:
            del self._histories[next(iter(self._histories))]

    def seen_with(self, number: int, settings: LiveSettings) -> Callable[[], Frame] | None:
        """Return a function that makes that frame for these settings, and that can be called without the lock."""
        frames = list(self._frames)[: max(0, number - self.oldest + 1)]
        if not frames:
            return None
        last = frames[-1]
        sections = [each for name in settings.tensors if (each := _find(last, settings.wish_for(name)))]
        sections = [self._with_history(each, number) if _is_scalar(each) else each for each in sections]

        def make() -> Frame:
            shown = (structs.replace(_in_mode(each, frames, settings), other_ends=None) for each in sections)
            return structs.replace(last, sections=tuple(shown))

        return make

    def _with_history(self, section: Section, number: int) -> Section:
        points = [each for each in self._histories.get((section.name, section.example), ()) if each.frame <= number]
        values, steps = tuple(each.value for each in points), tuple(each.step for each in points)
        return structs.replace(section, history=values, steps=steps)


def _size(frame: Frame) -> int:
    return sum(len(each.data) for section in frame.sections for each in (section.picture, section.other_ends) if each)


def _is_scalar(section: Section) -> bool:
    return section.picture is not None and section.style != "rgb" and section.picture.shape == (1, 1, 1)


def _find(frame: Frame, wish: Wish) -> Section | None:
    """Return the section for a wish. Another example never stands in. Another level of detail does, and is labelled."""
    fitting = [each for each in frame.sections if each.name == wish.name and each.example in (None, wish.example)]
    return max(fitting, key=lambda each: each.show_all == wish.show_all, default=None)


def _comparable(section: Section, frames: Sequence[Frame], wish: Wish) -> Iterator[Section]:
    """Return the section, and then back in time each other capture whose cells stand for the same elements."""
    yield (later := section)
    for frame in reversed(frames):
        each = _find(frame, wish)
        is_alike = each is not None and _cells(each) == _cells(section)
        if each and is_alike and (each.moment, each.picture) != (later.moment, later.picture):
            yield (later := each)


def _cells(section: Section) -> object:
    return section.picture and section.extent, section.strides, section.axis


@np.errstate(all="ignore")
def _in_mode(section: Section, frames: Sequence[Frame], settings: LiveSettings) -> Section:
    if settings.mode == "values" or not section.picture or section.style == "rgb" or _is_scalar(section):
        return section
    needed = 2 if settings.mode == "change" else settings.window
    history = list(itertools.islice(_comparable(section, frames, settings.wish_for(section.name)), needed))
    if len(history) < 2:
        note = f"Its {settings.mode} needs a second frame of this shape"
        return structs.replace(section, picture=None, summary=None, note=note)
    # A block's peak may swap ends between frames, so each end is followed by itself, and the larger result is shown.
    ends, blocks = np.array([_ends(each) for each in history]), " of blocks' ends" * bool(section.other_ends)
    if settings.mode == "change":
        derived = ends[0] - ends[1].astype(np.float64)
        measure = f"change{blocks} since {history[1].moment.label(section.moment)}"
    else:
        derived, measure = np.var(ends, axis=0, dtype=np.float64), f"variance{blocks} over {len(history)} frames"
    derived = np.where(np.abs(derived[0]) > np.abs(derived[-1]), derived[0], derived[-1])
    largest, values = np.finfo(np.float32).max, unpack(section.picture)
    picture = np.where(np.isfinite(values), np.clip(derived, -largest, largest), values).astype(np.float32)
    return structs.replace(section, picture=pack(picture), summary=summarize(picture, sketched=False), measure=measure)


def _ends(section: Section) -> list[Array]:
    """Return the lowest and the highest element of each block, or just the elements if none are pooled."""
    ends = [unpack(each) for each in (section.picture, section.other_ends) if each]
    return [np.minimum(*ends), np.maximum(*ends)] if section.other_ends else ends
