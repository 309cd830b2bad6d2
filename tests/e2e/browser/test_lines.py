"""From a click on a line to its variables, and to the attention map in Live."""

import json
import re

import numpy as np
from playwright.sync_api import expect
from support.harness import PROGRAMS, eventually

# It gives the colours of the 12 × 12 cells of a canvas's first tile.
_FIRST_HEAD = """canvas => {
    const { width, height } = canvas;
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    const at = (x, y) => [...data.slice(4 * (y * width + x), 4 * (y * width + x) + 4)];
    const first = data.findIndex((byte, place) => place % 4 === 3 && byte) >> 2;
    const [left, top] = [first % width, Math.floor(first / width)];
    let side = 0;
    while (left + side < width && at(left + side, top)[3]) side++;
    const middle = (place) => Math.floor((place + 0.5) * side / 12);
    const cell = (row, column) => at(left + middle(column), top + middle(row));
    return [...Array(12).keys()].map((row) => [...Array(12).keys()].map((column) => String(cell(row, column))));
}"""


def start_gpt(board, warm, open_tab):
    path = PROGRAMS / "pytorch" / "gpt.py"
    process = warm("torch", "tb-debugger", "run", "--address", board.address, path, 1_000_000)
    tab = open_tab(board)
    tab.wait_until_paused()
    numbers = {text.strip(): number for number, text in enumerate(path.read_text().splitlines(), 1)}
    return process, tab, lambda start: next(number for text, number in numbers.items() if text.startswith(start))


def test_a_line_of_a_gpt_is_clicked_stepped_and_read_and_its_causal_attention_moves_in_live(board, warm, open_tab):
    process, tab, line_of = start_gpt(board, warm, open_tab)
    tab.source.get_by_role("list").evaluate("list => list.scrollTop = 19 * 20")
    gutter = tab.find("checkbox", f"Break on line {line_of('q = q.view')}")
    gutter.click()
    expect(gutter).to_be_checked()
    tab.press("Continue")
    expect(tab.pointed_line).to_contain_text("q = q.view")
    q = tab.find("listitem", "q", tab.find("region", "Locals"))
    expect(q).to_contain_text("f32[3,12,32]")

    tab.button("Step over").click()
    expect(tab.pointed_line).to_contain_text("v = v.view")
    expect(q).to_contain_text("f32[3,4,12,8]")
    q.click()
    viewer = tab.viewer("q")
    tab.slice(viewer, "2, 1, 5")
    expect(viewer.get_by_role("gridcell")).to_have_count(8)
    shown = [float(text) for text in viewer.get_by_role("gridcell").all_inner_texts()]
    scores = "softmax(q @ k.transpose(-2, -1) / sqrt(k.size(-1)))"
    expect(tab.watch(scores)).to_contain_text("float32 [3, 4, 12, 12]")
    tab.button(f"Open {scores} in the viewer").click()
    expect(tab.find("img", f"Heatmap of {scores}")).to_be_visible()

    tab.find("region", "Call stack").get_by_role("button", name=re.compile("^forward")).first.click()
    expect(tab.viewer(scores)).to_contain_text("no tensor or variable is named 'q'")
    tab.find("listitem", "self").click()
    expect(tab.find("listitem", "self.n_head")).to_contain_text("4")

    tab.button("Remove all breakpoints").click()
    expect(tab.find("region", "Breakpoints").get_by_role("listitem")).to_have_count(0)
    tab.show("Live")
    tab.press("Continue")
    own = json.loads(process.wait_for('"q"'))["q"][0]
    np.testing.assert_array_equal(np.float32(shown), np.float32(own[2][1][5]))
    tab.find("combobox", "Source").select_option("Attention")
    canvas = tab.find("region", "h.1.attn.attention_weights").locator("canvas")
    expect(tab.find("region", "h.1.attn.attention_weights")).to_contain_text("0 to 1")
    first = np.array(canvas.evaluate(_FIRST_HEAD))
    later = np.array(
        eventually(lambda: (now := canvas.evaluate(_FIRST_HEAD)) != first.tolist() and now, "another frame")
    )
    for head in (first, later):
        (masked,) = set(head[np.triu_indices(12, 1)])
        assert (head[np.tril_indices(12)] != masked).mean() > 0.9


def test_a_librarys_file_is_found_and_takes_a_condition_and_the_viewer_draws_attention_by_head(board, warm, open_tab):
    _, tab, _ = start_gpt(board, warm, open_tab)
    tab.button("Open another file").click()
    tab.find("searchbox", "Words in the file's path").fill("nn modules sparse")
    tab.frame.get_by_role("dialog").get_by_role("button", name="sparse.py").first.click()
    tab.source.get_by_role("listitem").filter(has_text="import torch").first.click(button="right")
    tab.choose("Conditional breakpoint…")
    tab.find("combobox", "Condition").fill("step > 5")
    tab.submit("Save")
    expect(tab.find("region", "Breakpoints").get_by_role("listitem")).to_have_text(
        re.compile(r"sparse.py:\d.*step > 5")
    )

    tab.from_menu("loss", "Continue to here")
    expect(tab.stop).to_contain_text("Reached loss")
    viewer = tab.view("h.0.attn.attention_weights")
    expect(tab.find("combobox", "Role of axis 1", viewer)).to_have_value("tiles")
    tab.find("spinbutton", "Index on axis 0", viewer).fill("2")
    expect(tab.find("group", "Statistics", viewer)).to_contain_text("Example 2:min 0 · max 1 · mean 0.08333")
    tab.from_menu("h.0.mlp.1", "Open its input beside")
    expect(tab.viewer("h.0.mlp.1.input")).to_contain_text("float32 [3, 12, 64]")
