import re

from playwright.sync_api import expect
from support.harness import PROGRAMS, two_ranks_meeting


def start_ranks(warm, board, *arguments):
    env = two_ranks_meeting() | {"DEBUGGER_ADDRESS": board.address}
    return [warm("torch", PROGRAMS / "pytorch" / "tab_ranks.py", *arguments, env=env | {"RANK": rank}) for rank in "01"]


def test_the_ranks_of_a_job_are_one_group_and_the_guilty_one_is_shown(board, warm, tab):
    start_ranks(warm, board)
    expect(tab.button("Rank 0: paused")).to_have_attribute("aria-pressed", "true")
    expect(tab.button("Rank 1: paused")).to_be_visible()
    expect(tab.find("combobox", "Program").get_by_role("option")).to_have_text(
        [re.compile(r"^tab_ranks.py \(2 ranks\) · [\d:]{8}$")]
    )

    tab.press("Continue")
    expect(tab.status).to_contain_text("waits for rank 1")
    expect(tab.find("region", "Notices")).to_contain_text("time")
    tab.button("Rank 1: paused").click()
    expect(tab.pointed_line).to_contain_text("tbdbg.breakpoint()")
    tab.button("Rank 0: waits for rank 1").click()
    expect(tab.status).to_contain_text("waits for rank 1")

    tab.press("Run until NaN")
    expect(tab.button("Rank 1: paused, NaN born here")).to_have_attribute("aria-pressed", "true")
    expect(tab.stop).to_contain_text("rank 1")
    expect(tab.pointed_line).to_contain_text("output / scale")

    tab.button("Rank 0: paused").click()
    expect(tab.stop).to_contain_text("+Inf came from another rank")
    tab.button("born on rank 1", tab.stop).click()
    expect(tab.pointed_line).to_contain_text("output / scale")


def test_the_rank_that_raised_is_shown_and_not_the_one_that_lost_it(board, warm, tab):
    ranks = start_ranks(warm, board, "raise")
    expect(tab.button("Rank 0: paused")).to_be_visible()
    expect(tab.button("Rank 1: paused")).to_be_visible()
    tab.press("Continue")
    for rank in ranks:
        rank.finish(1)
    expect(tab.button("Rank 0: failed")).to_be_visible()
    expect(tab.button("Rank 1: failed, a fault began here")).to_have_attribute("aria-pressed", "true")
    expect(tab.stop).to_contain_text("no such column")
    tab.button("Rank 0: failed").click()
    expect(tab.button("began on rank 1", tab.stop)).to_be_visible()
