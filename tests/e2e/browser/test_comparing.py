"""Two recorded runs in the tab."""

import re
import signal

from playwright.sync_api import expect
from support.compared_jobs import JOBS, PLANTS, edited, line_named
from support.tab import Tab, bare_page, pixel


def record(warm, name, *program):
    warm("torch", "tb-debugger", "record", "--out", f"logs/{name}", *program).finish()


def test_diff_opens_at_the_first_difference(warm, script, context):
    activation = "nn.GELU() if options.gelu else nn.ReLU()"
    for name, layer in (("before", "nn.ReLU()"), ("after", "nn.GELU()")):
        record(warm, name, script(edited(JOBS["torch"], activation, layer), name=f"{name}.py"))
    process = warm("torch", "tb-debugger", "diff", "--open", "logs/before", "logs/after")
    tab = Tab(bare_page(context), re.search(r"http://\S+/", process.wait_for("Ctrl-C"))[0])
    answer, chosen = tab.find("region", "Answer"), tab.find("region", "Chosen tensor")
    expect(answer).to_contain_text("This layer computes something else.")
    expect(tab.find("img", "Relative error by tensor and step")).to_contain_text("first difference, step 0")
    expect(tab.find("option", "act, forward")).to_have_attribute("aria-selected", "true")
    for run, name in (("A", "before"), ("B", "after")):
        source = tab.find("region", f"Source in {run}")
        expect(source).to_contain_text(f"{name}.py:{line_named(JOBS['torch'], 'act')}")
        expect(source.locator("[aria-current=location]")).to_contain_text("x = self.act(x)")
    # A GELU is never above a ReLU, so their difference has only the colours of negative numbers.
    difference = tab.find("figure", "B − A").locator("canvas")
    colours = {pixel(difference, x / 10, 0.5) for x in range(10)}
    assert len(colours) > 1 and all(green >= red for red, green, _ in colours)
    tab.find("figure", "A").locator("canvas").hover(position={"x": 1, "y": 1})
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("A [0, 0]")

    tab.find("listbox", "Compared tensors").press("ArrowUp")
    expect(chosen).to_contain_text("Step 0, forward pass, norm. It is bit-identical in both runs.")
    expect(tab.find("figure", "B − A")).to_contain_text("All 0")
    tab.find("listbox", "Compared tensors").press("ArrowRight")
    expect(chosen).to_contain_text("Step 1, forward pass, norm. The relative error is")
    tab.button("Code and setup").click()
    expect(tab.find("region", "Sources")).to_contain_text("nn.GELU()")

    process.popen.send_signal(signal.SIGINT)
    process.finish(3)


def test_recordings_under_the_log_directory_are_offered(warm, start_tensorboard, open_tab, tmp_path):
    record(warm, "before", JOBS["torch"])
    record(warm, "after", JOBS["torch"], PLANTS["detach"].option)
    tab = open_tab(start_tensorboard(debugger_port=None))
    expect(tab.find("region", "Recorded runs")).to_contain_text("steps 0 to 2")
    expect(tab.frame.get_by_text("Saved stops", exact=True)).to_be_hidden()
    tab.button("Compare runs").click()
    answer = tab.find("region", "Answer")
    expect(answer).to_contain_text("A gradient is missing in B.")
    expect(tab.find("figure", "B")).to_contain_text("This run lacks it.")
    tab.button("Swap").click()
    expect(answer).to_contain_text("A gradient is missing in A.")
    tab.find("combobox", "Run B").select_option(label="after · steps 0 to 2")
    expect(answer).to_contain_text("The runs are bit-identical.")

    (tmp_path / "logs/before/tensors-00000.safetensors").write_bytes(b"")
    tab.find("combobox", "Run B").select_option(label="before · steps 0 to 2")
    expect(tab.frame.get_by_role("alert").filter(has_text="is cut short")).to_be_visible()
    tab.button("Back").click()
    expect(tab.button("Compare runs")).to_be_visible()
