"""A TensorBoard that exits when its standard input closes, as that does even if its parent is killed.

A parent that first writes a number of seconds there leaves it running, until it has been unused for that long.
"""

import os
import sys
import threading

from . import idle_exit


def _exit_once_closed(pipe: int) -> None:
    if seconds := os.read(pipe, 100):
        idle_exit.idle_seconds = float(seconds)
    else:
        idle_exit.end()


def main() -> None:
    # On Windows, a read that waits on standard input blocks every other use of it, and importing NumPy is one.
    # So the pipe moves to a descriptor that nothing else knows.
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_exit_once_closed, args=[pipe], daemon=True).start()
    sys.modules["tensorflow"] = None  # type: ignore[assignment]  # TensorBoard would take seconds to import it.
    from tensorboard.main import run_main

    run_main()


if __name__ == "__main__":
    main()
