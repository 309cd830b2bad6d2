"""Writes the pictures of the README and the manual, from real jobs in a real browser.

python tools/capture_images.py [origin] [live] [saved-stop] [line] [spike] [leak] [comparison]
"""

import io
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.compared_jobs import JOBS  # noqa: E402
from support.harness import BIN, PROGRAMS, Process, TensorBoard  # noqa: E402
from support.overnight_jobs import DIGITS, write_digits  # noqa: E402
from support.tab import PATIENCE_MS, Tab, debugging, launch_chromium  # noqa: E402

DEMO = ROOT / "demos" / "keras_digits.py"
IMAGES = ROOT / "docs" / "images"
FRAMES = 40
MOST_GIF_BYTES = 1_500_000


def as_train_py(program, folder):
    """Copy a program to where the pictures show it under a usual name, without the comments that tests look for."""
    path = Path(folder, "train.py")
    path.write_text(re.sub("  # .*", "", program.read_text()))
    return path


def capture_origin(page):
    with debugging(page, DEMO) as tab:
        tab.press("Run until NaN")
        expect(tab.frame.get_by_role("gridcell", selected=True)).to_have_count(2)
        expect(tab.find("status", "Selected element")).to_have_count(2)
        expect(tab.pointed_line).to_be_visible()
        page.mouse.move(0, 0)
        page.screenshot(path=IMAGES / "origin.png")


def capture_live(page):
    """The frames play at the pace at which they were taken."""
    with debugging(page, DEMO, "--fixed", "--steps", "10000") as tab:
        tab.show("Live")
        tab.press("Continue")
        expect(tab.find("status", "Frame")).to_contain_text("step")
        page.mouse.move(0, 0)
        started = time.monotonic()
        shots = [page.screenshot() for _ in range(FRAMES)]
        milliseconds = (time.monotonic() - started) * 1000 / FRAMES
    first, *rest = (Image.open(io.BytesIO(shot)).convert("RGB") for shot in shots)
    # One palette for all frames, so that only what moves is stored again.
    palette = first.quantize(255, method=Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in (first, *rest))
    path = IMAGES / "live.gif"
    first.save(path, save_all=True, append_images=rest, duration=round(milliseconds), loop=0)
    if path.stat().st_size > MOST_GIF_BYTES:
        sys.exit(f"{path} has {path.stat().st_size:,} bytes, over the limit of {MOST_GIF_BYTES:,}")


def capture_line(page):
    with tempfile.TemporaryDirectory() as folder:
        path = as_train_py(PROGRAMS / "pytorch" / "gpt.py", folder)
        number = next(at for at, text in enumerate(path.read_text().splitlines(), 1) if "q = q.view" in text)
        with debugging(page, path, "1000") as tab:
            tab.source.get_by_role("list").evaluate("list => list.scrollTop = 19 * 20")
            tab.find("checkbox", f"Break on line {number}").click()
            expect(tab.find("checkbox", f"Break on line {number}")).to_be_checked()
            tab.press("Continue")
            expect(tab.pointed_line).to_contain_text("q = q.view")
            tab.button("Step over").click()
            expect(tab.pointed_line).to_contain_text("v = v.view")
            tab.find("listitem", "q").click()
            expect(tab.watch("(q @ k.mT).max()")).to_contain_text(".")
            expect(tab.find("group", "Statistics")).to_contain_text("min")
            page.mouse.move(0, 0)
            page.screenshot(path=IMAGES / "line.png")


def capture_spike(page):
    with tempfile.TemporaryDirectory() as folder:
        path = as_train_py(PROGRAMS / "pytorch" / "tab_spike.py", folder)
        with debugging(page, path) as tab:
            tab.press("Run until spike")
            expect(tab.find("figure", "Guilty example").locator("canvas")).to_be_visible()
            expect(tab.find("list", "Stops, skips and findings")).to_contain_text("Loss spiked")
            page.mouse.move(0, 0)
            page.screenshot(path=IMAGES / "spike.png")


def capture_leak(page):
    with tempfile.TemporaryDirectory() as folder:
        path = as_train_py(PROGRAMS / "pytorch" / "tab_leak.py", folder)
        with debugging(page, path, "100") as tab:
            tab.show("Health")
            tab.button("Run experiments").click()
            tab.find("list", "Findings").get_by_role("button", name="train.py:").click()
            expect(tab.find("list", "Passed")).to_be_visible()
            expect(tab.pointed_line).to_contain_text("softmax")
            page.mouse.move(0, 0)
            page.screenshot(path=IMAGES / "leak.png")


def capture_saved_stop(page):
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        write_digits(folder)
        as_train_py(DIGITS, folder)
        Process([BIN / "tb-debugger", "check", "--save", "logs", "train.py", "epoch"], cwd=folder).finish(3)
        board = TensorBoard(folder / "logs", debugger_port=None)
        cleanup.callback(board.process.kill)
        tab = Tab(page, board.wait_until_up().url)
        tab.find("list", "Saved stops").get_by_role("button").click()
        expect(tab.find("status", "Selected element")).to_have_count(2)
        expect(tab.find("figure", "Guilty example").locator("canvas")).to_be_visible()
        expect(tab.pointed_line).to_be_visible()
        page.mouse.move(0, 0)
        page.screenshot(path=IMAGES / "saved-stop.png")


def capture_comparison(page):
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        as_train_py(JOBS["torch"], folder)
        for name, options in (("float32", []), ("bfloat16", ["--bfloat16"])):
            program = "train.py", "--shift=cancelling", *options
            Process([BIN / "tb-debugger", "record", "--out", f"logs/{name}", *program], cwd=folder).finish()
        board = TensorBoard(folder / "logs", debugger_port=None)
        cleanup.callback(board.process.kill)
        tab = Tab(page, board.wait_until_up().url)
        tab.button("Compare runs").click()
        expect(tab.find("figure", "B − A").locator("canvas")).to_be_visible()
        page.mouse.move(0, 0)
        page.screenshot(path=IMAGES / "comparison.png")


def main():
    captures = {"origin": (capture_origin, 1.5), "live": (capture_live, 1), "saved-stop": (capture_saved_stop, 1.5)}
    captures |= {"line": (capture_line, 1.5), "spike": (capture_spike, 1.5), "comparison": (capture_comparison, 1.5)}
    captures |= {"leak": (capture_leak, 1.5)}
    expect.set_options(timeout=PATIENCE_MS)
    IMAGES.mkdir(parents=True, exist_ok=True)
    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        for name in sys.argv[1:] or captures:
            capture, scale = captures[name]
            capture(browser.new_page(viewport={"width": 1280, "height": 720}, device_scale_factor=scale))


if __name__ == "__main__":
    main()
