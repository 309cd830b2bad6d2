"""A gRPC port that tells its owner's calls from those of other accounts."""

import errno
import socket
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeAlias
from urllib.parse import unquote

import grpc

from ..protocol import peers, tokens
from ..protocol.native import CHANNEL_OPTIONS
from ..tensors import limits

_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second TensorBoard would silently share the port.
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
]
_NOT_THE_OWNER = f"it serves only the account that started it. To share it, set {tokens.VARIABLE} on both sides"

# A function that aborts a call that is not to be served.
Admit: TypeAlias = Callable[[grpc.ServicerContext], None]


class _DaemonThreads(futures.ThreadPoolExecutor):
    """An executor with a thread for each call. The standard pool joins its threads at exit, and hangs on a pause."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="tb-debugger-call", daemon=True).start()
        return future


class Listener:
    """A gRPC server, which holds one port until it is stopped."""

    def __init__(self, host: str, port: int) -> None:
        """Open the port, or raise OSError. Port 0 picks a free one."""
        host = self._host = host.strip("[]")
        _probe(host, port)
        most_calls = 4 * limits.PROGRAMS
        self._server = grpc.server(_DaemonThreads(), options=_OPTIONS, maximum_concurrent_rpcs=most_calls)
        try:
            self.port = self._server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except RuntimeError:
            raise OSError(0, "gRPC cannot bind it") from None

    def serve(self, handlers: list[grpc.GenericRpcHandler]) -> None:
        self._server.add_generic_rpc_handlers(handlers)
        self._server.start()

    def admit_owner(self, context: grpc.ServicerContext) -> None:
        """Abort a call that is not the owner's, as the `Admit` of a port on loopback."""
        family, _, endpoint = unquote(context.peer()).partition(":")
        address, _, port = endpoint.rpartition(":")
        # gRPC does not say which of the port's addresses was called, but it has only one of each family.
        own = "::1" if family == "ipv6" else self._host if self._host.startswith("127.") else "127.0.0.1"
        if not peers.is_owners((address, int(port)), (own, self.port)):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, _NOT_THE_OWNER)

    def stop(self) -> None:
        self._server.stop(grace=0.5).wait(1)


def _probe(host: str, port: int) -> None:
    """Raise OSError if the port cannot be bound. gRPC gives no reason, and settles for one of a name's addresses."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.create_server((host, port), family=family).close()
    try:
        if host == "localhost":  # A client tries this address first, so whoever else held it would get the calls.
            socket.create_server(("::1", port), family=socket.AF_INET6).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise
