import re

from playwright.sync_api import expect
from support.harness import PROGRAMS, free_port


def test_a_finding_leads_to_its_source_line_and_becomes_a_breakpoint(board, warm, open_tab):
    warm("torch", "tb-debugger", "run", "--address", board.address, PROGRAMS / "pytorch" / "tab_dead_relu.py")
    tab = open_tab(board)
    tab.show("Health")
    tab.button("Keep training").click()

    finding = tab.find("list", "Findings").get_by_role("listitem").filter(has_text="Dead ReLUs")
    finding.get_by_role("button", name="tab_dead_relu.py:").click()
    expect(tab.pointed_line).to_contain_text("self.hidden(inputs)")
    expect(tab.find("img", "Share of zeros: 100%", tab.find("listitem", "hidden"))).to_be_visible()

    tab.button("Make breakpoint", finding).click()
    expect(tab.stop).to_contain_text("Breakpoint at hidden")


def test_the_experiments_lead_from_their_button_to_the_guilty_line_and_are_saved_with_the_stop(board, warm, open_tab):
    warm("torch", "tb-debugger", "run", "--address", board.address, PROGRAMS / "pytorch" / "tab_leak.py", "6")
    tab = open_tab(board)
    tab.wait_until_paused()
    tab.show("Health")
    tab.button("Run experiments").click()

    finding = tab.find("list", "Findings").get_by_role("listitem").filter(has_text="Sees the future")
    expect(finding).to_contain_text("Remedy:")
    expect(tab.find("list", "Passed")).to_contain_text("Keeps examples apart")
    expect(tab.find("status", "Experiments")).to_contain_text("of step 0")
    finding.get_by_role("button", name="tab_leak.py:").click()
    expect(tab.pointed_line).to_contain_text("# leak")
    expect(tab.find("treeitem", "attention")).to_have_attribute("aria-selected", "true")

    cells = tab.find("figure", "Leak map", finding).get_by_role("img", name="11 of the 66 forbidden pairs")
    cells.locator(".leak").first.hover()
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("input position 1 changes output position 0 by")

    tab.button("Save this stop").click()
    tab.button("Open the saved stop").click()
    expect(tab.status).to_contain_text("saved stop")
    expect(tab.button("Run experiments")).to_be_disabled()
    expect(cells).to_be_visible()
    expect(tab.find("list", "Passed")).to_be_visible()


def test_the_graphs_tab_shows_a_health_pill(start_tensorboard, warm, context, tmp_path):
    port = free_port()
    sessions = PROGRAMS / "tensorflow" / "stock_sessions.py"
    program = warm("tensorflow", sessions, f"localhost:{port}", "health_pill", tmp_path / "logs")
    program.wait_for("written")
    board = start_tensorboard(f"--debugger_data_server_grpc_port={port}", debugger_port=None)
    program.tell()
    program.finish()

    page = context.new_page()
    page.goto(f"{board.url}#graphs")
    expect(page.locator("g.node[data-name=logarithm]")).to_be_visible()
    page.get_by_text("Show health pills").click()
    pill = page.locator("g.health-pill").filter(has_text="NaN")
    expect(pill.first).to_contain_text(re.compile("NaN.*1"))
