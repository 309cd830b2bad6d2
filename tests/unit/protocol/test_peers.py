"""The account behind a connection."""

import os
import socket
import struct

import pytest

from tb_debugger_plugin.protocol import peers


@pytest.mark.parametrize("asks_kernel", [True, False], ids=["kernel", "psutil"])
@pytest.mark.parametrize("is_reset", [False, True])
def test_a_caller_that_has_closed_its_socket_is_not_taken_for_root(monkeypatch, asks_kernel, is_reset):
    monkeypatch.setattr(peers, "_kernel_answers", lambda: asks_kernel)
    monkeypatch.setattr("psutil.pids", lambda: [os.getpid(), os.getppid()])  # Searching all takes seconds.
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as caller:
        near, (connection, far) = server.getsockname(), server.accept()
        assert peers.is_owners(far, near) and peers.is_owners(near, None) and peers.is_connected_to_owner(near[1])
        assert not peers.is_owners(far, ("127.0.0.2", near[1])) and not peers.is_owners(near, ("127.0.0.1", 1))
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
        caller.close()
        assert not peers.is_owners(far, near) and not peers.is_connected_to_owner(near[1])
        connection.close()
