"""A program's Live view: who is watching, the recent frames, and the video."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path

from ..schema.live import Frame, KeepRequest, LiveOrder, Wish
from ..tensors import limits
from .live_frames import Frames, LiveSettings
from .video import VideoWriter
from .video_page import Card

_LEASE_SECONDS = 2.5
_VIEWERS = 64
_KEEP_SECONDS = 60  # A tensor that is never computed again must not be waited for for ever.
_KEEP_FPS = 10


class LiveView:
    """The viewers' merged wishes, and the frames for them and for the video. The caller holds the engine's lock."""

    def __init__(self) -> None:
        self.frames = Frames()
        self.video: VideoWriter | None = None
        self.video_files: Sequence[Path] = ()  # All that this TensorBoard has written, of any program.
        self._video_settings: tuple[LiveSettings, Sequence[Card]] | None = None
        self._viewers: dict[str, tuple[LiveSettings, float]] = {}
        self._keeping: tuple[KeepRequest, Wish, float] | None = None

    def watch(self, viewer: str, settings: LiveSettings) -> None:
        """Note a viewer's settings, for a moment only, so that a closed or hidden tab stops costing anything."""
        if viewer in self._viewers or len(self._viewers) < _VIEWERS:
            self._viewers[viewer] = settings, time.monotonic() + _LEASE_SECONDS

    def keep(self, wish: Wish) -> None:
        """Have the whole tensor added to its history the next time that it is computed."""
        self._keeping = KeepRequest(time.time_ns() // 1000, wish.name), wish, time.monotonic() + _KEEP_SECONDS

    def order(self) -> LiveOrder | None:
        now = time.monotonic()
        self._viewers = {viewer: lease for viewer, lease in self._viewers.items() if lease[1] > now}
        wanted = [settings for settings, _ in self._viewers.values() if settings.fps and settings.tensors]
        if self._video_settings and self.video and self.video.is_running:
            wanted.insert(0, self._video_settings[0])
        wishes = [settings.wish_for(name) for settings in wanted for name in settings.tensors]
        keep = None
        if self._keeping and self._keeping[2] > now:
            keep, wishes = self._keeping[0], [self._keeping[1], *wishes]
        if not wishes:
            return None
        fps = max((settings.fps for settings in wanted), default=_KEEP_FPS)
        return LiveOrder(tuple(itertools.islice(dict.fromkeys(wishes), limits.LIVE_SECTIONS * 2)), fps, keep)

    def add(self, frame: Frame) -> None:
        self.frames.add(frame)
        if self._keeping and self._keeping[0].number == frame.kept:
            self._keeping = None
        if self.video and self._video_settings:
            settings, cards = self._video_settings
            if make_frame := self.frames.seen_with(self.frames.newest, settings):
                self.video.add(make_frame, settings.colours, cards)

    def start_video(self, video: VideoWriter, settings: LiveSettings, cards: Sequence[Card]) -> None:
        self.video, self._video_settings = video, (settings, cards)

    def stop_video(self) -> None:
        if self.video:
            self.video.stop()
        self._video_settings = None
