"""The method: one live process per variant, taking turns in short blocks."""

import contextlib
import random
import sys
import tempfile
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.harness import Process, TensorBoard

# Without the two thresholds, glibc makes identical processes differ by several percent.
STEADY = {
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "NPROC": "1",  # JAX sizes its pool of compute threads by this.
}


@contextlib.contextmanager
def tensorboard(*flags):
    with tempfile.TemporaryDirectory() as folder:
        board = TensorBoard(folder, *flags)
        try:
            yield board.wait_until_up()
        finally:
            board.process.kill()


class Worker:
    def __init__(self, folder, *arguments, env=STEADY):
        self.process = Process([sys.executable, Path(__file__).with_name("worker.py"), *arguments], env, folder)
        self.peak_megabytes = 0
        self.viewer, self.period = None, 0.1  # Called that often during a turn, as an open tab would.

    def read(self):
        _, seconds, kilobytes = self.process.wait_for("took").split()
        self.peak_megabytes = int(kilobytes) / 1024
        return float(seconds)

    def turn(self, steps):
        with viewing(self.viewer, self.period):
            self.process.tell(steps)
            return self.read()


@contextlib.contextmanager
def viewing(viewer, period):
    done = threading.Event()

    def view():
        while viewer and not done.wait(period):
            viewer()

    if viewer:
        viewer()
    thread = threading.Thread(target=view)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def take_turns(workers, rounds, seconds):
    """For each variant, the time of one step in each round. The first variant sets the length of a turn."""
    # A turn's length is set by steps 10 to 13, of which Health samples none.
    warm = {name: (worker.turn(8), worker.turn(4) / 4)[1] for name, worker in workers.items()}
    steps = max(1, round(seconds / next(iter(warm.values()))))
    # A slow peer gets fewer steps, so that its turns are not much longer than the others.
    counts = {name: max(1, min(steps, round(2 * seconds / each))) for name, each in warm.items()}
    times = {name: [] for name in workers}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(workers), len(workers)):
            times[name].append(workers[name].turn(counts[name]) / counts[name])
    return times


def live_viewer(board, program):
    """Asks for the input and the first activations: twelve sections, which fill a screen."""
    rows = board.get("tab/tensors", program=program)["rows"]
    names = [row["name"] for row in rows if row["kind"] in ("input", "activation") and row["shape"]][:12]
    seen = [0]

    def view():
        board.program = program
        seen[0] = board.post("live", viewer="benchmark", settings={"tensors": names, "fps": 10}, seen=seen[0])["newest"]

    return view
