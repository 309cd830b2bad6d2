"""Live's video, written to the log directory on a thread of its own."""

import importlib.util
import io
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from ..saved import private_files
from ..schema.live import Frame
from ..schema.paths import is_url
from .colours import Colours
from .video_page import Card, Size, paint

_BACKLOG = 30
_FOLDER = Path("plugins", "debugger", "recordings")


class _Mp4File:
    """A fragmented MP4 file, flushed at every frame, so that one cut short still plays."""

    suffix = ".mp4"

    def __init__(self, path: Path, size: Size, fps: float) -> None:
        import av

        flags = {"movflags": "frag_every_frame+empty_moov+default_base_moof", "flush_packets": "1"}
        self._from_image = av.VideoFrame.from_image
        # A mounted bucket lets a file be opened for writing only once.
        self._output = io.FileIO(str(path), "x", opener=private_files.opener)
        self._file = av.open(self._output, "w", format="mp4", options=flags)
        quality = {"crf": "14", "preset": "veryfast", "tune": "zerolatency"}
        self._stream = self._file.add_stream("libx264", rate=max(1, round(fps)), options=quality)
        self._stream.width, self._stream.height = size
        self._stream.pix_fmt = "yuv420p"

    def write(self, image: Image.Image) -> None:
        self._file.mux(self._stream.encode(self._from_image(image)))

    def close(self) -> None:
        with self._output, self._file:
            self._file.mux(self._stream.encode(None))


class _PngFolder:
    """A folder of numbered PNG files."""

    suffix = ""

    def __init__(self, path: Path, size: Size, fps: float) -> None:
        private_files.make_folder(path)
        self._paths = (path / f"{number:06}.png" for number in itertools.count())

    def write(self, image: Image.Image) -> None:
        image.save(next(self._paths), compress_level=1)

    def close(self) -> None:
        """Do nothing: each file is complete once written."""


class VideoWriter:
    """The writer of one video, until it is stopped. It drops the frames that it cannot keep up with."""

    def __init__(self, logdir: str, fps: float, page: Size, files: list[Path], on_change: Callable[[], None]) -> None:
        """Start the thread, which adds its file to `files`. Raise ValueError if `logdir` cannot hold a video."""
        if not logdir or is_url(logdir):
            why = ", and this one is a URL" if logdir else ""
            raise ValueError(f"Recording needs a local log directory{why}: start TensorBoard with --logdir DIR.")
        self._folder = Path(logdir).expanduser() / _FOLDER
        try:
            private_files.make_folder(self._folder, exist_ok=True)
        except OSError as error:
            raise ValueError(_cannot_write(self._folder, error)) from None
        self.frames = self.dropped = 0
        self.error = ""
        self.is_running, self.is_finished, self.ended_paused = True, False, False
        self.is_mp4 = importlib.util.find_spec("av") is not None
        self._fps, self._page, self._files, self._on_change = fps, page, files, on_change
        self._queue: queue.SimpleQueue[tuple[Callable[[], Frame], Colours, Sequence[Card]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tb-debugger-recording", daemon=True)
        self._thread.start()

    def add(self, frame: Callable[[], Frame], colours: Colours, cards: Sequence[Card]) -> None:
        if self.is_running and self._queue.qsize() < _BACKLOG:
            self._queue.put((frame, colours, cards))
        else:
            self.dropped += self.is_running

    def stop(self) -> None:
        self.is_running = False
        self._queue.put(None)

    def wait(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        kind: type[_Mp4File | _PngFolder] = _Mp4File if self.is_mp4 else _PngFolder
        writer = None
        try:
            for make_frame, colours, cards in iter(self._queue.get, None):
                if not (frame := make_frame()).sections:
                    continue
                image = paint(frame, colours, cards, self._page)
                if writer is None:
                    writer = kind(path := self._new_path(kind.suffix), image.size, self._fps)
                    self._files.append(path)
                writer.write(image)
                self.frames += 1
                self._on_change()
            if writer:
                writer.close()
        except Exception as error:  # PyAV's errors share no narrower base with OSError.
            self.error = _cannot_write(self._folder, error)
            with suppress(Exception):
                if writer:
                    writer.close()
        self.is_running, self.is_finished = False, True
        self._on_change()

    def _new_path(self, suffix: str) -> Path:
        stamp = time.strftime("%Y%m%d-%H%M%S")
        paths = (self._folder / f"live-{stamp}-{number}{suffix}" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())


def _cannot_write(folder: Path, error: Exception) -> str:
    return f"Cannot record to {folder}: {getattr(error, 'strerror', None) or error}"
