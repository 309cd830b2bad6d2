"""The list of tensors: its filter, and what it says of tensors past the limits."""

from playwright.sync_api import expect


def test_a_regular_expression_that_would_never_end_is_given_up_and_the_next_one_works(paused_tab):
    tab = paused_tab("tab_arrays.py", "long_names")
    tab.press("Continue")
    expect(tab.find("treeitem", "head")).to_be_visible()
    tree, field = tab.find("region", "Tensors"), tab.find("searchbox", "Filter")
    tab.button("Regular expression").click()

    field.fill(r"(\w+\.?)+bias")
    expect(tree).to_contain_text("was given up")
    expect(tab.find("treeitem", "head")).to_be_visible()

    field.fill(r"(\w+\.?)+nothing")  # The next search replaces this one while it runs.
    field.fill(r"(?<=projection\.)(?!weight)\w+$")
    expect(tree.get_by_role("treeitem").last).to_contain_text("bias")
    expect(tree).not_to_contain_text("weight")
    expect(tree).not_to_contain_text("was given up")

    field.fill("(")
    expect(tree).to_contain_text("Not a regular expression")
    expect(tab.find("treeitem", "head")).to_be_visible()


def test_a_regular_expression_finds_tensors_that_are_listed_later(paused_tab):
    tab = paused_tab("tab_arrays.py", "long_names")
    tab.button("Regular expression").click()
    tab.find("searchbox", "Filter").fill("^h.ad$")
    expect(tab.find("region", "Tensors")).to_contain_text("No name or op type matches")
    tab.press("Continue")
    expect(tab.find("tree", "Tensors").get_by_role("treeitem")).to_have_accessible_name("head")
