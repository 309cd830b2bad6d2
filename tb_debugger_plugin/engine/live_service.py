"""This serves Live's routes: frames, and recordings of them."""

from collections.abc import Callable
from pathlib import Path

from . import commands
from .debugger import Debugger
from .live import derive
from .live_shapes import LiveReply, LiveRequest, RecordingState, RecordRequest
from .program import Program
from .recording import Recording


class LiveService:
    """`find` gives the program that a route names."""

    def __init__(self, debugger: Debugger, find: Callable[[str | None], Program], logdir: str) -> None:
        self.debugger, self._program, self._logdir = debugger, find, logdir

    def live(self, wanted: str | None, asked: LiveRequest) -> LiveReply:
        program = self._program(wanted)
        with self.debugger.lock:
            live = program.live
            live.watch(asked.viewer, asked.settings)
            self.debugger.send_orders(program, only_views=True)
            oldest, newest = live.oldest, live.newest
            number = newest if asked.at is None else min(max(asked.at, oldest), newest)
            frames = live.up_to(number, asked.settings) if asked.at is not None or number > asked.seen else []
        return LiveReply(oldest, newest, number, derive(frames, asked.settings) if frames else None)

    def record(self, wanted: str | None, asked: RecordRequest) -> None:
        program = self._program(wanted)
        commands.refuse_if_saved(program)
        with self.debugger.changing():
            recording = program.live.recording
            if asked.settings is None:
                program.live.stop_recording()
            elif program.link is None:
                raise ValueError(f"there is nothing to record: {program.name} is gone")
            else:
                if recording is None or not recording.is_running:
                    recording = Recording(self._logdir, asked.settings.fps, self.debugger.touch)
                program.live.record(recording, asked.settings)
            self.debugger.send_orders(program, only_views=True)
        if recording and asked.settings is None:
            recording.wait(timeout=10)

    def recorded_file(self, wanted: str | None, name: str) -> Path:
        recording = self._program(wanted).live.recording
        path = next((path for path in recording.files if path.name == name), None) if recording else None
        if path is None or not path.exists():
            raise ValueError(f"no recording is called {name!r:.100}")
        return path


def recording_state(program: Program) -> RecordingState | None:
    if (recording := program.live.recording) is None:
        return None
    files = tuple(path.name for path in recording.files)
    return RecordingState(recording.is_running, recording.frames, recording.dropped, files, recording.error)
