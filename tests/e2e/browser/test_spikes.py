import re

from playwright.sync_api import expect
from support.harness import PROGRAMS

SPIKE = PROGRAMS / "pytorch" / "tab_spike.py"


def test_run_until_spike_shows_the_guilty_example_and_after_skipping_it_the_loss_stays_down(board, warm, tab):
    program = warm("torch", "tb-debugger", "run", "--address", board.address, SPIKE)
    tab.wait_until_paused()
    tab.show("Timeline")
    expect(tab.frame.get_by_text("No update has been checked yet")).to_be_visible()
    tab.show("Tensor")

    tab.button("Spike sensitivity: 1").click()
    tab.find("spinbutton", "Sensitivity").fill("0.5")
    tab.submit("Set")
    expect(tab.button("Spike sensitivity: 0.5")).to_have_text("0.5×")
    tab.press("Run until spike")
    tab.wait_until_paused(200)
    expect(tab.stop).to_contain_text(re.compile("Loss spiked to .*weights not yet updated.*It is the data.*1 of this"))
    expect(tab.pointed_line).to_contain_text("model(x)")
    expect(tab.find("figure", "Guilty example")).to_contain_text("Example 6407")
    loss = tab.frame.get_by_role("figure", name="Loss: from")
    expect(loss).to_contain_text("logarithmic")
    peak = loss.locator("figcaption span").first.inner_text()
    tab.button("Open row 7 of input in the viewer").click()
    expect(tab.find("textbox", "Slice", tab.viewer("input"))).to_have_value(re.compile(r"^\[7\b"))

    tab.show("Timeline")
    tab.button("Skip update").click()
    losses = [float(each) for each in program.finish().split()]
    assert float(peak) == float(f"{losses[200]:.4g}") > 100 and max(losses[201:]) < 0.5
    expect(tab.find("status", "Steps shown")).to_have_text("step 299")
    expect(loss.locator("figcaption span").first).to_have_text(f"{losses[-1]:.4g}")
    marks = tab.find("list", "Stops, skips and findings").get_by_role("listitem")
    expect(marks).to_have_text([re.compile(each) for each in ("^Skip step 200", "^Stop step 200 Loss", "^Stop step 0")])
    tab.button("Latest steps").click()
    expect(tab.find("region", "Timeline")).not_to_contain_text("step 0")


def test_health_does_not_call_layers_full_of_nan_clean(board, warm, tab):
    warm("torch", "tb-debugger", "run", "--address", board.address, SPIKE, "nan")
    tab.wait_until_paused()
    tab.show("Health")
    tab.button("Keep training").click()
    expect(tab.frame.get_by_role("alert")).to_contain_text(
        re.compile(r"had a NaN or an Inf at step \d+, beginning with 0")
    )
    expect(tab.frame.get_by_text("No findings")).to_be_hidden()
