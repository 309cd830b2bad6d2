"""The tab's own routes. They are private: only the bundled front end may rely on them."""

import importlib.resources
from collections.abc import Callable
from typing import Any

import msgspec
from werkzeug import Request, Response

from ..engine import commands, inspection, shapes, views
from ..engine.debugger import Debugger
from ..engine.live import derive
from ..engine.program import Program
from ..engine.recording import Recording
from ..engine.store import Sample
from . import downloads
from .routing import Handler, integer, required

_LONG_POLL_SECONDS = 20


class TabRoutes:
    def __init__(self, debugger: Debugger, address: str | None, logdir: str) -> None:
        self._debugger, self._address, self._logdir = debugger, address, logdir

    def routes(self) -> dict[str, Handler]:
        return {
            "/index.js": _bundle,
            "/tab/download": self._download,
            "/tab/recording": self._recording,
            **{f"/tab/{name}": self._typed(name) for name in shapes.ROUTES},
        }

    def _typed(self, name: str) -> Handler:
        takes, _ = shapes.ROUTES[name]
        method: Callable[..., msgspec.Struct | None] = getattr(self, f"_{name}")

        def handle(request: Request) -> Response:
            if takes and request.method != "POST":
                raise ValueError(f"tab/{name} takes a POST")
            body = [msgspec.json.decode(request.get_data(), type=takes)] if takes else []
            reply: Any = method(request, *body) or shapes.Done()
            if name in shapes.BINARY_ROUTES:
                return Response(msgspec.msgpack.encode(reply), mimetype="application/msgpack")
            return Response(msgspec.json.encode(reply), mimetype="application/json")

        return handle

    def _optional(self, request: Request) -> Program | None:
        with self._debugger.lock:
            return self._debugger.find(request.args.get("program"))

    def _program(self, request: Request) -> Program:
        if (program := self._optional(request)) is None:
            raise ValueError("no program has connected yet")
        return program

    def _sample(self, sample_id: int) -> Sample:
        with self._debugger.lock:
            if (sample := self._debugger.store.get(sample_id)) is None:
                raise ValueError("that value has been dropped from memory")
            return sample

    def _changes(self, request: Request) -> shapes.Changes:
        seen = integer(request, "after", -1)
        self._debugger.wait_for(lambda: self._debugger.version != seen, _LONG_POLL_SECONDS)
        return shapes.Changes(self._debugger.version)

    def _state(self, request: Request) -> shapes.State:
        with self._debugger.lock:
            # A tab may still name a program of an earlier TensorBoard.
            program = self._debugger.programs.get(request.args.get("program", "")) or self._debugger.find(None)
            return views.state(self._debugger, program, self._address)

    def _tensors(self, request: Request) -> shapes.Tensors:
        with self._debugger.lock:
            return views.tensors(self._program(request))

    def _readings(self, request: Request) -> shapes.Readings:
        with self._debugger.lock:
            return views.readings(self._debugger, self._program(request))

    def _details(self, request: Request) -> shapes.Details:
        with self._debugger.lock:
            return views.details(self._debugger, self._program(request), required(request, "tensor"))

    def _source(self, request: Request) -> shapes.Source:
        with self._debugger.lock:
            return views.source(self._program(request), required(request, "file"))

    def _breakpoints(self, request: Request) -> shapes.Breakpoints:
        with self._debugger.lock:
            program = self._optional(request)
            table = program.breakpoints if program else self._debugger.first_breakpoints
            return shapes.Breakpoints(tuple(table.values()))

    def _log(self, request: Request) -> shapes.Log:
        with self._debugger.lock:
            program = self._program(request)
            return shapes.Log(tuple(program.log), program.logged - len(program.log))

    def _watches(self, request: Request) -> shapes.WatchResults:
        program = self._program(request)

        def result(text: str) -> shapes.WatchResult:
            try:
                return shapes.WatchResult(text, inspection.show(self._debugger, program, text), False)
            except ValueError as error:
                return shapes.WatchResult(text, str(error), True)

        return shapes.WatchResults(tuple(map(result, program.watches)))

    def _health(self, request: Request) -> shapes.HealthReply:
        with self._debugger.lock:
            program = self._program(request)
            program.health.want()
            self._debugger.send_orders(program, only_views=True)
            return views.health(program)

    def _command(self, request: Request, command: commands.Command) -> None:
        commands.run(self._debugger, self._program(request), command)

    def _edit_breakpoints(self, request: Request, edit: shapes.BreakpointEdit) -> None:
        removed = [(point.tensor, point.action) for point in edit.remove]
        commands.edit_breakpoints(self._debugger, self._optional(request), edit.add, removed)

    def _edit_watches(self, request: Request, edit: shapes.WatchEdit) -> None:
        commands.set_watches(self._debugger, self._program(request), edit.watches)

    def _assign(self, request: Request, edit: shapes.Assignment) -> None:
        inspection.assign(self._debugger, self._program(request), edit.stop, edit.tensor, edit.slicing, edit.value)

    def _query(self, _: Request, asked: shapes.QueryRequest) -> msgspec.Struct:
        return inspection.ask(self._debugger, self._sample(asked.sample), asked.slicing, asked.query)

    def _live(self, request: Request, asked: shapes.LiveRequest) -> shapes.LiveReply:
        with self._debugger.lock:
            program = self._program(request)
            live = program.live
            live.watch(asked.viewer, asked.settings)
            self._debugger.send_orders(program, only_views=True)
            oldest, newest = live.oldest, live.newest
            number = newest if asked.at is None else min(max(asked.at, oldest), newest)
            frames = live.up_to(number, asked.settings) if asked.at is not None or number > asked.seen else []
        return shapes.LiveReply(oldest, newest, number, derive(frames, asked.settings) if frames else None)

    def _record(self, request: Request, asked: shapes.RecordRequest) -> None:
        with self._debugger.changing():
            program = self._program(request)
            recording = program.live.recording
            if asked.settings is None:
                program.live.stop_recording()
            elif program.door is None:
                raise ValueError(f"there is nothing to record: {program.name} is gone")
            else:
                if recording is None or not recording.is_running:
                    recording = Recording(self._logdir, asked.settings.fps, self._debugger.touch)
                program.live.record(recording, asked.settings)
            self._debugger.send_orders(program, only_views=True)
        if recording and asked.settings is None:
            recording.wait(timeout=10)

    def _download(self, request: Request) -> Response:
        """?sample=ID&slicing=TEXT&format=npy|csv"""
        sample = self._sample(integer(request, "sample"))
        return downloads.tensor(self._debugger, sample, request.args.get("slicing", ""), required(request, "format"))

    def _recording(self, request: Request) -> Response:
        recording, name = self._program(request).live.recording, required(request, "file")
        path = next((path for path in recording.files if path.name == name), None) if recording else None
        if path is None or not path.exists():
            raise ValueError(f"no recording is called {name!r:.100}")
        return downloads.recording(request, path)


def _bundle(_: Request) -> Response:
    bundle = importlib.resources.files("tb_debugger_plugin").joinpath("static/index.js")
    return Response(bundle.read_bytes(), mimetype="text/javascript")
