"""Stop before an update, check it with a watch expression, overwrite a weight, and see the loss respond."""

import pytest
from playwright.sync_api import expect
from support.harness import PROGRAMS


@pytest.mark.parametrize(
    ("framework", "folder"), [("torch", "pytorch"), ("tensorflow", "keras")], ids=["torch", "keras"]
)
def test_an_update_is_checked_and_a_weight_overwritten(framework, folder, board, warm, open_tab):
    warm(framework, "tb-debugger", "run", "--address", board.address, PROGRAMS / folder / "tab_one_weight.py")
    tab = open_tab(board)
    tab.wait_until_paused()
    weight = next(name for name, row in board.tensors().items() if row["kind"] == "weight")
    tab.break_at("optimizer.before_step")
    tab.break_at("optimizer.after_step")

    tab.press("Continue")
    expect(tab.stop).to_contain_text("optimizer.before_step")
    viewer = tab.view(weight)
    expect(viewer.get_by_role("gridcell")).to_have_text(["1", "1"])

    tab.press("Step")
    expect(tab.stop).to_contain_text("optimizer.after_step")
    expect(viewer.get_by_role("gridcell")).to_have_text(["0.5", "0.5"])
    expect(tab.watch(f"allclose(prev({weight}) - {weight}, 0.125 * {weight}.grad)")).to_have_text("True")
    tab.find("checkbox", "Compare").check()
    expect(viewer).to_contain_text("2 of 2 elements changed")

    viewer.get_by_role("gridcell").first.click()
    tab.button("Set value").click()
    tab.find("combobox", "New value").fill("nothing")
    tab.button("Assign").click()
    expect(tab.frame.get_by_role("dialog").get_by_role("alert")).to_contain_text("nothing")
    tab.find("combobox", "New value").fill("9.5")
    tab.submit("Assign")
    expect(viewer.get_by_role("gridcell")).to_have_text(["9.5", "0.5"])
    expect(tab.frame.get_by_role("log")).to_contain_text(f"Set {weight}[0, 0] = 9.5")

    tab.from_menu("loss", "Continue to here")
    expect(tab.viewer("loss").get_by_role("gridcell")).to_have_text("100")
