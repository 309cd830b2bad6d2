"""A TensorBoard lists the saved stops beneath its log directory, and serves each like a paused program."""

import io
import os
import re
import shutil
import signal

import ml_dtypes
import msgspec
import numpy as np
import pytest
from support.harness import BIN, PROGRAMS, Client, Refused
from support.written_stops import FILE, SOURCE, STEP, cut, make_newer, write_stop

from tb_debugger_plugin.tensors.packing import Packed, unpack


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def plain(start_tensorboard):
    return start_tensorboard(debugger_port=None)


def test_stops_are_listed_as_they_come_and_dropped_as_they_go(plain, logs, tmp_path):
    assert not plain.is_tab_active()
    first = write_stop(logs / "a" / "b")
    (logs / "a" / "loop").symlink_to(logs)
    (logs / "linked").symlink_to(write_stop(tmp_path / "outside").parent)
    renamed = write_stop(logs).rename(logs / os.fsdecode(b"mine \xff"))
    write_stop(logs.joinpath(*"12345678"))
    write_stop(logs / ".hidden")
    rows = list(plain.saved_stops(3).values())
    assert [row["place"].partition("stop-")[0] for row in rows] == [r"mine \udcff", "linked/", "a/b/"]
    assert (rows[2]["text"], rows[2]["step"], rows[2]["line"]["line"]) == ("NaN born in log", STEP, 2)
    assert plain.is_tab_active() and plain.state()["program"] is None
    plain.program = rows[0]["id"]
    assert plain.value("input").sum() == 15
    shutil.rmtree(renamed)
    assert first in plain.saved_stops(2)
    assert plain.state()["program"] is None
    with pytest.raises(Refused, match="may have been removed"):
        plain.tensors()


def test_a_stop_gives_its_values_and_sources_and_refuses_every_change(plain, logs, tmp_path):
    secret = tmp_path / "secret.py"
    secret.write_text("password\nhunter2")
    values = {"input": np.arange(6).reshape(2, 3), "half": np.array([1.5, np.nan], ml_dtypes.bfloat16)}
    path = write_stop(logs, {**values, "words": np.array([b"a", b"bc"], object)}, file=str(secret))
    plain.program = plain.saved_stops(1)[path]["id"]
    program = plain.state()["program"]
    assert (program["status"], program["step"], program["stop"]["saved"]) == ("saved", STEP, str(path))
    assert plain.value("input", "[1]").tolist() == [3, 4, 5] and plain.value("words").tolist() == [b"a", b"bc"]
    assert plain.query("half", {"type": "statistics"}).summary.nan == 1
    assert (plain.watch("input.sum() + half[0] + step"), plain.watch("prev(input)")) == (
        "23.5",
        "this saved stop has no earlier value of input",
    )
    download = plain.request("tab/download", sample=plain.history("input")[0]["id"], format="npy")
    np.testing.assert_array_equal(np.load(io.BytesIO(download)), values["input"])
    assert plain.get("tab/source", file=FILE)["lines"] == SOURCE
    with pytest.raises(Refused, match="sent no file"):
        plain.get("tab/source", file=secret)
    about = plain.get("tab/about")
    assert (about["command"], about["versions"]) == ("python train.py --name 'a b'", {"torch": "9.1"})
    assert about["recent"][-1] == {"step": 6, "loss": 0.5, "gradient_norm": 9, "learning_rate": 0.01}
    for change in (
        lambda: plain.command("continue"),
        lambda: plain.command("detach"),
        lambda: plain.break_at("input"),
        lambda: plain.assign("input", "", "0"),
        lambda: plain.post("save", stop=program["stop"]["id"]),
        lambda: plain.post("stop_on_exceptions", on=True),
        lambda: plain.post("record", settings={"tensors": ["input"]}),
    ):
        with pytest.raises(Refused, match=r"400.*saved stop, which can only be read"):
            change()
    with pytest.raises(Refused, match="left behind"):
        plain.post("quit")


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_each_kind_of_damage_is_named_and_a_stop_that_is_mended_opens(plain, logs):
    tensors = "tensors-00000.safetensors"
    evident = {
        "upgrade tb_debugger_plugin": make_newer,
        "stop.json cannot be read": lambda stop: cut(stop / "stop.json"),
        "stop.json is missing": lambda stop: (stop / "stop.json").unlink(),
        "contents.json is missing": lambda stop: (stop / "contents.json").unlink(),
        f"{tensors} is missing": lambda stop: (stop / tensors).unlink(),
        f"{tensors} is cut short": lambda stop: cut(stop / tensors),
    }
    paths = {message: write_stop(logs.with_name("staged")) for message in [*evident, "contents", "bit"]}
    whole = (paths[f"{tensors} is cut short"] / tensors).read_bytes()
    for message, damage in evident.items():
        damage(paths[message])
    cut(paths["contents"] / "contents.json")
    flip_last_byte(paths["bit"] / tensors)
    logs.with_name("staged").rename(logs)
    rows = {message: plain.saved_stops(len(paths))[logs / path.name] for message, path in paths.items()}
    assert [message for message in evident if message not in rows[message]["problem"]] == []
    assert [row["can_open"] for row in rows.values()] == [False] * 3 + [True] * 5

    plain.program = rows["contents"]["id"]
    program = plain.state()["program"]
    assert program["stop"]["origin"]["cause"] == "A negative number." and "is cut short" in program["notices"][0]
    assert "is cut short" in plain.saved_stops(len(paths))[logs / paths["contents"].name]["problem"]
    plain.program = rows["bit"]["id"]
    with pytest.raises(Refused, match="input does not match its checksum"):
        plain.value("input")
    plain.program = rows[f"{tensors} is cut short"]["id"]
    assert plain.state()["program"]["notices"]
    (logs / paths[f"{tensors} is cut short"].name / tensors).write_bytes(whole)
    plain.wait_for_program(lambda program: not program["notices"])
    assert plain.value("input").sum() == 15


