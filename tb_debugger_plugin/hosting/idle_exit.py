"""The TensorBoard that `tb-debugger run` has started outlives a program that fails. This is how it knows."""

import os
import signal

# It is None while that program runs. Then TensorBoard ends once it has been unused for this many seconds.
idle_seconds: float | None = None


def end() -> None:
    global idle_seconds
    idle_seconds = None  # A second signal would cut TensorBoard's own clean exit short.
    os.kill(os.getpid(), signal.SIGTERM)
