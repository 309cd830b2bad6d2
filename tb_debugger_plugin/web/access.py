"""This decides who may call the routes."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from werkzeug import Request


@dataclass(frozen=True)
class Access:
    """It checks Origin and Host, as TensorBoard checks neither and these routes control a process."""

    loopback_only: bool
    allowed_hosts: Collection[str]

    def refusal(self, request: Request) -> str | None:
        host = request.headers.get("Host", "")
        name = _host_name(f"//{host}")
        if self.loopback_only and host and not is_loopback(name) and not self._is_allowed(name):
            return f"The host {name!r} is not this machine. {_remedy(name)}"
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
        return any(name == each or (each.startswith(".") and name.endswith(each)) for each in self.allowed_hosts)


_FOREIGN = "The debugger takes no requests from another site's page."


def _remedy(name: str) -> str:
    flag = f"--debugger_allowed_hosts {name or 'HOST'}"
    return f"If that is your proxy, as in Colab or JupyterHub, restart TensorBoard with {flag}"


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
