import re

import numpy as np
from playwright.sync_api import expect
from support.tab import pixel

VIRIDIS_ENDS = (0x44, 0x01, 0x54), (0xFD, 0xE7, 0x25)


def stopped_with(paused_tab, case):
    """Return the tab at the stop that follows the case's arrays."""
    tab = paused_tab("tab_arrays.py", case)
    tab.press("Step")
    expect(tab.stop).to_contain_text("breakpoint()")
    return tab


def test_slices_give_numpys_answer_and_a_bad_one_gets_its_reason(paused_tab):
    cube = np.arange(24).reshape(2, 3, 4)
    tab = stopped_with(paused_tab, "cube")
    viewer = tab.view("cube")
    cells = viewer.get_by_role("gridcell")

    tab.slice(viewer, " [−1][..., ::2,] ")
    expected = [str(value) for value in cube[-1][..., ::2].flat]
    expect(cells).to_have_text(expected)
    with tab.page.expect_download() as download:
        tab.button("Download").click()
        tab.choose("NumPy (.npy)")
    np.testing.assert_array_equal(np.load(download.value.path()), cube[-1][..., ::2])

    tab.slice(viewer, "0, 7")
    expect(tab.find("textbox", "Slice")).to_have_accessible_description(re.compile("out of bounds"))
    expect(cells).to_have_text(expected)

    tab.slice(viewer, "")
    tab.find("slider", "Position on axis 0").fill("1")
    expect(cells).to_have_text([str(value) for value in cube[1].flat])
    tab.find("combobox", "Role of axis 2").select_option("rows")
    expect(cells).to_have_text([str(value) for value in cube[1].T.flat])


def test_each_mode_draws_the_tensor(paused_tab):
    tab = stopped_with(paused_tab, "pictures")
    viewer = tab.view("halves")
    settled = viewer.locator("figure[aria-busy=false]")
    heatmap = tab.find("img", "Heatmap of halves", settled)
    assert (pixel(heatmap, 0.25, 0.4), pixel(heatmap, 0.75, 0.4)) == VIRIDIS_ENDS
    expect(tab.find("img", "Colours from 0 to 1")).to_be_visible()
    heatmap.hover(position={"x": 500, "y": 100})
    expect(tab.frame.get_by_role("tooltip")).to_have_text(re.compile(r"\[\d+, 3\d\] = 1$"))

    for mode, chart, legend in (("Line", "Line chart", "value1"), ("Histogram", "Histogram", "elements400")):
        tab.button(mode).click()
        drawn = tab.find("img", f"{chart} of halves", settled)
        drawn.hover(position={"x": drawn.bounding_box()["width"] - 24, "y": 100})
        expect(drawn).to_contain_text(legend)

    settled = tab.view("photo", "Image").locator("figure[aria-busy=false]")
    assert pixel(tab.find("img", "Image of photo", settled), 0.5, 0.5) == (200, 100, 50)

    tab.from_menu("halves", "Open beside")
    expect(tab.frame.get_by_role("tabpanel").get_by_role("heading")).to_have_text(["photo", "halves"])


def test_one_nan_among_millions_is_marked_and_can_be_jumped_to(paused_tab):
    tab = stopped_with(paused_tab, "one_nan_among_millions")
    sizes = []
    tab.page.on("response", lambda reply: "tab/query" in reply.url and sizes.append(reply.headers["content-length"]))
    viewer = tab.view("large")
    expect(tab.find("group", "Statistics")).to_contain_text("1 NaN")
    assert tab.find("img", "Heatmap of large").evaluate("""canvas => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return new Uint32Array(data.buffer).includes(0xff0000ff);
    }""")

    tab.button("Jump to").click()
    tab.choose("First NaN")
    expect(tab.find("status", "Selected element")).to_have_text("[3210, 1234] = NaN")
    tab.button("Numbers").click()
    expect(viewer.get_by_role("gridcell", selected=True)).to_have_text("NaN")
    tab.button("Jump to").click()
    tab.choose("Maximum")
    expect(viewer.get_by_role("gridcell", selected=True)).to_have_text("7.25")
    viewer.get_by_role("grid").press("ArrowDown")
    expect(tab.find("status", "Selected element")).to_have_text("[18, 2999] = 1")
    assert max(map(int, sizes)) < 1_000_000


def test_history_goes_back_through_the_steps(paused_tab):
    tab = paused_tab("tab_arrays.py", "ramp")
    tab.press("Next step")
    tab.from_menu("ramp", "Record without pausing")
    expect(tab.find("region", "Breakpoints")).to_contain_text("ramp")
    tab.press("More ways to run")
    tab.choose("For a number of steps…")
    tab.find("spinbutton", "Steps").fill("5")
    tab.page.keyboard.press("Enter")
    tab.wait_until_paused(6)

    viewer = tab.view("ramp")
    tab.find("slider", "History").fill("2")
    expect(viewer.get_by_role("gridcell")).to_have_text(["2", "100", "200"])
    tab.find("checkbox", "Compare").check()
    expect(viewer).to_contain_text("1 of 3 elements changed")
    expect(viewer.get_by_role("gridcell").first).to_have_attribute("title", "[0] = 2, was 1")

    tab.button("History").click()
    expect(tab.find("img", "Statistics over steps")).to_contain_text(re.compile("mean.*max.*min.*std"))
    tab.find("img", "Histograms over time").click(position={"x": 65, "y": 50})
    expect(tab.find("slider", "History")).to_have_value("0")


def test_every_kind_of_element_is_written_as_it_is(paused_tab):
    shown = {"wide": "4611686018427387905", "flags": "True", "waves": "1-2j", "half": "0.5", "words": "naïve"}
    tab = stopped_with(paused_tab, "every_kind_of_element")
    for name, text in shown.items():
        expect(tab.view(name).get_by_role("gridcell")).to_have_text(text)
    expect(tab.view("nothing")).to_contain_text("No elements")


def test_markup_in_names_strings_source_and_errors_is_shown_as_text(paused_tab):
    markup = "<img src=x onerror=alert(1)>"
    tab = stopped_with(paused_tab, "markup")
    expect(tab.view(markup).get_by_role("gridcell")).to_have_text(markup)
    expect(tab.source).to_contain_text(f'tbdbg.watch("{markup}"')
    expect(tab.watch(f"`{markup}`")).to_contain_text(markup)
    tab.show("Graph")
    expect(tab.button(markup, tab.find("group", "Graph"))).to_be_visible()
    tab.press("Continue")
    expect(tab.find("region", "Notices")).to_contain_text(f"ValueError: {markup}")
    expect(tab.status).to_contain_text("failed")
    expect(tab.frame.locator("img")).to_have_count(0)
