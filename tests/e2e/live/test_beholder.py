import io
import zipfile

import av
import numpy as np
import pytest
from PIL import Image
from support.harness import PROGRAMS, Refused, eventually

from tb_debugger_plugin.tensors.packing import Packed, unpack


def picture(section):
    return unpack(Packed(**section["picture"]))


@pytest.fixture
def beholding(start_tensorboard, python):
    def start(**options):
        program = python(PROGRAMS / "plain" / "beholder_arrays.py")
        program.wait_for("started")
        board = start_tensorboard(debugger_port=None, **options)
        board.wait_for_program(lambda state: state["catalog_version"])
        return board, program

    return start


def test_it_is_found_by_a_plain_tensorboard_and_bad_arrays_get_notes(beholding):
    board, program = beholding()
    frame = board.live_frame(["ramp", "empty", "ragged", "words", "thing"])["frame"]
    assert picture(frame["sections"][0]).ravel().tolist() == [frame["step"] * n for n in range(4)]
    notes = [section["note"] for section in frame["sections"][1:]]
    for note, reason in zip(notes, ["empty", "rows differ", "strings", "not an array"], strict=True):
        assert reason in note
    assert "frame drawn" not in program.stdout
    assert board.live_frame(["frame"])["frame"]["sections"][0]["style"] == "rgb"
    assert board.value("ramp").shape == (4,)


def test_a_log_directory_that_is_a_url_works_but_for_its_files(start_tensorboard, python, tmp_path):
    env, url = {"TMPDIR": str(tmp_path)}, "nowhere://bucket/logs"
    python(PROGRAMS / "plain" / "beholder_arrays.py", f"{url}/run/", env=env).wait_for("started")
    board = start_tensorboard(logdir=url, debugger_port=None, env=env)
    board.wait_for_program(lambda state: state["catalog_version"])
    assert picture(board.live_frame(["ramp"])["frame"]["sections"][0]).size == 4
    with pytest.raises(Refused, match="this one is a URL"):
        board.post("record", settings={"tensors": ["frame"]})
    assert "is a URL" in board.get("tab/saved")["notices"][0] and not list(tmp_path.glob("nowhere*"))


def test_it_is_found_in_a_subfolder_and_writes_nothing_above_it(start_tensorboard, python, tmp_path):
    python(PROGRAMS / "plain" / "beholder_arrays.py", "logs/run/1").wait_for("started")
    board = start_tensorboard(debugger_port=None)
    board.wait_for_program(lambda state: state["catalog_version"])
    assert [each.parent.parent.parent for each in tmp_path.rglob("beholder.marker")] == [tmp_path / "logs/run/1"]


def test_change_and_variance_are_taken_over_the_frames_that_can_be_scrubbed_through(beholding):
    board, _ = beholding()
    last = board.live_frame(["ramp"], seen=3)["number"]

    def at(number, **settings):
        reply = board.post("live", viewer="scrub", at=number, settings={"tensors": ["ramp"], "fps": 0, **settings})
        return picture(reply["frame"]["sections"][0])

    values = [at(number) for number in (last - 2, last - 1, last)]
    np.testing.assert_array_equal(at(last, mode="change"), values[2] - values[1])
    np.testing.assert_allclose(at(last, mode="variance", window=3), np.var(values, axis=0), rtol=1e-5)


def record(board, frames):
    board.post("record", settings={"tensors": ["frame"], "fps": 20})
    return board.wait_for_program(lambda program: program["recording"]["frames"] >= frames)["recording"]


def decoded(data):
    with av.open(io.BytesIO(data)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def colours(image):
    """Of the left and the right half of the frame, which is in the middle of the page."""
    pixels = np.asarray(image)
    return pixels[len(pixels) // 2, [pixels.shape[1] // 2 - 100, pixels.shape[1] // 2 + 100]]


def test_a_recording_is_one_file_whatever_changes_and_earlier_ones_keep_their_links(beholding, tmp_path):
    board, _ = beholding()
    record(board, 5)
    (tmp_path / "taller").touch()
    eventually(lambda: board.live_frame(["frame"])["frame"]["sections"][0]["shape"] == [48, 64, 3])
    board.post("record", settings={"tensors": ["frame", "ramp", "empty"], "fps": 20})
    seen = board.live_frame(["frame", "ramp", "empty"])["number"]
    board.live_frame(["frame"], seen=seen)
    board.post("record", settings=None)
    recording = board.state()["program"]["recording"]
    (name,) = recording["files"]
    frames = decoded(board.request("tab/recording", file=name))
    assert len(frames) == recording["frames"] and not recording["running"] and not recording["notes"]
    shown = board.post("live", viewer="check", at=1, settings={"tensors": ["frame"], "fps": 0})["frame"]
    np.testing.assert_allclose(colours(frames[0]), [[255, 0, 0], [0, 0, shown["step"] * 8 % 256]], atol=6)
    with pytest.raises(Refused, match="no recording"):
        board.request("tab/recording", file="../beholder.address")

    assert record(board, 1)["files"][:-1] == [name]
    assert len(decoded(board.request("tab/recording", file=name))) == len(frames)
    with pytest.raises(Refused, match="needs 1 to 64 sections"):
        board.post("record", settings={"tensors": []})


def test_an_interrupted_recording_still_plays(beholding, tmp_path):
    board, _ = beholding()
    (name,) = record(board, 6)["files"]
    board.process.kill()
    assert len(decoded((tmp_path / "logs/plugins/debugger/recordings" / name).read_bytes())) >= 4


def test_without_pyav_the_frames_are_png_files(beholding):
    board, _ = beholding(hide=["av"])
    recording = record(board, 2)
    assert "video extra is missing" in recording["notes"][0]
    (name,) = recording["files"]
    board.post("record", settings=None)
    archive = zipfile.ZipFile(io.BytesIO(board.request("tab/recording", file=name)))
    assert colours(Image.open(archive.open("000001.png")))[0].tolist() == [255, 0, 0]


def test_an_unwritable_log_directory_disables_only_recording(beholding, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/plugins").write_text("a file where the folder should be, which stops root too")
    board, _ = beholding()
    with pytest.raises(Refused, match=r"Cannot record to .*Not a directory"):
        record(board, 1)
    assert board.live_frame(["ramp"])["frame"]


def test_a_full_disk_ends_the_recording_with_its_reason_and_live_goes_on(beholding):
    resource = pytest.importorskip("resource")
    board, _ = beholding()
    resource.prlimit(board.process.popen.pid, resource.RLIMIT_FSIZE, (3000, 3000))
    board.post("record", settings={"tensors": ["frame"], "fps": 20})
    recording = board.wait_for_program(lambda program: not program["recording"]["running"])["recording"]
    assert "File too large" in recording["error"]
    assert board.live_frame(["ramp"])["frame"]


def test_an_old_script_with_the_hook_and_the_gradient_helper_works(start_tensorboard, warm):
    board = start_tensorboard(debugger_port=None)
    warm("tensorflow", PROGRAMS / "tensorflow" / "beholder_hook.py")
    eventually(lambda: board.state()["program"])
    frame = board.live_frame(["weight"])["frame"]
    assert picture(frame["sections"][0]).ravel().tolist() == [-frame["step"], 1 - frame["step"]]
