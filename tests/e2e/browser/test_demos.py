"""From opening the tab to the guilty line, in each demo."""

import numpy as np
import pytest
from playwright.sync_api import expect
from support.harness import ROOT
from support.tab import PATIENCE_MS

DEMOS = ROOT / "demos"
FRAMEWORKS = {"keras_digits.py": "tensorflow", "torch_digits.py": "torch", "jax_digits.py": "jax"}


def first_batch():
    from sklearn.datasets import load_digits  # It takes a second, which only this test should pay.

    digits = load_digits()
    return (digits.images / 16).astype("float32")[np.random.default_rng(0).integers(len(digits.images), size=64)]


def test_the_session_demo_goes_from_a_breakpoint_to_the_guilty_line(board, warm, open_tab):
    warm("tensorflow", DEMOS / "session_digits.py", "--address", board.address)
    tab = open_tab(board)
    tab.wait_until_paused()
    images = next(name for name in board.tensors() if "images" in name)
    tab.break_at(images)
    tab.break_at("loss/probabilities")

    tab.press("Step")
    expect(tab.stop).to_contain_text(f"Breakpoint at {images}")
    viewer = tab.viewer(images)
    tab.slice(viewer, "[5, 3, :, 0]")
    expect(viewer.get_by_role("gridcell")).to_have_text([f"{value:g}" for value in first_batch()[5, 3]])
    expect(tab.button("Set value")).to_be_disabled()
    expect(viewer).to_contain_text("cannot be set through TensorFlow's stock client")

    tab.press("Step")
    expect(tab.viewer("loss/probabilities")).to_contain_text("float32 [64, 10]")
    expect(tab.pointed_line).to_contain_text("tf.nn.softmax(logits")
    expect(tab.find("region", "Call stack")).to_contain_text("library frames")

    # With a condition on any tensor, every tensor of every run is sent. So a condition on one covers most of the way.
    tab.from_menu("loss/probabilities", "Continue until a condition holds…")
    tab.find("combobox", "Measure").select_option("minimum")
    tab.find("combobox", "Side").select_option("below")
    tab.find("spinbutton", "Threshold").fill("1e-33")
    tab.submit("Continue")
    expect(tab.stop).to_contain_text("is below")

    tab.press("More ways to run")
    tab.choose("Until a condition holds…")
    tab.find("combobox", "Measure").select_option("NaN or Inf")
    tab.find("combobox", "Tensors").select_option("any tensor")
    tab.submit("Continue")
    expect(tab.stop).to_contain_text("loss/Log", timeout=4 * PATIENCE_MS)
    expect(tab.pointed_line).to_contain_text("tf.log(probabilities)")
    expect(tab.find("group", "Statistics", tab.viewer("loss/Log"))).to_contain_text("-Inf")
    runs = board.state()["program"]["step"] + 1
    expect(tab.find("region", "Runs")).to_contain_text(f"×{runs:,}")


@pytest.mark.parametrize("demo", FRAMEWORKS)
def test_one_click_leads_to_the_guilty_line(demo, board, warm, open_tab):
    warm(FRAMEWORKS[demo], "tb-debugger", "run", "--address", board.address, DEMOS / demo)
    tab = open_tab(board, hosted=demo == "torch_digits.py")
    tab.wait_until_paused()
    tab.press("Run until NaN")

    expect(tab.stop).to_contain_text("-Inf born in log", ignore_case=True)
    for fact in ("forward", f"{demo}:", "log of 0", "weights not yet updated"):
        expect(tab.stop).to_contain_text(fact)
    expect(tab.pointed_line).to_contain_text("log(")
    expect(tab.pointed_line).to_be_in_viewport()
    expect(tab.frame.get_by_role("gridcell", selected=True)).to_have_text(["0", "-Inf"])

    tab.find("group", "Chain").get_by_role("button").last.click()
    expect(tab.pointed_line).not_to_contain_text("log(")

    first = board.state()["program"]["stop"]
    tab.button("Skip update").click()
    later = board.wait_for_program(lambda now: now["stop"] and now["stop"]["id"] != first["id"])["stop"]
    assert later["step"] > first["step"]
    assert later["origin"]["chain"][0] == first["origin"]["chain"][0]  # Spoiled weights would move the origin.
    tab.wait_until_paused(later["step"])

    tab.button("Detach", tab.stop).click()
    expect(tab.status).to_contain_text("detached")
    expect(tab.stop).to_contain_text("born in")
