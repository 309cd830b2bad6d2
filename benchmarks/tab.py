"""How fast the tab is, measured inside a real browser on real PyTorch programs.

python benchmarks/tab.py
"""

import statistics
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.tab import PATIENCE_MS, debugging, launch_chromium

STOPS = 60
LIVE_SECONDS = 8
ASKED_RATE = 40  # Above the target, so that the limit is not the asking.
OPENINGS = 5

TWENTY_SECTIONS = """
import time, torch

layers = [torch.nn.Conv2d(16, 16, 1) if number % 2 else torch.nn.ReLU() for number in range(19)]
model = torch.nn.Sequential(*layers)  # With the input, that makes 20.
while True:
    model(torch.randn(1, 16, {side}, {side}))
    time.sleep(0.006)  # As if it waited for a GPU.
"""
# The value at the breakpoint is the time at which it was hit.
CLOCK = """
import time, torch, tb_debugger_plugin as tbdbg

model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters())
while True:
    loss = model(torch.rand(64, 784)).square().mean()
    tbdbg.watch("clock", torch.tensor([time.time() * 1000], dtype=torch.float64))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
GIGABYTE = """
import torch, tb_debugger_plugin as tbdbg

huge = torch.rand(16384, 16384)
while True:
    tbdbg.watch("huge", huge)
    tbdbg.breakpoint()
    tbdbg.step()
"""

# Each of these runs in the tab, and looks once for every frame that the browser paints.
COUNT_FRAMES = """async (_, seconds) => {
    const steps = new Set(), end = performance.now() + seconds * 1000;
    while (performance.now() < end) {
        await new Promise(requestAnimationFrame);
        steps.add(document.querySelector("[aria-label=Frame]").textContent);
    }
    return (steps.size - 1) / seconds;
}"""
TIME_STEP = """async button => {
    const read = () => ["[aria-label=Stop]", "[role=gridcell]"].map(it => document.querySelector(it)?.textContent);
    const [stop, value] = read(), clicked = Date.now();
    const isNew = newStop => newStop !== stop && !newStop.includes("last stop");
    const arrived = ([newStop, newValue]) => isNew(newStop) && (newStop.includes("Start") || newValue !== value);
    button.click();
    do await new Promise(requestAnimationFrame); while (!arrived(read()));
    return {step: Date.now() - clicked, hit: read()[1] === value ? null : Date.now() - Number(read()[1])};
}"""
TIME_OPENING = """async row => {
    const clicked = performance.now();
    row.click();
    do {
        await new Promise(requestAnimationFrame);
        if (performance.now() - clicked > 60000) throw new Error("the tensor did not open");
    } while (!document.querySelector("figure[aria-busy=false] canvas"));
    return (performance.now() - clicked) / 1000;
}"""


def live_rate(tab):
    tab.page.set_viewport_size({"width": 1280, "height": 840})  # This has room for the input and four rows of cards.
    tab.show("Live")
    tab.button("Hide the side panes").click()
    tab.button("Display").click()
    tab.find("combobox", "Section size").select_option("small")
    tab.find("spinbutton", "Frames per second").fill(str(ASKED_RATE))
    tab.press("Continue")
    expect(tab.frame.get_by_role("tabpanel").get_by_role("region").filter(has_text="mean")).to_have_count(20)
    tab.page.mouse.move(0, 0)
    return tab.status.evaluate(COUNT_FRAMES, LIVE_SECONDS)


def stop_delays(tab):
    """Steps alternate between the start of a training step and the breakpoint. Only the second brings a value."""
    tab.press("Next step")
    tab.break_at("clock")
    tab.press("Step")
    expect(tab.viewer("clock").get_by_role("gridcell")).to_be_visible()
    timings = []
    for _ in range(2 * STOPS):
        tab.page.wait_for_timeout(150)  # A person's pace: the last stop's requests are over.
        timings.append(tab.button("Step").evaluate(TIME_STEP))
    with_value = [timing for timing in timings if timing["hit"] is not None]
    return [statistics.median(timing[kind] for timing in with_value) for kind in ("hit", "step")]


def opening_time(tab):
    seconds = []
    for step in range(OPENINGS):
        tab.press("Step")
        expect(tab.stop).to_contain_text(f"breakpoint()step {step}")
        seconds.append(tab.row("huge").evaluate(TIME_OPENING))
        expect(tab.find("group", "Statistics")).to_contain_text("mean")
        tab.button("Close huge").click()
        tab.press("Step")
        tab.wait_until_paused(step + 1)
    return statistics.median(seconds)


def main():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        page = launch_chromium(playwright).new_page()

        def measure(source, how):
            script = Path(folder, "train.py")
            script.write_text(source)
            page.set_viewport_size({"width": 1280, "height": 720})
            with debugging(page, script) as tab:
                return how(tab)

        for side in (14, 28):
            rate = measure(TWENTY_SECTIONS.format(side=side), live_rate)
            print(f"Live, 20 of 16 × {side} × {side}   {rate:6.1f} frames/s  (target: 30 or more)")
        hit, step = measure(CLOCK, stop_delays)
        print(f"Breakpoint hit to value    {hit:6.0f} ms        (target: under 100)")
        print(f"Step to next stop's value  {step:6.0f} ms        (target: under 100)")
        print(f"Open a 1 GB tensor         {measure(GIGABYTE, opening_time):6.2f} s         (target: under 1)")


if __name__ == "__main__":
    main()
