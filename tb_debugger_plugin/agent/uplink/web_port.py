"""Recognising a common mistake: the address that a browser opens, given in place of the debugger's."""

import http.client
from contextlib import closing

import msgspec

_PATIENCE_SECONDS = 2
_ROUTE = "/data/plugin/debugger/debugger_grpc_host_port"


class _Reply(msgspec.Struct):
    port: int


def explain(address: str) -> str | None:
    """Return the mistake and its remedy if a web server answers at the address."""
    try:
        with closing(http.client.HTTPConnection(address, timeout=_PATIENCE_SECONDS)) as connection:
            connection.request("GET", _ROUTE)
            body = connection.getresponse().read(1000)
    except (OSError, ValueError, http.client.HTTPException):
        return None
    host = address.rpartition(":")[0]
    try:
        port = msgspec.json.decode(body, type=_Reply).port
    except (msgspec.DecodeError, ValueError):  # TensorBoard has a path prefix or lacks the plugin, or it is none.
        return (
            f"{address} is a web port, not the debugger's. "
            f"Give the port that TensorBoard got as --debugger_port, such as {host}:6064."
        )
    mistake = f"{address} is TensorBoard's web port, not the debugger's."
    if port < 0:
        return f"{mistake} Restart TensorBoard with --debugger_port 6064, and give the address {host}:6064."
    return f"{mistake} Give the address {host}:{port}, which is its --debugger_port."
