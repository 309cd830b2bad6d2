"""TensorBoard's web server: where it is and who may call it, known without loading the engine."""

import argparse
import functools
import re
import socket
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorboard.program import WerkzeugServer

from ..protocol import peers, tokens

if TYPE_CHECKING:
    from ..web.access import Access

_BEGIN_SECONDS = 2  # The debugger's port opens first, so a program may come this much too early.


class WebServer:
    """The server that TensorBoard starts once its plugins are loaded. Until then, its `url` is empty."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.url = ""
        self._flags, self._has_begun = flags, threading.Event()
        self._is_beyond_loopback = flags.bind_all or not peers.is_loopback(flags.host or "localhost")
        serve = WerkzeugServer.serve_forever

        # TensorBoard does not tell a plugin a port that it picked itself.
        def note_and_serve(server: Any, *args: Any, **kwargs: Any) -> None:
            WerkzeugServer.serve_forever = serve
            self.url = server.get_url()
            self._has_begun.set()
            if self._is_beyond_loopback:
                self.access.print_link()
            serve(server, *args, **kwargs)

        WerkzeugServer.serve_forever = note_and_serve

    def tab_url(self) -> str:
        """Return the address that programs print. It has no token, since their logs are passed around."""
        self._has_begun.wait(_BEGIN_SECONDS)
        return self.url and f"{self.url}#debugger"

    @functools.cached_property
    def access(self) -> "Access":
        from ..web.access import Access

        flags = self._flags
        hosts = {name.strip().partition(":")[0] for name in flags.debugger_allowed_hosts.split(",")}
        if self._is_beyond_loopback:  # The machine's own name often resolves to loopback.
            hosts |= {socket.gethostname(), socket.getfqdn(), flags.host or ""}
        token = None
        with suppress(ValueError):  # A TensorBoard that was not asked for the debugger does not fail over its token.
            token = tokens.read_token(flags.debugger_token_file)
        return Access({each.lower() for each in hosts if each}, token, self._url_from_outside)

    def _url_from_outside(self) -> str:
        """Return the address for other machines. For a server on every address, TensorBoard's may be no use there."""
        local = r"//(localhost|0\.0\.0\.0|\[::\]):"
        return re.sub(local, f"//{socket.gethostname()}:", self.url) if self._is_beyond_loopback else self.url
