"""A fault's tensors are written out as they were, privately, and at no cost but their own on a full disk."""

import errno
import os
import shutil
import stat
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

from tb_debugger_plugin.agent import spill as spill_module
from tb_debugger_plugin.agent.spill import Spill, Spilled
from tb_debugger_plugin.agent.values import Flaws, Value

pytestmark = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="open files are listed through /proc")

NUMBERS = np.random.default_rng(0).normal(size=(3, 700, 500)).astype("float32")
ARRAYS = {
    "plain": NUMBERS,
    "transposed": NUMBERS.transpose(0, 2, 1),
    "strided": NUMBERS.reshape(-1)[::2],
    "expanded": np.broadcast_to(NUMBERS[:1, :1], NUMBERS.shape),
    "bfloat16": NUMBERS.astype(ml_dtypes.bfloat16),
    "complex": NUMBERS.view("complex64"),
    "bool": NUMBERS > 0,
}


@pytest.fixture
def stops(tmp_path):
    (tmp_path / "stops").mkdir()
    return tmp_path / "stops"


@pytest.fixture
def spill(stops, monkeypatch):
    monkeypatch.setattr(spill_module, "IN_MEMORY_BYTES", 0)
    return Spill(lambda: stops)


def open_in(folder):
    """Return the status of each file that this process has open there."""
    links = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
    return [each.stat() for each in links if os.readlink(each).startswith(f"{folder}/")]


@pytest.mark.parametrize("name", ARRAYS)
def test_a_value_reads_as_it_was(spill, name):
    value = Value(ARRAYS[name])
    kept = spill.keep(value)
    assert isinstance(kept, Spilled) and spill.keep(kept) is kept.snapshot() is kept
    assert (kept.dtype, kept.shape, kept.nbytes) == (value.dtype, value.shape, value.nbytes)
    assert kept.equals(value) and np.array_equal(kept.element(-1).numpy(), ARRAYS[name][-1])
    assert (kept.summary(), kept.norm(), kept.flaws()) == (value.summary(), value.norm(), Flaws())


def test_the_files_are_private_and_nameless_and_go_with_their_tensors(spill, stops, monkeypatch):
    monkeypatch.setattr(spill_module, "_FILE_BYTES", NUMBERS.nbytes)
    first, second = spill.keep(Value(NUMBERS)), spill.keep(Value(ARRAYS["expanded"]))
    files = open_in(stops)
    assert sorted(each.st_size for each in files) == [NUMBERS[0, 0].nbytes, NUMBERS.nbytes]
    assert {(stat.S_IMODE(each.st_mode), each.st_nlink) for each in files} == {(0o600, 0)} and not os.listdir(stops)
    del first
    assert len(open_in(stops)) == 1
    del second
    assert not open_in(stops)


def test_a_little_is_copied_in_memory_for_as_long_as_it_lives(stops):
    spill, array = Spill(lambda: stops), np.ones(spill_module.IN_MEMORY_BYTES, "uint8")
    first, second = spill.keep(Value(array)), spill.keep(Value(array))
    array[:] = 0
    assert (type(first), type(second)) == (Value, Spilled) and first.numpy().all() and second.numpy().all()
    del first
    assert type(spill.keep(Value(array))) is Value


def test_a_folder_that_refuses_nameless_files_gives_way_to_a_disk_and_not_to_ram(spill, tmp_path, stops, monkeypatch):
    def refusing(path, flags, *rest, opener=os.open):
        if Path(path) == stops:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return opener(path, flags, *rest)

    (other := tmp_path / "other").mkdir()
    mounts = [types.SimpleNamespace(mountpoint="/", fstype="tmpfs")]
    monkeypatch.setattr(os, "open", refusing)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("TMPDIR", str(other))
    kept = spill.keep(Value(NUMBERS))
    assert len(open_in(stops)) == 1 and not open_in(other) and not os.listdir(stops)
    mounts.append(types.SimpleNamespace(mountpoint=str(other), fstype="ext4"))
    kept = Spill(lambda: stops).keep(Value(NUMBERS))
    assert len(open_in(other)) == 1 and kept.equals(Value(NUMBERS))


def test_a_disk_that_fills_up_costs_only_the_tensor_that_did_not_fit(spill, monkeypatch):
    earlier, room = spill.keep(Value(NUMBERS)), [1000]

    def filling(descriptor, data, write=os.write):
        if not room:
            raise OSError(errno.ENOSPC, "full")
        return write(descriptor, data[: room.pop()])

    with monkeypatch.context() as patches:
        patches.setattr(os, "write", filling)
        lost, needed = spill.try_keep(Value(NUMBERS + 1)), spill.keep(Value(NUMBERS + 2))
    assert lost is None and type(needed) is Value and needed.equals(Value(NUMBERS + 2))
    assert earlier.equals(Value(NUMBERS)) and spill.try_keep(Value(NUMBERS + 3)).equals(Value(NUMBERS + 3))


def test_most_of_a_disk_is_left_for_the_saved_stop(spill, stops, monkeypatch):
    monkeypatch.setattr(spill_module, "_temporary_folders", lambda may_be_in_ram: [])
    monkeypatch.setattr(spill_module, "_SHARE_OF_DISK", shutil.disk_usage(stops).free / (2.5 * NUMBERS.nbytes))
    kept = [spill.try_keep(Value(NUMBERS)) for _ in range(3)]
    assert [each is None for each in kept] == [False, False, True]
