"""The bodies of Live's requests and replies."""

from msgspec import Struct

from ..schema.live import Frame
from ..tensors import limits
from .cards import Card
from .live_frames import LiveSettings


class VideoState(Struct):
    """The state of Live's video."""

    running: bool
    frames: int
    dropped: int
    files: tuple[str, ...]  # Oldest first, earlier videos included. Download with `tab/recording?program=&file=`.
    error: str
    notes: tuple[str, ...]  # Why it is empty, or is no MP4.


class LiveRequest(Struct, forbid_unknown_fields=True):
    """A request for a frame. Frames are captured only while it is sent at least every two seconds."""

    viewer: str  # Any id that stays the same for one tab.
    settings: LiveSettings
    seen: int = 0  # No frame is sent unless the newest is newer than this.
    at: int | None = None  # For scrubbing: this frame, not the newest.
    keep: str | None = None  # The next value of this tensor is to go into its history, whole.


class LiveReply(Struct):
    """A frame, with the range of those that can be scrubbed through."""

    oldest: int
    newest: int  # 0 before the first frame.
    number: int
    frame: Frame | None


class VideoRequest(Struct, forbid_unknown_fields=True):
    """A request to start a video, or to change the settings of the one that runs. None stops it."""

    settings: LiveSettings | None
    cards: tuple[Card, ...] = ()  # Where the sections are on screen. Without these, they are put in a grid.

    def __post_init__(self) -> None:
        if self.settings and not (self.settings.tensors and len(self.cards) <= limits.LIVE_SECTIONS):
            raise ValueError(f"a recording needs 1 to {limits.LIVE_SECTIONS} sections")
