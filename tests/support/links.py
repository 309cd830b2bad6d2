"""A forwarded port, as ssh would give, that can go silent."""

import contextlib
import socket
import threading


class Forwarder:
    def __init__(self, port):
        self.bytes_until_silent = None  # From the program to the server.
        self.is_silent = threading.Event()
        self._target, self._sockets = ("127.0.0.1", port), [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self._sockets[0].getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._sockets[0].accept()[0]
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for pair in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink, counts):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and not self.is_silent.is_set():
                sink.sendall(data)
                if counts and self.bytes_until_silent is not None:
                    self.bytes_until_silent -= len(data)
                    if self.bytes_until_silent <= 0:
                        self.is_silent.set()
            if not self.is_silent.is_set():
                sink.shutdown(socket.SHUT_WR)

    def close(self):
        for each in self._sockets:
            each.close()
