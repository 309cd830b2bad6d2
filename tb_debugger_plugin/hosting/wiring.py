"""The wiring of the engine to its gRPC ports and HTTP routes."""

import argparse
import functools
import secrets
import socket
import sys
from typing import Any

from ..engine.debugger import Debugger
from ..engine.tab_activity import TabActivity
from ..links.agent import AgentService
from ..links.listener import Admit, Listener
from ..links.saved.archive import FolderArchive
from ..links.stock.service import StockService, admit_nobody
from ..protocol import peers, tokens
from ..protocol.rendezvous import Address, Rendezvous
from ..tensors.limits import MIB
from . import flags as debugger_flags
from . import idle_exit
from .web_server import WebServer


class Wiring:
    """The owner of the engine and its listeners for as long as TensorBoard runs."""

    def __init__(self, flags: argparse.Namespace, logdir: str, web_server: WebServer) -> None:
        self._flags, self._logdir, self._web_server = flags, logdir, web_server
        self._debugger = Debugger(flags.debugger_memory_mb * MIB)
        self._tab_activity = TabActivity()
        folders = debugger_flags.folders_with_stops(flags)
        self._archive = FolderArchive(self._debugger, folders, flags.debugger_stops, logdir)
        if flags.debugger_compare:
            self._archive.feature_runs(flags.debugger_compare[0], flags.debugger_compare[1], flags.debugger_tolerance)
        self._listeners: list[Listener] = []
        self._beholder_address: Address | None = None
        self._invited: set[Rendezvous] = set()
        self._host: str | None = None
        self._port = debugger_flags.port_of(flags)
        if self._port != debugger_flags.NO_PORT:
            self._open_port()

    def is_active(self) -> bool:
        """Return whether the tab is worth showing: a port is open, or a saved stop or a recording was found."""
        if self._listeners:
            return True
        listing = self._archive.listing()
        return bool(listing.rows or listing.runs)

    @functools.cached_property
    def applications(self) -> dict[str, Any]:
        """Each route's WSGI application. They load with the first request."""
        from ..engine.service import Service
        from ..web import classic, pills, tab
        from ..web.routing import application

        pausing = self._flags.debugger_port != debugger_flags.NO_PORT
        host, port = (self._host, self._port) if pausing else (None, debugger_flags.NO_PORT)
        address = f"{host}:{port}" if pausing else None
        service = Service(self._debugger, self._archive, self._tab_activity, address, self._logdir)
        routes = classic.ClassicRoutes(self._debugger).routes(host, port)
        routes |= pills.routes(self._debugger) | tab.routes(service)
        access = self._web_server.access
        open_to_all = {**tab.public_routes(), "/login": access.log_in}
        public = {path: application(handler, None) for path, handler in open_to_all.items()}
        return public | {path: application(handler, access) for path, handler in routes.items()}

    def _open_port(self) -> None:
        flags = self._flags
        try:
            listener = Listener(flags.debugger_host, self._port)
        except OSError as error:
            # TensorBoard swallows any other exception, and would run on without the debugger.
            reason = (error.strerror or str(error)).partition(" (while")[0]
            sys.exit(f"The debugger cannot listen on port {self._port} of {flags.debugger_host}: {reason}")
        listener.serve(self._services(listener))
        self._listeners.append(listener)
        everywhere = flags.debugger_host in ("0.0.0.0", "::", "[::]")
        self._host, self._port = socket.gethostname() if everywhere else flags.debugger_host, listener.port

    def _services(self, listener: Listener) -> list[Any]:
        """Return the port's gRPC handlers. A program must know the token if there is one, and else be the owner's."""
        flags, token = self._flags, tokens.read_token(self._flags.debugger_token_file)
        is_local, pausing = peers.is_loopback(flags.debugger_host), flags.debugger_port != debugger_flags.NO_PORT
        admit_stock: Admit = listener.admit_owner if is_local else lambda _: None
        if token and not flags.debugger_allow_stock_client:
            admit_stock = admit_nobody
        stock = StockService(self._debugger, "stock" if pausing else "summaries", admit_stock)
        # Beyond loopback with no token, only the stock client was let in: nobody knows this one.
        admit = token or (listener.admit_owner if is_local else secrets.token_hex())
        agents = AgentService(self._debugger, admit, self._web_server.tab_url)
        return [stock.handler(), agents.handler()] if pausing else [stock.handler()]

    def tick(self) -> None:
        self._debugger.tick()
        if self._tab_activity.is_watching:
            self._archive.refresh_soon()
        if (idle_seconds := idle_exit.idle_seconds) is None:
            return
        with self._debugger.lock:
            could_quit = self._tab_activity.may_quit
            if self._tab_activity.is_done(idle_seconds, any(each.link for each in self._debugger.programs.values())):
                idle_exit.end()
            if self._tab_activity.may_quit != could_quit:
                self._debugger.touch()

    def invite_beholders(self, rendezvous: Rendezvous) -> None:
        if self._beholder_address is None:
            token = secrets.token_hex()
            self._listeners.append(Listener("127.0.0.1", 0))
            self._listeners[-1].serve([AgentService(self._debugger, token, str).handler()])
            self._beholder_address = Address(self._listeners[-1].port, token)
        # Scripts often clear their log directory before a run.
        if rendezvous not in self._invited or not rendezvous.addresses():
            self._invited.add(rendezvous)
            rendezvous.publish(self._beholder_address)

    def close(self) -> None:
        if self._beholder_address:
            for rendezvous in list(self._invited):
                rendezvous.withdraw(self._beholder_address)
        self._debugger.close()
        for listener in self._listeners:
            listener.stop()
