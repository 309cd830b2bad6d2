"""This keeps a program's Live view: who is watching, the recent frames, and the recording."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct, structs

from ..schema.live import Frame, LiveOrder, Section
from ..tensors import limits
from ..tensors.packing import pack, unpack
from .painting import Colours
from .recording import Recording

_LEASE_SECONDS = 2.5
_FRAMES = 150
_FRAME_BYTES = 48 * limits.MIB
_VIEWERS = 64


class LiveSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """These are one viewer's choices."""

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


class LiveView:
    """It keeps the frames, numbered from 1, and merges the viewers' wishes. The caller holds the engine's lock."""

    def __init__(self) -> None:
        self.newest = 0
        self.recording: Recording | None = None
        self._recorded: LiveSettings | None = None
        self._frames: deque[Frame] = deque()
        self._bytes = 0
        self._viewers: dict[str, tuple[LiveSettings, float]] = {}

    @property
    def oldest(self) -> int:
        return self.newest - len(self._frames) + 1

    def watch(self, viewer: str, settings: LiveSettings) -> None:
        """Holds for a moment only, so that a closed or hidden tab stops costing anything."""
        if viewer in self._viewers or len(self._viewers) < _VIEWERS:
            self._viewers[viewer] = settings, time.monotonic() + _LEASE_SECONDS

    def order(self) -> LiveOrder | None:
        now = time.monotonic()
        self._viewers = {viewer: lease for viewer, lease in self._viewers.items() if lease[1] > now}
        wanted = [settings for settings, _ in self._viewers.values() if settings.fps and settings.tensors]
        if self._recorded and self.recording and self.recording.is_running:
            wanted.append(self._recorded)
        if not wanted:
            return None
        names = tuple(dict.fromkeys(name for settings in wanted for name in settings.tensors))
        fps = max(settings.fps for settings in wanted)
        return LiveOrder(names[: limits.LIVE_SECTIONS * 2], fps, wanted[-1].batch_element, wanted[-1].show_all)

    def add(self, frame: Frame) -> None:
        self._frames.append(frame)
        self.newest += 1
        self._bytes += _size(frame)
        while len(self._frames) > _FRAMES or (self._bytes > _FRAME_BYTES and len(self._frames) > 2):
            self._bytes -= _size(self._frames.popleft())
        if self.recording and (settings := self._recorded):
            frames = self.up_to(self.newest, settings)
            self.recording.add(lambda: derive(frames, settings), settings.colours)

    def drop_frames(self) -> None:
        self._frames, self._bytes, self.newest = deque(), 0, 0

    def up_to(self, number: int, settings: LiveSettings) -> list[Frame]:
        """That frame, last, and as many before it as the mode needs."""
        end = max(0, number - self.oldest + 1)
        needed = {"values": 1, "change": 2, "variance": settings.window}[settings.mode]
        return list(self._frames)[max(0, end - needed) : end]

    def record(self, recording: Recording, settings: LiveSettings) -> None:
        self.recording, self._recorded = recording, settings

    def stop_recording(self) -> None:
        if self.recording:
            self.recording.stop()
        self._recorded = None


def _size(frame: Frame) -> int:
    return sum(len(section.picture.data) for section in frame.sections if section.picture)


def derive(frames: Sequence[Frame], settings: LiveSettings) -> Frame:
    """The last frame, with the sections that the settings name, in their mode."""
    by_name = [{section.name: section for section in frame.sections} for frame in frames]
    sections = (
        _derived([earlier[name] for earlier in by_name if name in earlier], settings.mode)
        for name in settings.tensors
        if name in by_name[-1]
    )
    return structs.replace(frames[-1], sections=tuple(sections))


@np.errstate(all="ignore")
def _derived(history: list[Section], mode: str) -> Section:
    section = history[-1]
    if mode == "values" or section.picture is None or section.style == "rgb":
        return section
    shape = section.picture.shape
    pictures = [unpack(each.picture) for each in history if each.picture and each.picture.shape == shape]
    current = pictures[-1]
    if mode == "change":
        derived = current - pictures[0].astype(np.float64)
    else:
        derived = np.var(pictures, axis=0, dtype=np.float64)
    largest = np.finfo(np.float32).max
    derived = np.where(np.isfinite(current), np.clip(derived, -largest, largest), current)
    return structs.replace(section, picture=pack(derived.astype(np.float32)))
