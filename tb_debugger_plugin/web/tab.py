"""The tab's own code and routes. The routes are private: only the bundled front end may rely on them."""

import importlib.resources
from functools import partial

import msgspec
from werkzeug import Request, Response

from ..engine import bodies
from ..engine.service import Service
from . import downloads
from .routing import Handler, integer, required

_PARAMETERS = {"details": "tensor", "source": "file", "files": "text"}  # Take one more parameter than `program`.
_IN_FRAME = ("details", "watches")  # May also be given a `frame`.


def public_routes() -> dict[str, Handler]:
    """Return the routes of the tab's code, which holds no data. A browser that the others refuse can then show why."""
    return {f"/{name}": partial(_script, name) for name in ("index.js", "matcher.js")}


def _script(name: str, _: Request) -> Response:
    script = importlib.resources.files("tb_debugger_plugin").joinpath(f"static/{name}")
    return Response(script.read_bytes(), mimetype="text/javascript")


def routes(service: Service) -> dict[str, Handler]:
    return {
        "/tab/download": partial(_download, service),
        "/tab/recording": lambda request: downloads.video(request, service.video_file(required(request, "file"))),
        **{f"/tab/{name}": partial(_typed, service, name) for name in bodies.ROUTES},
    }


def _typed(service: Service, name: str, request: Request) -> Response:
    """Read the request, call the service's method of that name, and write the reply."""
    takes, _ = bodies.ROUTES[name]
    if takes and request.method != "POST":
        raise ValueError(f"tab/{name} takes a POST")
    given: list[object] = [msgspec.json.decode(request.get_data(), type=takes)] if takes else []
    given += [required(request, _PARAMETERS[name])] if name in _PARAMETERS else []
    given += [integer(request, "frame")] if name in _IN_FRAME and "frame" in request.args else []
    given += [integer(request, "after", -1)] if name == "changes" else []
    reply = service.call(name, request.args.get("program"), *given) or bodies.Done()
    if name in bodies.BINARY_ROUTES:
        return Response(msgspec.msgpack.encode(reply), mimetype="application/msgpack")
    return Response(msgspec.json.encode(reply), mimetype="application/json")


def _download(service: Service, request: Request) -> Response:
    """Serve a tensor as a file, for `?sample=ID&slicing=TEXT&format=npy|csv`. Several ids give their history."""
    ids = msgspec.json.decode(f"[{required(request, 'sample')}]", type=list[int])
    samples, slicing = list(map(service.sample, ids)), request.args.get("slicing", "")
    return downloads.tensor(service.debugger, samples, slicing, required(request, "format"))
