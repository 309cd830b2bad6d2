"""This starts a TensorBoard for `tb-debugger run`, which lives as long as this process."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

from ..agent.console import warn
from ..saved.reading import StoredStop

_START_SECONDS = 120
_WEB_PORT = 6006
_LOGDIR = "tb-debugger-logs"  # TensorBoard does not need it to exist, so only a recording makes it.


def start_unless_running(debugger_port: int) -> None:
    """Raises ConnectionError, with TensorBoard's output, if it does not come up."""
    logdir = os.path.abspath(_LOGDIR)
    if not _is_listening(debugger_port) and _start(logdir, debugger_port):
        warn(f"started TensorBoard; anything that you record in it is kept under {logdir}")


def show_saved(stop: StoredStop) -> int:
    """Serves the stop's folder until the user presses Ctrl-C, and gives the exit status."""
    started = _start(str(stop.path.parent), None)
    assert started is not None
    server, web_port = started
    warn(f"the saved stop is at http://localhost:{web_port}/#debugger (press Ctrl-C to quit)")
    with suppress(KeyboardInterrupt):
        return server.wait()
    return 0


def _start(logdir: str, debugger_port: int | None) -> "tuple[subprocess.Popen[bytes], int] | None":
    with socket.socket() as probe:
        probe.bind(("localhost", 0 if _is_listening(_WEB_PORT) else _WEB_PORT))
        web_port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tb_debugger_plugin.hosting.tethered", "--load_fast=false"]
    command += [f"--port={web_port}", f"--logdir={logdir}"]
    command += [f"--debugger_port={debugger_port}"] if debugger_port else []
    with tempfile.TemporaryFile() as output:
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
        atexit.register(server.wait)
        atexit.register(server.terminate)
        deadline = time.monotonic() + _START_SECONDS
        while not (_is_listening(debugger_port or web_port) and _is_listening(web_port)):
            if server.poll() is not None and debugger_port and _is_listening(debugger_port):
                return None  # Another rank of this job was quicker.
            if server.poll() is not None or time.monotonic() > deadline:
                output.seek(0)
                raise ConnectionError(f"TensorBoard did not start:\n{output.read().decode(errors='replace')}")
            time.sleep(0.05)
    return server, web_port


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("localhost", port), timeout=1):
        return True
    return False
