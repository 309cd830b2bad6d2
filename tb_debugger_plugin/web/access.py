"""The rule for who may call the routes: the owner on loopback, and anyone else only with a token."""

import atexit
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import IO
from urllib.parse import urlsplit

from werkzeug import Request, Response
from werkzeug.utils import redirect

from ..engine.bodies import Refusal
from ..protocol import peers, tokens

_ONLY_THE_OWNER = "Without a token, only the account that started TensorBoard gets in, and only on loopback."
_FOREIGN = "The debugger takes no requests from another site's page."
_PRINTED = "TensorBoard printed a link with the token as it started."


class Access:
    """The check of the caller, Origin and Host. TensorBoard checks none, and these routes control a process."""

    def __init__(self, allowed_hosts: Collection[str], own_token: str | None, url: Callable[[], str]) -> None:
        # `own_token` is the user's, which is let in but never shown. `url` gives TensorBoard's address.
        self._allowed_hosts, self._url = allowed_hosts, url
        self._token = secrets.token_hex(24)
        self._tokens = [self._token, own_token] if own_token else [self._token]
        self._link_file: IO[str] | None = None
        self._is_link_printed = False
        self._writing = threading.Lock()

    def print_link(self) -> None:
        print(f"From another machine, open the Debugger tab at {self._link}", file=sys.stderr, flush=True)
        self._is_link_printed = True

    @property
    def _link(self) -> str:
        return f"{self._url()}data/plugin/debugger/login?token={self._token}"

    def log_in(self, request: Request) -> Response:
        """Trade a token for a cookie, and lead on to the tab, which says so if the token was wrong."""
        response = redirect("../../../#debugger", 303)
        if self._has_token(request):
            # Without a path it is for this route's folder, under whatever prefix the browser sees that.
            response.set_cookie(*self._cookie(request), path=None, httponly=True, samesite="Strict")
        return response

    def refusal(self, request: Request) -> Refusal | None:
        name, expected = self._cookie(request)
        if not (self._has_token(request) or tokens.is_same(request.cookies.get(name), expected)):
            if not _is_from_owner(request):
                return Refusal(self._where_the_link_is(), needs_token=True)
            # A page whose own name has been made to resolve to loopback calls through the owner's browser.
            host = _host_name(f"//{request.headers.get('Host', '')}")
            if request.headers.get("Host") and not peers.is_loopback(host) and not self._is_allowed(host):
                return Refusal(f"The host {host!r} is not this machine. {_remedy(host)}")
        return Refusal(reason) if (reason := self._foreign_page(request)) else None

    def _has_token(self, request: Request) -> bool:
        given = request.args.get("token") or (request.authorization and request.authorization.token)
        return any(tokens.is_same(given, each) for each in self._tokens)

    def _cookie(self, request: Request) -> tuple[str, str]:
        """Return the cookie's name and value.

        A browser sends a cookie to every port of a host, other accounts' too, so it holds only from the browser's own
        address. A proxy's address may change with each request.
        """
        caller = "a proxy" if "X-Forwarded-For" in request.headers else request.remote_addr
        return f"tb-debugger-{tokens.proof(self._token, 'name')[:8]}", tokens.proof(self._token, "cookie", caller)

    def _where_the_link_is(self) -> str:
        """Say where the link is. Notebooks and services hide what is printed, so it is also left in a private file."""
        text = f"{_ONLY_THE_OWNER} {_PRINTED if self._is_link_printed else ''}".strip()
        with self._writing, suppress(OSError):
            if self._link_file is None or not os.path.exists(self._link_file.name):
                file = tempfile.NamedTemporaryFile("w", prefix="tb-debugger-link-")  # noqa: SIM115
                atexit.register(file.close)
                print(self._link, file=file, flush=True)
                self._link_file = file
            text += f" Its account can read the link in the file {self._link_file.name} on {socket.gethostname()}."
        return text

    def _foreign_page(self, request: Request) -> str | None:
        host = request.headers.get("Host", "")
        # A browser sets this itself, and it holds behind any proxy. "none" is an address typed by hand.
        if site := request.headers.get("Sec-Fetch-Site"):
            return None if site in ("same-origin", "none") else _FOREIGN
        page = request.headers.get("Origin") or request.headers.get("Referer")
        if page is None or self._is_allowed(_host_name(page)):
            return None
        own = {host, request.headers.get("X-Forwarded-Host")}
        is_own = page.partition("://")[2].partition("/")[0] in own - {""}
        return None if is_own else f"{_FOREIGN} {_remedy(_host_name(page))}"

    def _is_allowed(self, name: str) -> bool:
        return any(name == each or (each.startswith(".") and name.endswith(each)) for each in self._allowed_hosts)


def _remedy(name: str) -> str:
    flag = f"--debugger_allowed_hosts {name or 'HOST'}"
    return f"If that is your proxy, as in Colab or JupyterHub, restart TensorBoard with {flag}"


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_from_owner(request: Request) -> bool:
    """Return whether the owner calls. Only TensorBoard's own server can tell: under any other, all need a token."""
    with suppress(KeyError, OSError):
        connection = request.environ["werkzeug.socket"]
        return peers.is_owners(connection.getpeername()[:2], connection.getsockname()[:2])
    return False
