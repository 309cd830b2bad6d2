import re

import pytest
from harness import eventually
from playwright.sync_api import expect

from .tab import pixel

BLACK, WHITE, RED, BLUE, ORANGE = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 0, 255), (255, 165, 0)

# Each line on stdin sets which half of `halves` is lit.
BEHOLDER = """
    import sys, threading, time
    import numpy as np
    from tb_debugger_plugin import Beholder

    lit = [0]
    threading.Thread(target=lambda: [lit.append(int(line)) for line in sys.stdin], daemon=True).start()
    beholder = Beholder(sys.argv[1])
    while True:
        arrays = {
            "halves": np.eye(2)[[lit[-1]]],
            "broken": np.array([[np.nan, np.inf, -np.inf]]),
            "ragged": [[1], [2, 3]],
        }
        beholder.update(arrays=arrays, frame=np.tile(np.uint8([10, 120, 240]), (4, 6, 1)))
        time.sleep(0.01)
"""


@pytest.fixture
def beholder(start_tensorboard, python, script, open_tab):
    """A plain TensorBoard, with no debugger port, and its tab open on a Beholder's arrays."""
    board = start_tensorboard(debugger_port=None)
    program = python(script(BEHOLDER), board.logdir)
    tab = open_tab(board)
    expect(tab.find("region", "halves")).to_contain_text("0 to 1, mean 0.5")
    return tab, program


def canvas_of(tab, name):
    return tab.find("region", name).locator("canvas")


def wait_for_halves(tab, left, right):
    canvas = canvas_of(tab, "halves")
    eventually(lambda: (pixel(canvas, 0.25, 0.2), pixel(canvas, 0.75, 0.2)) == (left, right), "the picture")


def test_pixels_match_the_arrays_and_change_over_steps(beholder):
    tab, program = beholder
    tab.button("Display").click()
    tab.find("combobox", "Colour map").select_option("grey")
    wait_for_halves(tab, WHITE, BLACK)
    assert [pixel(canvas_of(tab, "broken"), x, 0.05) for x in (0.1, 0.4, 0.9)] == [RED, BLUE, ORANGE]
    expect(tab.find("region", "broken")).to_contain_text(re.compile(r"1 NaN.*1 \+Inf.*1 -Inf"))
    expect(tab.find("region", "ragged")).to_contain_text("rows differ in length")
    canvas_of(tab, "halves").hover(position={"x": 30, "y": 20})
    expect(tab.frame.get_by_role("tooltip")).to_have_text("[0, 0] = 1")

    program.tell(1)
    wait_for_halves(tab, BLACK, WHITE)
    expect(tab.find("status", "Frame")).to_have_text(re.compile(r"step [1-9]\d*"))

    tab.find("slider", "Recent frames").press("Home")
    wait_for_halves(tab, WHITE, BLACK)
    tab.button("Back to live").click()
    wait_for_halves(tab, BLACK, WHITE)

    tab.find("combobox", "Mode").select_option("Change")
    wait_for_halves(tab, BLACK, BLACK)

    tab.find("combobox", "Source").select_option("Frame")
    eventually(lambda: pixel(canvas_of(tab, "frame"), 0.5, 0.5) == (10, 120, 240), "the frame")


def test_a_recording_can_be_downloaded(beholder):
    tab, _ = beholder
    tab.button("Record").click()
    recording = tab.find("group", "Recording")
    expect(recording).to_contain_text(re.compile(r"Recording \d+ frames"))
    tab.button("Stop recording").click()
    expect(recording).to_contain_text("Recorded")
    with tab.page.expect_download() as download:
        recording.get_by_role("link").first.click()
    assert download.value.path().stat().st_size > 500


def test_live_shows_each_layer_in_order_and_asks_only_for_what_is_on_screen(board, launch, script, open_tab):
    source = """
        import torch

        model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(40)])
        while True:
            model(torch.rand(4, 8))
    """
    launch(board, script(source))
    tab = open_tab(board)
    tab.wait_until_paused()
    asked = []
    tab.page.on("request", lambda request: "tab/live" in request.url and asked.append(request.post_data_json))
    tab.show("Live")
    tab.button("Keep training").click()
    expect(tab.find("region", "input")).to_contain_text("mean")
    expect(tab.find("region", "1")).to_contain_text("mean")
    sections = asked[-1]["settings"]["tensors"]
    assert sections[:3] == ["input", "0", "1"]
    assert len(sections) < 12

    tab.from_menu("39.weight", "Pin to Live")
    tab.find("combobox", "Source").select_option("Pinned")
    expect(tab.find("region", "39.weight")).to_contain_text("mean")
    tab.button("Open 39.weight in the viewer").click()
    expect(tab.viewer("39.weight")).to_be_visible()
