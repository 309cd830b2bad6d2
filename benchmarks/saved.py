"""What a large saved stop costs to write, and how fast it opens. It needs 5 GB of disk and 6 GB of memory."""

import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.harness import BIN, Process, TensorBoard
from support.tab import PATIENCE_MS, Tab, launch_chromium

import tb_debugger_plugin as tbdbg

# With glibc's defaults, the small tensors that a replay keeps leave holes where it has freed large ones.
ALLOCATORS = {"glibc's defaults": {}, "large blocks mapped": {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}}
# The weights take 1 GiB, and so do their gradients and each of Adam's two moments.
JOB = """
import resource, torch

model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(255)])
optimizer = torch.optim.Adam(model.parameters(), fused=True)
try:
    for step in range(3):
        optimizer.zero_grad()
        (model(torch.ones(2, 1024)).sum() / (step < 2)).backward()
        optimizer.step()
finally:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def run_job(folder, *flags, env=None):
    """Gives the seconds from the report to the end of the job, and its peak memory."""
    job = Process([BIN / "tb-debugger", "check", *flags, "train.py"], env, folder)
    job.wait_for("born in")
    began = time.perf_counter()
    job.wait_for("stopped at a fault")
    return time.perf_counter() - began, int(job.finish(3))


def seconds_to_open(folder):
    """Gives the time from a click on the stop until its line and its numbers are on screen."""
    with ExitStack() as cleanup:
        board = TensorBoard(folder, debugger_port=None)
        cleanup.callback(board.process.kill)
        browser = launch_chromium(cleanup.enter_context(sync_playwright()))
        tab = Tab(browser.new_page(viewport={"width": 1280, "height": 720}), board.wait_until_up().url)
        entry = tab.find("list", "Saved stops").get_by_role("button")
        expect(entry).to_be_visible()
        began = time.perf_counter()
        entry.click()
        tab.pointed_line.wait_for()
        tab.frame.get_by_role("gridcell").first.wait_for()
        return time.perf_counter() - began


def main():
    expect.set_options(timeout=PATIENCE_MS)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(JOB)
        for name, env in ALLOCATORS.items():
            shutil.rmtree(Path(folder, "stops"), ignore_errors=True)
            (_, plain_peak), (seconds, peak) = run_job(folder, env=env), run_job(folder, "--save=stops", env=env)
            size = sum(each.stat().st_size for each in Path(folder).glob("stops/*/*")) / (1 << 30)
            print(f"Writing {size:.1f} GiB, {name}: {seconds:.1f} s, peak memory {peak / plain_peak:.2f}")
        began = time.perf_counter()
        tbdbg.load(Path(folder, "stops")).tensors["0.weight"]
        print(f"Load, and read a weight {time.perf_counter() - began:6.2f} s  (target: under 2)")
        print(f"Open it in the tab      {seconds_to_open(folder):6.2f} s  (target: under 2)")


if __name__ == "__main__":
    main()
