"""The TensorBoard of `run`, `open` or `diff --open`. It ends with this process, unless a program fails."""

import atexit
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..agent.console import warn
from ..agent.uplink.connection import Target, knock
from ..protocol import peers
from ..saved.reading import StoredStop

_START_SECONDS = 120
_UNUSED_SECONDS = 3600
_PORTS_TRIED = 100
_SERVING = re.compile(r"^TensorBoard \S+ at (http://\S+) \(Press", re.MULTILINE)
_LOST_WEB_PORT = "is in use by another program"  # Werkzeug exits so if the port is taken after TensorBoard's probe.
_LOGDIR = "tb-debugger-logs"  # TensorBoard does not need it to exist, so only a recording or a saved stop makes it.


@dataclass
class Board:
    """A TensorBoard that this process has started."""

    server: "subprocess.Popen[bytes]"
    url: str = ""
    is_kept: bool = False

    def close(self) -> None:
        """End the TensorBoard. One that is kept is left running, and holds up neither this process nor its devices."""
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


def find_or_start(port: int, stops: Path | None) -> tuple[int, Board | None]:
    """Return the port of this user's debugger, with the TensorBoard that had to be started for it.

    Past another account's port it tries the next, so all ranks of a job come to the same one. The tab also lists
    `stops`. Raises ConnectionError, with TensorBoard's output, if it does not come up.
    """
    logdir, flags = os.path.abspath(_LOGDIR), [f"--debugger_stops={stops}"] if stops else []
    for each in range(port, port + _PORTS_TRIED):
        if (is_own := peers.listens_for_owner("localhost", each)) is None:
            try:
                board = _start(logdir, None, [f"--debugger_port={each}", *flags])
            except ConnectionError:  # Another rank or another account may have been quicker.
                if (is_own := peers.listens_for_owner("localhost", each)) is None:
                    raise
            else:
                moved = f" on port {each}, as {port} is another account's" if each != port else ""
                warn(f"started TensorBoard{moved}; anything that you record in it is kept under {logdir}")
                return each, board
        # Root's port may be a forwarded one, or root's own debugger. At the default port, other trouble is reported.
        if is_own and knock(Target(f"localhost:{each}")) in (("answered", "failed") if each == port else ("answered",)):
            return each, None
    raise ConnectionError(f"other accounts hold the ports from {port} to {each}: give --address")


def show_saved(stop: StoredStop, port: int | None) -> int:
    """Serve the stop until the user presses Ctrl-C, and return the exit status."""
    # The folder above may be anything, such as a home directory, so it is not made the log directory.
    return _show(stop.path.name, stop.path, port, [f"--debugger_stops={stop.path}"])


def show_comparison(a: Path, b: Path, tolerance: float | None, port: int | None) -> None:
    """Serve the two recordings until the user presses Ctrl-C."""
    flags = ["--debugger_compare", str(a), str(b)]
    _show("the comparison", a, port, flags if tolerance is None else [*flags, f"--debugger_tolerance={tolerance}"])


def _show(name: str, logdir: Path, port: int | None, flags: list[str]) -> int:
    board = _start(str(logdir), port, flags)
    with suppress(KeyboardInterrupt):
        warn(f"{name} is open at {board.url} (press Ctrl-C to quit)")
        return board.server.wait()
    return 0


def _start(logdir: str, web_port: int | None, flags: list[str]) -> Board:
    """Start a TensorBoard. Without a `web_port`, it takes the first free one from 6006 on."""
    command = [
        sys.executable,
        "-m",
        "tb_debugger_plugin.hosting.child_tensorboard",
        "--load_fast=false",
        f"--logdir={logdir}",
    ]
    if web_port is not None:
        return _spawn([*command, *flags, f"--port={web_port}"])
    try:
        return _spawn([*command, *flags])
    except ConnectionError as error:
        if _LOST_WEB_PORT not in str(error):
            raise
        return _spawn([*command, *flags, "--port=0"])


def _spawn(command: list[str]) -> Board:
    """Start a server, and take its own word for where it listens: whatever answers on a port may be another's."""
    with tempfile.NamedTemporaryFile() as output, open(output.name, "rb", opener=_sharing) as reader:
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
        board = Board(server)
        atexit.register(board.close)
        deadline, printed = time.monotonic() + _START_SECONDS, ""
        while True:
            has_failed = server.poll() is not None or time.monotonic() > deadline
            printed += reader.read().decode(errors="replace")
            if has_failed:
                raise ConnectionError(f"TensorBoard did not start:\n{printed.strip()}")
            if serving := _SERVING.search(printed):
                board.url = f"{serving[1]}#debugger"
                return board
            time.sleep(0.05)


def _sharing(path: str, flags: int) -> int:
    """Windows opens a temporary file a second time only so."""
    return os.open(path, flags | getattr(os, "O_TEMPORARY", 0))
