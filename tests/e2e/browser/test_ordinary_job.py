"""The tab tells the truth in a job with validation and a resume, and no button but one applies a bad update."""

from playwright.sync_api import expect
from support.flavours import FLAVOURS
from support.harness import PROGRAMS


def test_a_stop_in_validation_names_its_batch_and_marks_the_older_loss(board, warm, open_tab):
    options = "seed=0", "parts=1", "optimizers=1", "resumed=100", "sloppy=0"
    warm("torch", "tb-debugger", "run", "--address", board.address, PROGRAMS / "pytorch" / "ordinary_job.py", *options)
    tab = open_tab(board)
    expect(tab.status).to_contain_text("paused · step 0 · evaluating, batch 0 · program step 100")
    for condition in ("step == 2", "step == 3"):
        tab.from_menu("hidden", "Conditional breakpoint…")
        tab.find("combobox", "Condition").fill(condition)
        tab.submit("Save")
    expect(tab.find("region", "Breakpoints").get_by_role("listitem")).to_have_count(2)

    tab.press("Continue")
    tab.wait_until_paused(2)
    tab.press("Continue")
    expect(tab.status).to_contain_text("step 3 · evaluating, batch 0 · program step 103")
    expect(tab.find("region", "Call stack")).to_contain_text("validate_batch")
    expect(tab.viewer("hidden")).to_contain_text("step 3, evaluation batch 0")
    expect(tab.view("loss")).to_contain_text("from step 2")
    tab.watch("loss")
    expect(tab.find("region", "Watch")).to_contain_text("loss is from step 2")


def test_the_toolbar_skips_a_bad_update_and_only_let_it_through_applies_it(board, warm, open_tab):
    path = FLAVOURS["torch"].path
    program = warm("torch", "tb-debugger", "run", "--address", board.address, path, "bad=2", "steps=16")
    tab = open_tab(board)
    for button, step in (("Run until NaN", 2), ("Run until NaN", 8), ("Continue", 14)):
        tab.press(button)
        tab.wait_until_paused(step)
        expect(tab.stop).to_contain_text("NaN born in sqrt")
    expect(tab.watch("isfinite(hidden.weight).all()")).to_have_text("True")
    tab.button("Let it through").click()
    assert "NaN" in program.finish().partition("weight")[2]
