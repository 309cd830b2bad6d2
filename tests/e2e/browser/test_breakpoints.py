import re

from playwright.sync_api import expect
from support.harness import PROGRAMS


def listed(paused_tab):
    """The tab at the start of step 1, when both tensors are known."""
    tab = paused_tab("tab_two_tensors.py")
    tab.press("Next step")
    tab.wait_until_paused(1)
    return tab


def test_a_click_in_the_gutter_breaks_on_the_line_and_the_keyboard_steps_from_there(paused_tab):
    tab = listed(paused_tab)
    gutter = tab.find("checkbox", "Break on line 9")
    gutter.click()
    expect(gutter).to_be_checked()
    expect(tab.find("checkbox", "Break on block")).to_have_attribute("aria-checked", "false")

    tab.page.keyboard.press("c")
    expect(tab.stop).to_contain_text("Breakpoint at tab_two_tensors.py:9")
    expect(tab.pointed_line).to_contain_text('watch("block/second"')
    tab.page.keyboard.press("o")
    expect(tab.pointed_line).to_contain_text("tbdbg.step()")
    expect(tab.view("block/second").get_by_role("gridcell")).to_have_text(["2"] * 3)

    listing = tab.find("region", "Breakpoints").get_by_role("listitem")
    gutter.click(button="right")
    tab.choose("Log point…")
    tab.find("combobox", "Expression to print").fill("step")
    tab.submit("Save")
    expect(listing).to_have_count(2)
    for count, state in (1, "mixed"), (2, "true"), (1, "mixed"):
        gutter.click()
        expect(listing).to_have_count(count)
        expect(gutter).to_have_attribute("aria-checked", state)
    gutter.click(button="right")
    tab.choose("Remove log point")
    expect(listing).to_have_count(0)


def test_the_keyboard_reaches_the_tree_its_menu_and_the_list_of_shortcuts(paused_tab):
    tab = listed(paused_tab)
    tree = tab.find("tree", "Tensors")
    for key in ("Home", "Space"):
        tree.press(key)
    expect(tab.find("region", "Breakpoints").get_by_role("listitem")).to_have_count(2)
    for key in ("ArrowDown", "Enter"):
        tree.press(key)
    expect(tab.find("menuitem", "Remove breakpoint")).to_be_focused()
    tab.page.keyboard.press("Enter")
    expect(tab.find("region", "Breakpoints").get_by_role("listitem")).to_have_text(["block/second"])
    tab.page.keyboard.press("?")
    expect(tab.find("dialog", "Keyboard shortcuts")).to_contain_text("Run until NaN")


def test_a_conditional_breakpoint_waits_for_its_hit_while_a_log_point_prints(paused_tab):
    tab = listed(paused_tab)
    tab.from_menu("block/first", "Log point…")
    field = tab.find("combobox", "Expression to print")
    field.press_sequentially("fir")
    expect(tab.find("listbox", "Completions")).to_have_text("block/first")
    field.press("Tab")
    field.press_sequentially(".sum()")
    tab.submit("Save")

    tab.from_menu("block/second", "Conditional breakpoint…")
    tab.find("combobox", "Condition").fill("step >")
    tab.button("Save").click()
    expect(tab.frame.get_by_role("alert")).to_contain_text("not a valid expression")
    tab.find("combobox", "Condition").fill("block/second.max() >= 10")
    tab.find("spinbutton", "From hit").fill("3")
    tab.submit("Save")
    expect(tab.find("region", "Breakpoints")).to_contain_text("if block/second.max() >= 10, from hit 3")

    tab.press("Continue")
    tab.wait_until_paused(7)
    expect(tab.frame.get_by_role("log")).to_contain_text("step 7 block/first.sum() = 21")

    tab.button("Edit block/second").click()
    tab.find("spinbutton", "From hit").fill("5")
    tab.submit("Save")
    tab.press("Continue")
    tab.wait_until_paused(9)


def test_continue_until_a_statistic_passes_its_threshold(paused_tab):
    tab = listed(paused_tab)
    tab.from_menu("block/first", "Continue until a condition holds…")
    tab.find("combobox", "Measure").select_option("mean")
    tab.find("spinbutton", "Threshold").fill("40.5")
    tab.submit("Continue")
    expect(tab.stop).to_contain_text("block/first: mean 41 is above 40.5")


def test_twenty_thousand_ops_stay_usable_in_the_tree_and_the_graph(board, warm, open_tab):
    warm("tensorflow", PROGRAMS / "tensorflow" / "stock_sessions.py", board.address, "twenty_thousand_ops")
    tab = open_tab(board)
    tab.wait_until_paused()
    rows = tab.frame.get_by_role("treeitem")

    tab.find("searchbox", "Filter").fill("op")
    tab.find("tree", "Tensors").press("End")
    expect(rows.last).to_have_accessible_name("block99/op199")
    assert rows.count() < 60

    tab.button("Regular expression").click()
    tab.find("searchbox", "Filter").fill("op:^(sin|cos)$")
    tab.find("checkbox", "Break on all listed tensors").click()
    expect(tab.find("region", "Breakpoints")).to_contain_text("20,000")
    tab.button("Remove all breakpoints").click()
    expect(tab.find("checkbox", "Break on all listed tensors")).not_to_be_checked()

    tab.show("Graph")
    graph = tab.find("group", "Graph")
    tab.button("block99/op198", graph).click(button="right")
    tab.choose("Break here")
    expect(tab.find("region", "Breakpoints")).to_contain_text("block99/op198")
    tab.button("block99/op197", graph).click(button="right")
    tab.choose("Continue to here")
    expect(graph.locator("[aria-current=step]")).to_have_accessible_name("block99/op197")
    expect(tab.pointed_line).to_contain_text(re.compile("tf.cos if"))
    assert graph.get_by_role("button").count() < 400
