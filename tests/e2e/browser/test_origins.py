"""The tab shows where in a library a fault was born, a NaN that stopped nothing, and one that ended the program."""

import re

import pytest
from playwright.sync_api import expect
from support.harness import PROGRAMS, free_port

HANDLED = PROGRAMS / "pytorch" / "handled_nans.py"


@pytest.fixture
def armed(board, warm):
    command = "tb-debugger", "run", "--address", board.address, "--no-wait", "--break-on=nonfinite"
    return lambda *program, interpreter="torch": warm(interpreter, *command, *program)


def test_a_fault_inside_a_library_leads_to_its_layer_and_its_source(board, armed, open_tab):
    armed(PROGRAMS / "pytorch" / "toy_gpt2.py", "bad_norm", interpreter="torch-trainers")
    tab = open_tab(board)
    tab.wait_until_paused()
    expect(tab.stop).to_contain_text("The op is in transformer.h.1.ln_2")
    expect(tab.find("group", "Chain")).to_contain_text("in …h.1.ln_2")
    assert not any("modeling_gpt2" in file for file in board.state()["program"]["files"])
    tab.stop.get_by_role("button", name="modeling_gpt2.py").first.click()
    expect(tab.pointed_line).to_contain_text("self.ln_2(hidden_states)")


def test_a_skipped_batch_is_a_finding_with_its_count_and_its_line(board, armed, open_tab):
    program = armed(HANDLED, "skip_batches", "isnan", 7)
    program.finish()
    assert program.stderr.count("finding unused-nonfinite") == 1
    tab = open_tab(board)
    expect(tab.find("region", "Notices")).to_contain_text("so nothing stopped")
    tab.show("Health")
    findings = tab.find("list", "Findings")
    expect(findings).to_contain_text("2 times, first at step 5")
    findings.get_by_role("button", name="toy.py").click()
    expect(tab.pointed_line).to_contain_text("(z + 50).sqrt()  # origin")


def test_a_program_that_dies_of_a_nan_stops_at_its_origin_and_then_exits_as_it_would_have(board, armed, open_tab):
    program = armed(HANDLED, "look_at_the_loss", "assert_finite")
    tab = open_tab(board)
    tab.wait_until_paused(5)
    expect(tab.stop).to_contain_text("the program raised AssertionError")
    expect(tab.pointed_line).to_contain_text("(z + 50).sqrt()  # origin")
    tab.button("Let it exit").click()
    program.finish(1)


@pytest.mark.parametrize("view", ["Live", "Health", "Graph"])
def test_the_origins_panes_scroll_to_the_bad_element_whichever_view_was_open(board, warm, open_tab, view):
    program = PROGRAMS / "pytorch" / "op_faults.py", "one_element_of_a_large_tensor"
    warm("torch", "tb-debugger", "run", "--address", board.address, *program)
    tab = open_tab(board)
    tab.wait_until_paused()
    tab.show(view)
    tab.press("Run until NaN")
    for name in ("origin.input0", "origin.output"):
        expect(tab.viewer(name).get_by_role("gridcell", selected=True)).to_be_in_viewport()


def test_the_card_tells_of_a_fault_that_it_missed_and_of_what_became_of_each_update(start_tensorboard, warm, open_tab):
    port = free_port()
    flags = f"--address=localhost:{port}", "--no-wait", "--break-on=nonfinite"
    program = warm("torch", "tb-debugger", "run", *flags, PROGRAMS / "pytorch" / "skipping_unseen.py")
    program.wait_for("waiting")
    tab = open_tab(start_tensorboard(debugger_port=port))
    expect(tab.stop).to_contain_text(re.compile("step 2.*update skipped"))
    program.tell()
    for step, button, outcome in (5, "Skip update", "skipped"), (7, "Let it through", "let through"):
        tab.wait_until_paused(step)
        expect(tab.status).not_to_contain_text("program step")
        tab.button(button).click()
        expect(tab.stop).to_contain_text(f"last stop · update {outcome}")
        program.tell()
