"""What is written is what is read, and whatever has happened to a stop since is named."""

import json
import math
import os
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.saved import writing
from tb_debugger_plugin.saved.format import FORMAT, Contents, Header
from tb_debugger_plugin.saved.mounts import Abilities
from tb_debugger_plugin.saved.reading import StoredStop
from tb_debugger_plugin.schema.control import Stop
from tb_debugger_plugin.schema.messages import Launch
from tb_debugger_plugin.schema.moment import Moment
from tb_debugger_plugin.tensors.dtypes import dtype_named

DTYPES = ["uint8", "int16", "int64", "float16", "bfloat16", "float32", "float64", "complex64", "float8_e4m3fn"]
SAMPLE = {"input": np.arange(12, dtype="float32").reshape(3, 4), "labels": np.array([1, 0, 1])}


def write(folder, arrays=SAMPLE, time=1e9, step=0, **fields):
    header = Header(FORMAT, Stop(0, "pause", step, "Paused"), Launch("train.py"), time, **fields)
    with writing.drafting(folder, header) as draft:
        tensors = [draft.add(name, Moment(step), array) for name, array in arrays.items()]
        return draft.finish(Contents([], tensors))


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    dtype, size = draw(st.sampled_from([*DTYPES, "bool", "string"])), math.prod(shape)
    if dtype in ("bool", "string"):
        items = st.booleans() if dtype == "bool" else st.binary(max_size=5)
        flat = np.array(draw(st.lists(items, min_size=size, max_size=size)), dtype_named(dtype))
    else:
        count = size * dtype_named(dtype).itemsize
        flat = np.frombuffer(draw(st.binary(min_size=count, max_size=count)), dtype_named(dtype))
    return flat.reshape(shape).T if draw(st.booleans()) else flat.reshape(shape)


def bits(array):
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


@settings(max_examples=80)
@given(st.dictionaries(st.text(max_size=6) | st.just("__metadata__"), arrays(), max_size=4))
def test_any_tensors_come_back_bit_for_bit(given_arrays):
    with tempfile.TemporaryDirectory() as folder:
        tensors = tbdbg.load(write(Path(folder), given_arrays)).tensors
        assert {name: bits(each) for name, each in tensors.items()} == {
            name: bits(each) for name, each in given_arrays.items()
        }


@settings(max_examples=80)
@given(st.sampled_from(["stop.json", "contents.json", "tensors-00000.safetensors"]), st.data())
def test_a_cut_or_changed_file_is_reported_and_never_gives_other_numbers(name, data):
    with tempfile.TemporaryDirectory() as folder:
        file = write(Path(folder)) / name
        content = bytearray(file.read_bytes())
        place, is_cut = data.draw(st.integers(0, len(content) - 1)), data.draw(st.booleans())
        content[place] ^= data.draw(st.integers(1, 255))
        file.write_bytes(content[:place] if is_cut else content)
        try:
            found = dict(tbdbg.load(file.parent).tensors)
        except ValueError as error:
            assert "is damaged" in str(error) or "upgrade" in str(error)
        else:
            assert not is_cut
            assert {key: bits(each) for key, each in found.items()} == {key: bits(each) for key, each in SAMPLE.items()}


def test_a_file_that_is_cut_while_it_is_in_use_harms_no_array_and_is_reported(tmp_path, monkeypatch):
    large = np.arange(1 << 20, dtype="float32")
    stop = StoredStop(write(tmp_path, {"large": large}))
    file = stop.path / "tensors-00000.safetensors"
    arrays = [stop.read("large"), stop.mapped("large")]
    crc32 = zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda *given: os.truncate(file, 100) or crc32(*given))
    with pytest.raises(ValueError, match="large is cut short"):
        stop.read("large")
    assert all(np.array_equal(each, large) for each in arrays)


def test_safetensors_itself_reads_the_tensors(tmp_path):
    found = safetensors.numpy.load_file(write(tmp_path) / "tensors-00000.safetensors")
    assert found["input"].tolist() == SAMPLE["input"].tolist()


def test_each_kind_of_unusable_path_has_its_message(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        tbdbg.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="holds none"):
        tbdbg.load(tmp_path)
    (tmp_path / "report.json").write_text("{}")
    with pytest.raises(ValueError, match="is not a saved stop, which is a folder"):
        tbdbg.load(tmp_path / "report.json")
    stop = write(tmp_path)
    os.truncate(stop / "tensors-00000.safetensors", 20)
    with pytest.raises(ValueError, match=r"tensors-00000.safetensors is cut short: it has 20 bytes"):
        tbdbg.load(stop)
    (stop / "stop.json").write_text(json.dumps({"format": FORMAT + 1, "stop": "of another shape"}))
    with pytest.raises(ValueError, match=f"of format {FORMAT + 1}.*upgrade"):
        tbdbg.load(stop)
    (stop / "stop.json").unlink()
    with pytest.raises(ValueError, match=r"stop.json is missing"):
        tbdbg.load(stop)


def test_a_folder_gives_its_newest_stop_though_an_older_one_is_damaged(tmp_path):
    oldest, _, newest = (write(tmp_path, time=1e9 + step, step=step) for step in (1, 2, 3))
    (oldest / "stop.json").write_text("{")
    assert tbdbg.load(tmp_path).path == newest
    (newest / "stop.json").write_text("{")
    with pytest.raises(ValueError, match=f"{newest.name} is damaged"):
        tbdbg.load(tmp_path)


def test_tensors_are_read_only_when_asked_for(tmp_path):
    stop = tbdbg.load(write(tmp_path))
    shutil.rmtree(stop.path)
    assert list(stop.tensors) == ["input", "labels"] and "input" in stop.tensors
    with pytest.raises(ValueError, match="is gone"):
        stop.tensors["input"]


@pytest.mark.parametrize("renames", [True, False])
def test_a_stop_is_not_seen_until_it_is_whole(tmp_path, monkeypatch, renames):
    monkeypatch.setattr(writing, "abilities_of", lambda _: Abilities(renames, removes=True))
    header = Header(FORMAT, Stop(0, "pause", 0, "Paused"), Launch("train.py"), 1e9)
    with pytest.raises(KeyboardInterrupt), writing.drafting(tmp_path, header) as draft:
        for _ in range(2):  # The second of one name sends the first to disk.
            draft.add("input", Moment(0), SAMPLE["input"])
        assert list(tmp_path.glob("*/*.safetensors"))
        with pytest.raises(ValueError, match="holds none"):
            tbdbg.load(tmp_path)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
