"""What every route shares: who may call it, its parameters, and how it refuses."""

import ipaddress
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import msgspec
from werkzeug import Request, Response
from werkzeug.exceptions import RequestEntityTooLarge

from ..engine.commands import Stale
from ..engine.pauses import Dropped
from ..tensors import limits

Handler: TypeAlias = Callable[[Request], Response]


@dataclass(frozen=True)
class Access:
    """TensorBoard checks neither Origin nor Host, and these routes control a process."""

    loopback_only: bool
    allowed_hosts: Collection[str]

    def refusal(self, request: Request) -> str | None:
        host = request.headers.get("Host", "")
        name = _host_name(f"//{host}")
        if self.loopback_only and host and not is_loopback(name) and not self._is_allowed(name):
            return f"The host {name!r} is not this machine. If it is your proxy, add it to --debugger_allowed_hosts."
        # A browser sets this itself, and it holds behind any proxy. "none" is an address typed by hand.
        if site := request.headers.get("Sec-Fetch-Site"):
            return None if site in ("same-origin", "none") else _FOREIGN
        page = request.headers.get("Origin") or request.headers.get("Referer")
        if page is None or self._is_allowed(_host_name(page)):
            return None
        own = {host, request.headers.get("X-Forwarded-Host")}
        return None if page.partition("://")[2].partition("/")[0] in own - {""} else _FOREIGN

    def _is_allowed(self, name: str) -> bool:
        return any(name == each or (each.startswith(".") and name.endswith(each)) for each in self.allowed_hosts)


_FOREIGN = "The debugger takes no requests from another site's page."


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def application(handler: Handler, access: Access) -> Any:
    """The handler as a WSGI application."""

    def respond(request: Request) -> Response:
        request.max_content_length = request.max_form_memory_size = limits.REQUEST_BYTES
        try:
            refusal = access.refusal(request)
            response = as_json({"error": refusal}, 403) if refusal else handler(request)
        except RequestEntityTooLarge:
            response = as_json({"error": f"a request may have at most {limits.REQUEST_BYTES:,} bytes"}, 413)
        except Dropped as error:
            response = as_json({"error": str(error)}, 410)
        except (ValueError, IndexError, RecursionError, msgspec.DecodeError) as error:
            response = as_json({"error": str(error)}, 409 if isinstance(error, Stale) else 400)
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-store"
        return response

    return Request.application(respond)


def as_json(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body, allow_nan=False), status, mimetype="application/json")


def required(request: Request, name: str) -> str:
    if name not in request.values:
        raise ValueError(f"the parameter {name} is missing")
    return request.values[name]


def integer(request: Request, name: str, default: int | None = None) -> int:
    if default is not None and not request.values.get(name):
        return default
    text = required(request, name)
    try:
        if abs(number := int(text)) < 1 << 62:
            return number
    except ValueError:
        pass
    raise ValueError(f"the parameter {name} must be a whole number, not {text!r:.40}")
