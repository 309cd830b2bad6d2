"""The viewer's numbers belong to the slice and the step that they are shown for."""

import re

import numpy as np
from playwright.sync_api import expect
from support.harness import PROGRAMS


def test_compare_and_set_value_on_a_large_embedding(board, warm, open_tab):
    warm("torch", "tb-debugger", "run", "--address", board.address, PROGRAMS / "pytorch" / "tab_embedding.py")
    tab = open_tab(board)
    tab.wait_until_paused()
    viewer = tab.view("weight")
    tab.press("Next step")
    tab.wait_until_paused(1)
    tab.find("checkbox", "Compare").check()
    expect(viewer).to_contain_text("32 of 320,000 elements changed")
    expect(viewer.get_by_role("img", name=re.compile("^Colours from -0.25 to"))).to_be_visible()
    tab.find("checkbox", "Compare").uncheck()

    tab.slice(viewer, "7000:7002, :2")
    tab.button("Numbers", viewer).click()
    cells = viewer.get_by_role("gridcell")
    expect(cells).to_have_text(["0.75", "0.75", "1", "1"])
    cells.nth(2).click()
    expect(tab.find("status", "Selected element")).to_have_text("[7000:7002, :2][1, 0] = 1")
    tab.button("Set value").click()
    tab.find("combobox", "New value").fill("weight[7001, 0] * 0.5")
    tab.button("Assign").dblclick()
    expect(cells).to_have_text(["0.75", "0.75", "0.5", "1"])
    tab.find("slider", "History").fill("0")
    expect(tab.button("Set value")).to_be_disabled()
    tab.find("slider", "History").press("End")
    tab.button("Set value").click()
    tab.find("combobox", "New value").fill("100")
    tab.submit("Assign")
    expect(cells).to_have_text(["0.75", "0.75", "100", "1"])
    tab.button("Undo").dblclick(delay=150)
    expect(cells).to_have_text(["0.75", "0.75", "0.5", "1"])
    tab.button("Undo").click()
    expect(cells).to_have_text(["0.75", "0.75", "1", "1"])
    expect(tab.button("Undo")).to_be_hidden()
    tab.find("checkbox", "Compare").check()
    expect(viewer).to_contain_text("2 of 4 elements changed")

    tab.button("More ways to run").click()
    tab.choose("Until a condition holds…")
    expect(tab.find("combobox", "Tensors")).to_have_value("given")


def test_close_values_of_one_step_are_told_apart_in_the_colour_bar_in_history_and_in_downloads(paused_tab):
    tab = paused_tab("tab_arrays.py", "close_values_in_one_step")
    for count in (1, 2, 3):
        tab.press("Continue")
        expect(tab.stop).to_contain_text("breakpoint()")
        expect(tab.view("close", "Heatmap")).to_contain_text(f"max 1.1000{count}")
    viewer = tab.viewer("close")
    expect(tab.find("img", "Colours from 1.10002 to 1.10003")).to_be_visible()

    def downloaded(item):
        with tab.page.expect_download() as download:
            tab.button("Download").click()
            tab.choose(item)
        return download.value

    assert downloaded("CSV").suggested_filename == "close-step0-value3.csv"
    tab.button("History", viewer).click()
    viewer.locator(".u-over").hover(position={"x": 3, "y": 20})
    expect(viewer.locator(".u-legend")).to_contain_text("step0mean1.100005max1.10001")
    tab.slice(viewer, "0, 1:")
    expect(viewer).to_contain_text("Indices count within the slice")
    history = downloaded("3 values as NumPy (.npz)")
    assert history.suggested_filename == "close[0,1..]-step0-to-step0-value3.npz"
    with np.load(history.path()) as arrays:
        found = {name: each.round(6).tolist() for name, each in arrays.items()}
    assert found == {"step0": [1.10001], "step0-value2": [1.10002], "step0-value3": [1.10003]}
    assert downloaded("3 values as CSV").path().read_text().startswith("step0,1.10001")


def test_history_follows_the_slice_and_a_slice_that_no_longer_fits_leaves_no_old_numbers(paused_tab):
    tab = paused_tab("tab_arrays.py", "shrinking")
    tab.page.set_viewport_size({"width": 1024, "height": 720})
    for step in (1, 2, 3):
        tab.press("Next step")
        tab.wait_until_paused(step)
    viewer = tab.view("x")
    tab.slice(viewer, "2")
    expect(viewer.get_by_role("gridcell")).to_have_text("9")
    assert tab.find("textbox", "Slice", viewer).bounding_box()["width"] >= 90
    tab.button("History", viewer).click()
    viewer.locator(".u-over").hover(position={"x": 3, "y": 20})
    expect(viewer.locator(".u-legend")).to_have_text("step0value7")

    tab.button("Numbers", viewer).click()
    tab.press("Next step")
    expect(viewer.get_by_role("alert")).to_contain_text("out of bounds")
    expect(viewer.get_by_role("gridcell")).to_have_text("-50")
    assert tab.status.evaluate("status => status.scrollWidth <= status.clientWidth")


def test_a_large_index_is_given_in_full(paused_tab):
    tab = paused_tab("tab_arrays.py", "millions_in_a_row")
    tab.press("Continue")
    viewer = tab.view("long")
    expect(viewer).to_contain_text("most extreme of")
    viewer.locator(".u-over").hover()
    expect(viewer.locator(".u-legend")).to_have_text(re.compile(r"^index1\d{6}value"))
