"""TensorBoard's time until it serves, with the plugin over without it."""

import statistics
import sys
import tempfile
import time

from turns import Process

START = """
import sys
{hide}
from tensorboard import default
if "{plugin}" == "absent":
    default.get_dynamic_plugins = list
from tensorboard.main import run_main
run_main()
"""


def seconds_to_start(plugin, hide):
    flags = ["--debugger_port=0"] if plugin == "listening" else []
    with tempfile.TemporaryDirectory() as logdir:
        started = time.perf_counter()
        process = Process(
            [sys.executable, "-c", START.format(plugin=plugin, hide=hide), f"--logdir={logdir}", "--port=0", *flags]
        )
        process.wait_for("CTRL+C")
        seconds = time.perf_counter() - started
        process.kill()
    return seconds


if __name__ == "__main__":
    for title, hide, rounds in [
        ("without TensorFlow", "sys.modules['tensorflow'] = None", 15),
        ("with TensorFlow", "", 5),
    ]:
        times = [
            [seconds_to_start(plugin, hide) for plugin in ("absent", "loaded", "listening")] for _ in range(rounds)
        ]
        loaded, listening = (statistics.median(row[place] / row[0] for row in times) for place in (1, 2))
        plain = statistics.median(row[0] for row in times)
        print(f"start {title}: plain {plain:.2f} s  loaded {loaded:.2f}  with --debugger_port {listening:.2f}")
