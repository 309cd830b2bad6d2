"""The service behind Live's routes: frames, and videos of them."""

from pathlib import Path

from . import commands
from .bodies import LiveReply, LiveRequest, VideoRequest, VideoState
from .debugger import Debugger
from .program import Program
from .video import VideoWriter
from .video_page import in_a_grid, page_size

_LINKS = 20
_PAUSED = "The program is paused, and frames come only while it trains. Continue to record them."
_WAS_PAUSED = "Nothing was recorded: the program was paused, and frames come only while it trains."
_NO_FRAMES = "Nothing was recorded: the program computed none of these tensors meanwhile."
_NO_MP4 = "The video extra is missing, so this is a zip of PNG frames. For MP4, pip install av and restart TensorBoard."


class LiveService:
    """The methods of Live's routes."""

    def __init__(self, debugger: Debugger, logdir: str) -> None:
        self.debugger, self._logdir = debugger, logdir
        self._files: list[Path] = []

    def live(self, program: Program, asked: LiveRequest) -> LiveReply:
        with self.debugger.lock:
            live, frames = program.live, program.live.frames
            self._show_files(program)
            live.watch(asked.viewer, asked.settings)
            if asked.keep is not None:
                live.keep(asked.settings.wish_for(asked.keep))
            self.debugger.send_orders(program, only_views=True)
            oldest, newest = frames.oldest, frames.newest
            number = newest if asked.at is None else min(max(asked.at, oldest), newest)
            is_news = asked.at is not None or number > asked.seen
            make_frame = frames.seen_with(number, asked.settings) if is_news else None
        return LiveReply(oldest, newest, number, make_frame() if make_frame else None)

    def _show_files(self, program: Program) -> None:
        """Give the program the list of all video files, so that the links stay when the script is run again."""
        if program.live.video_files is not self._files:
            program.live.video_files = self._files
            self.debugger.touch()

    def record(self, program: Program, asked: VideoRequest) -> None:
        settings = asked.settings
        commands.refuse_if_saved(program)
        with self.debugger.changing():
            video = program.live.video
            self._show_files(program)
            if settings is None:
                if video and video.is_running:
                    video.ended_paused = program.stop is not None
                program.live.stop_video()
            elif program.link is None:
                raise ValueError(f"there is nothing to record: {program.name} is gone")
            else:
                cards = asked.cards or in_a_grid(settings.tensors)
                if video is None or not video.is_running:
                    video = VideoWriter(self._logdir, settings.fps, page_size(cards), self._files, self.debugger.touch)
                program.live.start_video(video, settings, cards)
            self.debugger.send_orders(program, only_views=True)
        if video and settings is None:
            video.wait(timeout=10)

    def video_file(self, name: str) -> Path:
        path = next((path for path in self._files if path.name == name), None)
        if path is None or not path.exists():
            raise ValueError(f"no recording is called {name!r:.100}")
        return path


def video_state(program: Program) -> VideoState | None:
    video, paths = program.live.video, program.live.video_files
    if video is None and not paths:
        return None
    files = tuple(path.name for path in paths[-_LINKS:])
    notes = [f"{len(paths) - _LINKS:,} earlier recordings are in {paths[0].parent}."] if len(paths) > _LINKS else []
    if video is None:
        return VideoState(False, 0, 0, files, "", tuple(notes))
    if video.is_running and program.stop:
        notes.append(_PAUSED)
    if video.is_finished and not (video.frames or video.error):
        notes.append(_WAS_PAUSED if video.ended_paused else _NO_FRAMES)
    elif not video.is_mp4:
        notes.append(_NO_MP4)
    return VideoState(video.is_running, video.frames, video.dropped, files, video.error, tuple(notes))
