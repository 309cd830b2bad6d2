"""The list of tensors: its filter, and what it says of tensors past the limits."""

from playwright.sync_api import expect

LAYERS = """
    for part in ("weight", "bias"):
        tbdbg.watch(f"encoder.transformer_layer_11.multi_head_self_attention.output_projection.{part}", np.ones(2))
    tbdbg.watch("head", np.ones(2))
    tbdbg.breakpoint()
"""


def test_a_regular_expression_that_would_never_end_is_given_up_and_the_next_one_works(debug):
    tab = debug(LAYERS)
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


def test_a_regular_expression_finds_tensors_that_are_listed_later(debug):
    tab = debug(LAYERS)
    tab.button("Regular expression").click()
    tab.find("searchbox", "Filter").fill("^h.ad$")
    expect(tab.find("region", "Tensors")).to_contain_text("No name or op type matches")
    tab.press("Continue")
    expect(tab.find("tree", "Tensors").get_by_role("treeitem")).to_have_accessible_name("head")
