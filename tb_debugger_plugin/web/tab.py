"""The tab's own routes. They are private: only the bundled front end may rely on them."""

from collections.abc import Callable

import msgspec
from werkzeug import Request, Response

from ..engine import shapes
from ..engine.service import Service
from . import downloads
from .routing import Handler, integer, required

_PARAMETERS = {"details": "tensor", "source": "file", "files": "text"}  # Take one more parameter than `program`.
_IN_FRAME = ("details", "watches")  # May also be given a `frame`.


class TabRoutes:
    """The routes, each of which reads its request, calls the service's method of that name, and writes the reply."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> dict[str, Handler]:
        return {
            "/tab/download": self._download,
            "/tab/recording": self._video,
            **{f"/tab/{name}": self._typed(name) for name in shapes.ROUTES},
            "/tab/changes": lambda request: _reply("changes", self._service.changes(integer(request, "after", -1))),
        }

    def _typed(self, name: str) -> Handler:
        takes, _ = shapes.ROUTES[name]
        method: Callable[..., msgspec.Struct | None] = getattr(self._service, name)

        def handle(request: Request) -> Response:
            if takes and request.method != "POST":
                raise ValueError(f"tab/{name} takes a POST")
            body = [msgspec.json.decode(request.get_data(), type=takes)] if takes else []
            parameters: list[object] = [required(request, _PARAMETERS[name])] if name in _PARAMETERS else []
            parameters += [integer(request, "frame")] if name in _IN_FRAME and "frame" in request.args else []
            return _reply(name, method(request.args.get("program"), *body, *parameters) or shapes.Done())

        return handle

    def _download(self, request: Request) -> Response:
        """Serve a tensor as a file, for `?sample=ID&slicing=TEXT&format=npy|csv`."""
        sample, slicing = self._service.sample(integer(request, "sample")), request.args.get("slicing", "")
        return downloads.tensor(self._service.debugger, sample, slicing, required(request, "format"))

    def _video(self, request: Request) -> Response:
        path = self._service.video_file(request.args.get("program"), required(request, "file"))
        return downloads.video(request, path)


def _reply(route: str, reply: msgspec.Struct) -> Response:
    if route in shapes.BINARY_ROUTES:
        return Response(msgspec.msgpack.encode(reply), mimetype="application/msgpack")
    return Response(msgspec.json.encode(reply), mimetype="application/json")
