"""These are the bodies of Live's requests and replies."""

from msgspec import Struct

from ..schema.live import Frame
from .live import LiveSettings


class RecordingState(Struct):
    """This says how Live's recording stands."""

    running: bool
    frames: int
    dropped: int
    files: tuple[str, ...]  # Download with `tab/recording?program=&file=`.
    error: str


class LiveRequest(Struct, forbid_unknown_fields=True):
    """This asks for a frame. Frames are captured only while it is sent at least every two seconds."""

    viewer: str  # Any id that stays the same for one tab.
    settings: LiveSettings
    seen: int = 0  # No frame is sent unless the newest is newer than this.
    at: int | None = None  # For scrubbing: this frame, not the newest.


class LiveReply(Struct):
    """This is a frame, with the range of those that can be scrubbed through."""

    oldest: int
    newest: int  # 0 before the first frame.
    number: int
    frame: Frame | None


class RecordRequest(Struct, forbid_unknown_fields=True):
    """This starts a recording, or changes the settings of the one that runs. None stops it."""

    settings: LiveSettings | None
