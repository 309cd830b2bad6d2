"""What every route shares: its parameters, and how it refuses."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec
from werkzeug import Request, Response
from werkzeug.exceptions import RequestEntityTooLarge

from ..engine.commands import Stale
from ..engine.pauses import Dropped
from ..tensors import limits
from .access import Access

Handler: TypeAlias = Callable[[Request], Response]


def application(handler: Handler, access: Access | None) -> Any:
    """Return the handler as a WSGI application. Without `access`, anyone may call it."""

    def respond(request: Request) -> Response:
        request.max_content_length = request.max_form_memory_size = limits.REQUEST_BYTES
        try:
            refusal = access.refusal(request) if access else None
            response = as_json(msgspec.to_builtins(refusal), 403) if refusal else handler(request)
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
    with suppress(ValueError):
        if abs(number := int(text)) < 1 << 62:
            return number
    raise ValueError(f"the parameter {name} must be a whole number, not {text!r:.40}")
