"""Step time and peak device memory over the plain loop's, on a CUDA device, within eight minutes.

Each case runs one mode beside a plain process of its own, so it needs nothing that another has left.
"""

import argparse
import contextlib
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from overhead import ratio, start
from turns import take_turns, tensorboard

MODELS = ["gpt2_long", "deep", "mlp"]
# The most valuable come first, since the time may not be enough for all. Each is run on every model before the next.
VARIANTS = ["check", "control", "idle", "overnight", "trace_ops", "detect_anomaly", "spike", "health"]
BUDGET_SECONDS = 465  # Starting and cleaning up have the rest.
SHARE_OF_A_CASE = 1 / 4  # One that hangs must leave time for the others.
NAME_THE_DEVICE = """
import sys, torch
print(torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "CPU", "with PyTorch", torch.__version__)
"""


@contextlib.contextmanager
def within(seconds):
    """Raise TimeoutError in the block once the time is up. None of the block's processes outlives it."""

    def end_processes():
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()

    def interrupt(*_):
        end_processes()  # The block may wait for them as it cleans up.
        raise TimeoutError(f"it was not done after {seconds:.0f} s")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # It repeats, since a wait for a port takes OSError in its stride.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        end_processes()


def figures(device, model, variant, rounds):
    with tensorboard() as board:
        workers = start(board, "cuda" if device == "cuda" else "torch", model, ["plain", variant])
        times = take_turns(workers, rounds, 0.25 if model == "gpt2_long" else 0.1)
    plain, own = workers.values()
    assert "debugger failed" not in own.process.stderr, own.process.stderr
    return (
        f"time {ratio(variant, times):.2f} of {statistics.median(times['plain']) * 1000:.1f} ms  "
        f"peak memory {own.peak_megabytes / plain.peak_megabytes:.2f} of {plain.peak_megabytes:.0f} MB"
    )


def main(options):
    """Return the exit status, which is 1 if a case has failed."""
    deadline, longest = time.monotonic() + options.seconds, options.seconds * SHARE_OF_A_CASE
    command = [sys.executable, "-c", NAME_THE_DEVICE, options.device]
    named = subprocess.run(command, capture_output=True, text=True, timeout=options.seconds)
    if named.returncode:
        return f"PyTorch finds no CUDA device, so nothing was measured: {named.stderr.strip().splitlines()[-1]}"
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def write(line):
        print(line, flush=True)
        with options.out.open("a") as file:
            print(line, file=file)

    write(f"{time.strftime('%Y-%m-%d %H:%M')}  {named.stdout.strip()}")
    status = 0
    for variant in options.variants:
        for model in options.models:
            try:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                with within(min(left, longest)):
                    result = figures(options.device, model, variant, options.rounds)
            except Exception as error:
                if time.monotonic() >= deadline:
                    result = "not measured: the time is up"
                else:
                    status, result = 1, f"failed: {type(error).__name__}: {str(error).strip()[-2000:]}"
            write(f"{model} {variant}: {result}")
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=BUDGET_SECONDS, help="the time for all cases together")
    parser.add_argument("--out", type=Path, default="build/gpu-figures.txt", help="each figure is appended to it")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for trying this script")
    sys.exit(main(parser.parse_args()))
