"""This wires the engine to its gRPC ports and HTTP routes."""

import argparse
import functools
import os
import secrets
import socket
import sys
from typing import Any

from tensorboard import manager

from ..engine.audience import Audience
from ..engine.debugger import Debugger
from ..links.agent import AgentService
from ..links.listener import Listener
from ..links.saved.archive import FolderArchive
from ..links.stock.service import StockService
from ..protocol import tokens
from ..protocol.rendezvous import Address, Rendezvous
from ..tensors.limits import MIB
from ..web.access import Access, is_loopback
from . import flags as debugger_flags
from . import outliving

_STOCK_REFUSAL = "this TensorBoard needs a token, which the stock client cannot send: add --debugger_allow_stock_client"


class Wiring:
    """It owns the engine and its listeners for as long as TensorBoard runs."""

    def __init__(self, flags: argparse.Namespace, logdir: str) -> None:
        self._flags, self._logdir = flags, logdir
        self._debugger = Debugger(flags.debugger_memory_mb * MIB)
        self._audience = Audience()
        folders = debugger_flags.folders_with_stops(flags)
        self._archive = FolderArchive(self._debugger, folders, flags.debugger_stops, logdir)
        if flags.debugger_compare:
            self._archive.feature_runs(flags.debugger_compare[0], flags.debugger_compare[1], flags.debugger_tolerance)
        self._listeners: list[Listener] = []
        self._beholder_address: Address | None = None
        self._host: str | None = None
        self._port = debugger_flags.port_of(flags)
        if self._port != debugger_flags.NO_PORT:
            self._open_port()

    @property
    def is_listening(self) -> bool:
        return bool(self._listeners)

    def has_something_saved(self) -> bool:
        listing = self._archive.listing()
        return bool(listing.rows or listing.runs)

    @functools.cached_property
    def applications(self) -> dict[str, Any]:
        """Each route's WSGI application. They load with the first request."""
        from ..engine.service import Service
        from ..web import scripts
        from ..web.classic import ClassicRoutes
        from ..web.pills import PillRoutes
        from ..web.routing import application
        from ..web.tab import TabRoutes

        flags = self._flags
        pausing = flags.debugger_port != debugger_flags.NO_PORT
        host, port = (self._host, self._port) if pausing else (None, debugger_flags.NO_PORT)
        address = f"{host}:{port}" if pausing else None
        service = Service(self._debugger, self._archive, self._audience, address, self._logdir)
        routes = {
            **ClassicRoutes(self._debugger, host, port).routes(),
            **PillRoutes(self._debugger).routes(),
            **TabRoutes(service).routes(),
        }
        allowed = {name.strip().lower().partition(":")[0] for name in flags.debugger_allowed_hosts.split(",")} - {""}
        access = Access(not flags.bind_all and is_loopback(flags.host or "localhost"), allowed)
        public = {path: application(handler, None) for path, handler in scripts.routes().items()}
        return public | {path: application(handler, access) for path, handler in routes.items()}

    def _tab_url(self) -> str:
        """TensorBoard does not tell a plugin a port that it picked itself, but notes it for notebooks to find."""
        flags = self._flags
        host = socket.getfqdn() if flags.bind_all else flags.host or "localhost"
        port = flags.port or next((info.port for info in manager.get_all() if info.pid == os.getpid()), None)
        return f"http://{host}:{port}{flags.path_prefix}/#debugger" if port else ""

    def _open_port(self) -> None:
        flags, token = self._flags, tokens.read_token(self._flags.debugger_token_file)
        refusal = _STOCK_REFUSAL if token and not flags.debugger_allow_stock_client else None
        pausing = flags.debugger_port != debugger_flags.NO_PORT
        handlers = [StockService(self._debugger, "stock" if pausing else "summaries", refusal).handler()]
        if pausing:
            # Beyond loopback with no token, only the stock client was let in: nobody can show this one.
            token = token or (None if is_loopback(flags.debugger_host) else secrets.token_hex())
            handlers.append(AgentService(self._debugger, token, self._tab_url).handler())
        try:
            listener = Listener(flags.debugger_host, self._port, handlers)
        except OSError as error:
            # TensorBoard swallows any other exception, and would run on without the debugger.
            reason = (error.strerror or str(error)).partition(" (while")[0]
            sys.exit(f"The debugger cannot listen on port {self._port} of {flags.debugger_host}: {reason}")
        self._listeners.append(listener)
        everywhere = flags.debugger_host in ("0.0.0.0", "::", "[::]")
        self._host, self._port = socket.gethostname() if everywhere else flags.debugger_host, listener.port

    def tick(self) -> None:
        self._debugger.tick()
        if self._audience.is_watching:
            self._archive.refresh_soon()
        if outliving.patience is not None:
            self._end_if_unused(outliving.patience)

    def _end_if_unused(self, patience: float) -> None:
        with self._debugger.lock:
            could_quit = self._audience.may_quit
            if self._audience.is_done(patience, any(each.link for each in self._debugger.programs.values())):
                outliving.end()
            if self._audience.may_quit != could_quit:
                self._debugger.touch()

    def invite_beholders(self, rendezvous: Rendezvous) -> None:
        if self._beholder_address is None:
            token = secrets.token_hex()
            self._listeners.append(Listener("127.0.0.1", 0, [AgentService(self._debugger, token, str).handler()]))
            self._beholder_address = Address(self._listeners[-1].port, token)
        elif rendezvous.addresses():  # Scripts often clear their log directory before a run.
            return
        rendezvous.publish(self._beholder_address)

    def close(self, rendezvous: Rendezvous | None) -> None:
        if rendezvous and self._beholder_address:
            rendezvous.withdraw(self._beholder_address)
        self._debugger.close()
        for listener in self._listeners:
            listener.stop()
