"""The routes that serve the tab's own code.

It is the same for everyone and holds no data, so anyone may fetch it. A browser that the other routes refuse can then
at least show why.
"""

import importlib.resources
from functools import partial

from werkzeug import Request, Response

from .routing import Handler


def routes() -> dict[str, Handler]:
    return {f"/{name}": partial(_script, name) for name in ("index.js", "matcher.js")}


def _script(name: str, _: Request) -> Response:
    script = importlib.resources.files("tb_debugger_plugin").joinpath(f"static/{name}")
    return Response(script.read_bytes(), mimetype="text/javascript")
