import re

import pytest
from playwright.sync_api import expect
from support.harness import PROGRAMS, eventually
from support.tab import pixel

BLACK, WHITE, RED, BLUE, ORANGE = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 0, 255), (255, 165, 0)


@pytest.fixture
def beholder(start_tensorboard, python, open_tab):
    """A plain TensorBoard, with no debugger port, and its tab open on a Beholder's arrays."""
    board = start_tensorboard(debugger_port=None)
    program = python(PROGRAMS / "plain" / "tab_beholder.py", board.logdir)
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

    expect(tab.find("region", "level")).to_contain_text(re.compile(r"6 at step \d+, drawn from step \d+"))
    canvas_of(tab, "level").hover(position={"x": 1, "y": 20})
    expect(tab.frame.get_by_role("tooltip")).to_have_text(re.compile(r"step \d+: 5"))

    tab.find("slider", "Recent frames").press("Home")
    wait_for_halves(tab, WHITE, BLACK)
    tab.button("Back to live").click()
    wait_for_halves(tab, BLACK, WHITE)

    tab.find("combobox", "Mode").select_option("Change")
    wait_for_halves(tab, BLACK, BLACK)
    expect(tab.find("region", "halves")).to_contain_text("change 0 to 0")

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


def test_live_shows_each_layer_in_order_and_asks_only_for_what_is_on_screen(board, warm, open_tab):
    warm("torch", "tb-debugger", "run", "--address", board.address, PROGRAMS / "pytorch" / "tab_forty_layers.py")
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


def test_a_training_model_has_its_input_in_view_gradients_beneath_names_that_differ_and_cards_that_open(
    board, warm, open_tab
):
    warm(
        "torch",
        "tb-debugger",
        "run",
        "--address",
        board.address,
        "--no-wait",
        PROGRAMS / "pytorch" / "tab_long_names.py",
    )
    tab = open_tab(board)
    tab.show("Live")
    layer = "bert_for_pretraining.encoder.layer.{}.multi_head_attention.scaled_self_attention.{}".format
    query, gradient = tab.find("region", layer(0, "query")), tab.find("region", layer(0, "query.grad"))
    expect(gradient).to_contain_text("mean")
    expect(query.locator("header")).to_have_text(re.compile(r"^….*0.*query$"))
    above, beneath = query.bounding_box(), gradient.bounding_box()
    assert (beneath["x"], beneath["y"]) == (above["x"], above["y"] + above["height"])

    query.hover()
    tab.page.mouse.wheel(0, 10_000)
    last = tab.find("region", layer(2, "value"))
    expect(last).to_contain_text("mean")
    expect(tab.find("region", "output")).to_have_count(0)
    expect(tab.find("region", "input")).to_be_in_viewport()
    tab.find("spinbutton", "Batch element").fill("4")
    expect(last).to_contain_text("No example 4: this batch has examples 0 to 3")
    tab.find("spinbutton", "Batch element").fill("3")
    expect(tab.find("region", "input")).to_contain_text(re.compile("example 3.*3 to 3, mean 3"))

    tab.button(f"Open {layer(2, 'value')} in the viewer").click()
    viewer = tab.viewer(layer(2, "value"))
    expect(tab.find("group", "Statistics", viewer)).to_contain_text("mean")
    expect(viewer.get_by_role("slider").first).to_have_value("3")
    expect(tab.status).to_contain_text("running")

    tab.show("Health")
    for name in ("query", "key", "value"):
        expect(tab.button(layer(0, name))).to_have_text(re.compile(rf"^….*0.*{name}$"))
