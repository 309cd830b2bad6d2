"""This opens a gRPC port."""

import socket
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import grpc

from ..protocol.native import CHANNEL_OPTIONS
from ..tensors import limits

_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second TensorBoard would silently share the port.
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
]


class _DaemonThreads(futures.ThreadPoolExecutor):
    """It starts a thread for each call. The standard pool joins its threads at exit, and would hang on a pause."""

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
    """It serves the given handlers on one port until it is stopped."""

    def __init__(self, host: str, port: int, handlers: list[grpc.GenericRpcHandler]) -> None:
        """OSError if the port cannot be opened. Port 0 picks a free one."""
        host = host.strip("[]")
        _probe(host, port)
        most_calls = 4 * limits.PROGRAMS
        self._server = grpc.server(_DaemonThreads(), handlers, options=_OPTIONS, maximum_concurrent_rpcs=most_calls)
        try:
            self.port = self._server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except RuntimeError:
            raise OSError(0, "gRPC cannot bind it") from None
        self._server.start()

    def stop(self) -> None:
        self._server.stop(grace=0.5).wait(1)


def _probe(host: str, port: int) -> None:
    """gRPC gives no reason when it cannot bind, and is content with just one of a name's addresses."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.create_server((host, port), family=family).close()
