"""The morning after: saved stops, the guilty example and exceptions in the tab."""

import re
import shutil
import signal

import numpy as np
import pytest
from playwright.sync_api import expect
from support.overnight_jobs import DIGITS, GUILTY, write_digits
from support.written_stops import cut, make_newer, write_stop

_CELLS = """(canvas, side) => Array.from({ length: side * side }, (_, at) => {
    const [x, y] = [at % side, Math.floor(at / side)].map((place) => ((place + 0.5) * canvas.width) / side);
    return [...canvas.getContext("2d").getImageData(x, y, 1, 1).data];
})"""
MARKUP = '<img src="x" onerror="throw new Error(`markup ran`)">'


def cells_of(figure, side):
    """The RGB at the middle of each of the picture's own pixels."""
    canvas = figure.locator("canvas")
    expect(canvas).to_be_visible()
    return np.reshape(canvas.evaluate(_CELLS, side), (side, side, 4))[..., :3]


def test_a_killed_job_leaves_a_stop_that_shows_its_line_and_its_digit_in_one_click(
    warm, script, start_tensorboard, open_tab, tmp_path
):
    images, labels = write_digits(tmp_path)
    source = script(DIGITS.read_text())
    job = warm("torch", "tb-debugger", "check", "--on-fault", "skip", "--save", tmp_path / "logs/night", source, "wait")
    job.wait_for("the epoch is over")
    job.popen.send_signal(signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    source.unlink()

    # This TensorBoard cannot import TensorFlow, Keras or PyTorch, as none that the harness starts can.
    tab = open_tab(start_tensorboard(debugger_port=None))
    tab.find("list", "Saved stops").get_by_role("button", name="NaN born in sqrt").click()
    expect(tab.pointed_line).to_contain_text("brightened = images.sqrt()")
    example = tab.find("figure", "Guilty example")
    expect(example).to_contain_text(re.compile(rf"Example {GUILTY}row \d+label {labels[GUILTY]}$"))
    digit = images[GUILTY].copy()
    digit[0, 7] = -1
    grey = (digit + 1) / (digit.max() + 1) * 255
    np.testing.assert_allclose(cells_of(example, 8), np.stack([grey] * 3, axis=-1), atol=0.51)

    row = int(re.search(r"row (\d+)", example.inner_text())[1])
    example.get_by_role("button", name="in the viewer").click()
    expect(tab.find("textbox", "Slice", tab.viewer("input"))).to_have_value(f"[{row}]")
    expect(tab.watch(f"input[{row}].sum() * 16")).to_have_text(str(int(digit.sum())))
    expect(tab.find("group", "Run control")).to_have_count(0)
    expect(tab.frame.get_by_role("checkbox")).to_have_count(0)
    expect(tab.button("Set value")).to_be_disabled()
    tab.show("Graph")
    expect(tab.frame.get_by_role("tabpanel")).to_contain_text("encoder")
    tab.show("About")
    expect(tab.find("region", "About this stop")).to_contain_text(re.compile(r"python 3\..*torch \d"))


def test_the_list_follows_the_disk_and_a_stop_opens_with_its_ranks_and_examples(start_tensorboard, open_tab, tmp_path):
    logs = tmp_path / "logs"
    make_newer(write_stop(logs / "newer"))
    tab = open_tab(start_tensorboard(debugger_port=None))
    stops = tab.find("list", "Saved stops")
    expect(stops).to_contain_text("upgrade tb_debugger_plugin")
    expect(stops.get_by_role("button")).to_be_disabled()

    photos = np.random.default_rng(0).integers(1, 255, (4, 6, 6, 3)).astype("float32")
    photos[:, 0, 0], photos[:, 5, 5], photos[3, 2, 4, 1] = 0, 255, np.nan
    batch = {"input": (photos - 120) / 60, "labels": np.eye(10, dtype="float32")[[5, 6, 7, 8]]}
    job = {"job": "j", "ranks": 2}
    write_stop(logs / "job", batch, (1, 3), text=MARKUP, rank=1, **job)
    write_stop(logs / "job", {"input": np.array([[1.5, np.inf, 3]])}, (0,), received=True, rank=0, **job)
    expect(stops).to_contain_text("rank 1, all 2 ranks saved")
    stops.get_by_role("button", name=MARKUP).click()
    expect(tab.stop).to_contain_text(MARKUP)
    example = tab.find("figure", "Guilty example")
    expect(example).to_contain_text("Example 101row 1label 6 (one-hot)")
    np.testing.assert_array_equal(cells_of(example, 6), photos[1])
    tab.button("Next example").click()
    expect(example).to_contain_text("Example 103row 3label 8 (one-hot)1 NaN")
    assert np.argwhere((cells_of(example, 6) != photos[3]).any(-1)).tolist() == [[2, 4]]
    tab.show("About")
    expect(tab.find("table", "Recent updates").get_by_role("row").nth(1).get_by_role("cell")).to_have_text(
        ["6", "0.5", "9", "0.01"]
    )
    tab.button("Rank 0: saved").click()
    expect(example).to_contain_text("1.5+Inf3")
    tab.page.reload()
    expect(example).to_contain_text("Example 100")

    shutil.rmtree(logs / "job")
    expect(tab.frame.get_by_role("alert")).to_contain_text("has been removed")
    cut(write_stop(logs / "cut") / "tensors-00000.safetensors")
    expect(stops).to_contain_text("is cut short")
    stops.get_by_role("button", name="NaN born in log").click()
    expect(tab.pointed_line).to_contain_text("# origin")
    expect(tab.find("region", "Notices")).to_contain_text("is cut short")


@pytest.fixture
def digits_job(board, warm, tmp_path):
    write_digits(tmp_path)
    command = "tb-debugger", "run", "--address", board.address, "--no-wait"
    return lambda flags, case: warm("torch", *command, *flags, DIGITS, case)


def test_a_skipped_fault_has_a_card_and_its_saved_stop_takes_the_tab_only_when_asked(digits_job, board, tab):
    digits_job(["--on-fault=skip", "--save", board.logdir], "wait").wait_for("the epoch is over")
    expect(tab.stop).to_contain_text("update skipped")
    expect(tab.find("figure", "Guilty example").locator("canvas")).to_be_visible()
    expect(tab.button("1 saved stop")).to_be_visible()
    expect(tab.status).to_contain_text("running")
    expect(tab.button("Skip update")).to_have_count(0)
    tab.button("Open the saved stop").click()
    expect(tab.status).to_contain_text("saved stop")
    tab.find("combobox", "Program").select_option("1")
    expect(tab.status).to_contain_text("running")


def test_an_exception_shows_what_went_in_and_with_the_switch_the_next_run_stops_there(digits_job, board, tab):
    digits_job([], "wrong_shape").finish(1)
    expect(tab.status).to_contain_text("failed · step 3")
    expect(tab.stop).to_contain_text("RuntimeError in fc")
    expect(tab.stop).to_contain_text("mat1 and mat2 shapes cannot be multiplied (5x800 and 512x10)")
    expect(tab.find("list", "What went in")).to_contain_text("self.weightfloat32 [10, 512]")
    expect(tab.stop).not_to_contain_text(re.compile("NaN|update"))
    expect(tab.pointed_line).to_contain_text("self.fc(features.flatten(1))")
    expect(tab.find("region", "Locals")).to_have_count(0)
    expect(tab.find("treeitem", "input")).to_contain_text("[5,1,10,10]")
    expect(tab.find("tree", "Tensors")).not_to_contain_text("[32")
    tab.find("group", "Calls").get_by_role("button", name="train overnight_digits.py").click()
    expect(tab.pointed_line).to_contain_text("cross_entropy")
    tab.button("Full traceback").click()
    expect(tab.find("dialog", "Traceback")).to_contain_text(re.compile(r"most recent call last.*512x10", re.S))
    tab.button("Close").click()

    switch = tab.find("checkbox", "Stop on exceptions")
    switch.click()
    board.wait_for_program(lambda program: program["on_exception"])
    job = digits_job([], "wrong_shape")
    tab.wait_until_paused(3)
    expect(switch).to_be_checked()
    tab.find("group", "Calls").get_by_role("button", name="train overnight_digits.py").click()
    expect(tab.find("listitem", "labels", tab.find("region", "Locals"))).to_be_visible()
    tab.button("Save this stop").click()
    expect(tab.find("status", "Saving")).to_contain_text(f"Saved in {board.logdir}/plugins/debugger/stops/stop-")
    tab.button("Let it exit").click()
    job.finish(1)
    tab.button("Open the saved stop").click()
    expect(tab.status).to_contain_text("saved stop · step 3")
    tab.button("features", tab.stop).click()
    expect(tab.frame.get_by_role("tabpanel")).to_contain_text("float32 [5, 8, 10, 10]")
