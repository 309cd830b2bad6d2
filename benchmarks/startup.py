"""TensorBoard's time until it serves, with the plugin over without it."""

import compileall
import statistics
import sys
import tempfile
import time
from pathlib import Path

from turns import Process

import tb_debugger_plugin

START = """
import sys
{hide}
from tensorboard import default
if "{plugin}" == "absent":
    found = default._iter_entry_points
    default._iter_entry_points = lambda group: [each for each in found(group) if each.name != "debugger"]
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
    compileall.compile_dir(Path(tb_debugger_plugin.__file__).parent, quiet=1)  # As pip does when it installs.
    for title, hide, rounds in [
        ("without TensorFlow", "sys.modules['tensorflow'] = None", 15),
        ("with TensorFlow", "", 9),
    ]:
        times = [
            [seconds_to_start(plugin, hide) for plugin in ("absent", "loaded", "listening")] for _ in range(rounds)
        ]
        loaded, listening = (statistics.median(row[place] / row[0] for row in times) for place in (1, 2))
        plain = statistics.median(row[0] for row in times)
        print(f"start {title}: plain {plain:.2f} s  loaded {loaded:.2f}  with --debugger_port {listening:.2f}")
