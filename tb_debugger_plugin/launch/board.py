"""This starts a TensorBoard for `run`, `open` or `diff --open`. It ends with this process, unless a program fails."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..agent.console import warn
from ..saved.reading import StoredStop

_START_SECONDS = 120
_UNUSED_SECONDS = 3600
_WEB_PORT = 6006
_LOGDIR = "tb-debugger-logs"  # TensorBoard does not need it to exist, so only a recording or a saved stop makes it.


@dataclass
class Board:
    """This is a TensorBoard that this process has started."""

    server: "subprocess.Popen[bytes]"
    url: str
    is_kept: bool = False

    def close(self) -> None:
        """A TensorBoard that is kept is left running, so this process and its devices are not held up by it."""
        if not self.is_kept or self.server.poll() is not None or self.server.stdin is None:
            self.server.terminate()
            self.server.wait()
            return
        with suppress(OSError):
            os.write(self.server.stdin.fileno(), str(_UNUSED_SECONDS).encode())
            warn(
                f"the program failed, so its tab stays at {self.url} until you press Quit TensorBoard there, or for an "
                f"hour after it is last open. That TensorBoard is process {self.server.pid}."
            )


def start_unless_running(debugger_port: int, stops: Path | None) -> Board | None:
    """The tab also lists `stops`. Raises ConnectionError, with TensorBoard's output, if it does not come up."""
    logdir = os.path.abspath(_LOGDIR)
    flags = [f"--debugger_stops={stops}"] if stops else []
    board = None if _is_listening(debugger_port) else _start(logdir, debugger_port, flags)
    if board:
        warn(f"started TensorBoard; anything that you record in it is kept under {logdir}")
    return board


def show_saved(stop: StoredStop) -> int:
    """Serves the stop until the user presses Ctrl-C, and gives the exit status."""
    # The folder above may be anything, such as a home directory, so it is not made the log directory.
    return _show(stop.path.name, stop.path, [f"--debugger_stops={stop.path}"])


def show_comparison(a: Path, b: Path, tolerance: float | None) -> None:
    """Serves the two recordings until the user presses Ctrl-C."""
    flags = ["--debugger_compare", str(a), str(b)]
    _show("the comparison", a, flags if tolerance is None else [*flags, f"--debugger_tolerance={tolerance}"])


def _show(name: str, logdir: Path, flags: list[str]) -> int:
    board = _start(str(logdir), None, flags)
    assert board is not None
    with suppress(KeyboardInterrupt):
        warn(f"{name} is open at {board.url} (press Ctrl-C to quit)")
        return board.server.wait()
    return 0


def _start(logdir: str, debugger_port: int | None, flags: list[str]) -> Board | None:
    with socket.socket() as probe:
        if os.name == "posix":  # The last TensorBoard's closed connections would keep the port for a minute.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("localhost", 0 if _is_listening(_WEB_PORT) else _WEB_PORT))
        except OSError:
            probe.bind(("localhost", 0))
        web_port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tb_debugger_plugin.hosting.tethered", "--load_fast=false"]
    command += [f"--port={web_port}", f"--logdir={logdir}"]
    command += [f"--debugger_port={debugger_port}"] if debugger_port else []
    command += flags
    with tempfile.TemporaryFile() as output:
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
        board = Board(server, f"http://localhost:{web_port}/#debugger")
        atexit.register(board.close)
        deadline = time.monotonic() + _START_SECONDS
        while not (_is_listening(debugger_port or web_port) and _is_listening(web_port)):
            if server.poll() is not None and debugger_port and _is_listening(debugger_port):
                return None  # Another rank of this job was quicker.
            if server.poll() is not None or time.monotonic() > deadline:
                output.seek(0)
                raise ConnectionError(f"TensorBoard did not start:\n{output.read().decode(errors='replace')}")
            time.sleep(0.05)
    return board


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("localhost", port), timeout=1):
        return True
    return False