def process_figure(board, file, name):
    with open(f"/proc/{board.process.popen.pid}/{file}") as figures:
        return int(re.search(rf"{name}:\s+(\d+)", figures.read())[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="it reads Linux's counts for a process")
def test_a_large_tensor_is_not_read_until_it_is_looked_at_and_never_held(plain, logs):
    large = np.arange(20 << 20, dtype="int32").reshape(-1, 1024)
    path, spoiled = (write_stop(logs, {"input": large}) for _ in range(2))
    with (spoiled / "tensors-00000.safetensors").open("r+b") as file:
        file.seek(large.nbytes // 2)
        file.write(b"spoiled")
    rows = plain.saved_stops(2)
    read, peak = process_figure(plain, "io", "rchar"), process_figure(plain, "status", "VmHWM")
    plain.program = rows[path]["id"]
    assert plain.history("input")[0]["shape"] == list(large.shape)
    assert process_figure(plain, "io", "rchar") - read < large.nbytes / 8
    np.testing.assert_array_equal(plain.value("input", "[-1]"), large[-1])
    assert plain.watch("input[7, 3]") == str(large[7, 3])
    assert (process_figure(plain, "status", "VmHWM") - peak) * 1024 < large.nbytes / 2
    cut(path / "tensors-00000.safetensors")
    np.testing.assert_array_equal(plain.value("input", "[-2]"), large[-2])
    plain.program = rows[spoiled]["id"]
    with pytest.raises(Refused, match="input does not match its checksum"):
        plain.value("input", "[0]")


def test_saved_stops_take_neither_the_place_nor_the_memory_of_a_program(start_tensorboard, launch, logs):
    board = start_tensorboard("--debugger_memory_mb=1")
    launch(board, PROGRAMS / "plain" / "three_watched_steps.py")
    board.next_stop()
    board.break_at("x")
    board.go()
    many = {f"t{number}": np.full(2, number) for number in range(300)}
    for number in range(10):
        write_stop(logs, many, job="job", rank=number % 2, ranks=2)
    rows, saved = board.saved_stops(10).values(), Client(board.url)
    assert len({row["group"] for row in rows}) == 5
    for row in [*rows, *rows]:
        saved.program = row["id"]
        assert saved.value("t299").tolist() == [299, 299]
    state = board.state()
    assert ([row["status"] for row in state["programs"]], state["program"]["status"]) == (["paused"], "paused")
    assert board.value("x").shape == (3,) and state["dropped_values"] == 0


def test_an_example_is_read_along_its_own_axis_and_a_bad_row_is_refused(plain, logs):
    tokens = np.arange(120).reshape(40, 3)
    digits = np.random.default_rng(0).random((2, 784), "float32")
    batches = [
        ({"input": tokens, "labels": np.array([7, 8, 9])}, (2, 5), 1),
        ({"input": digits}, (1,), 0),
        ({"input": np.array([b"fine", b"<b>odd</b>"], object)}, (1,), 0),
    ]
    paths = [write_stop(logs, *each) for each in batches]

    def example(number, position=0):
        plain.program = plain.saved_stops(3)[paths[number]]["id"]
        return plain.post("example", stop=plain.state()["program"]["stop"]["id"], position=position)

    shown = example(0)
    assert (shown["slicing"], shown["label"], shown["picture"]) == ("[:, 2]", "9", None)
    assert shown["values"] == [str(each) for each in tokens[:16, 2]]
    assert example(0, 1)["unavailable"] == "input has no such row"
    with pytest.raises(Refused, match="no example number 2"):
        example(0, 2)
    planes = unpack(msgspec.convert(example(1)["picture"]["planes"], Packed))
    np.testing.assert_array_equal(planes, digits[1].reshape(1, 28, 28))
    assert example(2)["values"] == ["'<b>odd</b>'"]


def test_open_shows_that_very_stop_with_the_other_ranks_parts_until_ctrl_c(spawn, logs):
    older = write_stop(logs, text="the older one", job="j", rank=1, ranks=2)
    other_rank = write_stop(logs, job="j", rank=0, ranks=2)
    write_stop(logs)
    process = spawn(BIN / "tb-debugger", "open", older)
    board = Client(re.search(r"(http://\S+/)#debugger", process.wait_for("#debugger"))[1])
    assert board.wait_for_status("saved")["stop"]["text"] == "the older one" and board.is_tab_active()
    rows = board.saved_stops(3)
    assert rows[older]["group"] == rows[other_rank]["group"]
    process.popen.send_signal(signal.SIGINT)
    process.finish(0)
    with pytest.raises(OSError):
        board.state()
