"""The exit of a TensorBoard that `tb-debugger run` has started, and that has outlived a program that failed."""

import os
import signal

# None while that program runs. Then TensorBoard ends once it has been unused for this many seconds.
idle_seconds: float | None = None


def end() -> None:
    global idle_seconds
    idle_seconds = None  # A second signal would cut TensorBoard's own clean exit short.
    os.kill(os.getpid(), signal.SIGTERM)
