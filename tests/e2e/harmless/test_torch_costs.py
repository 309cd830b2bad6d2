"""A fault in PyTorch takes little more memory than a healthy step, and work that grows only as the step does."""

import json
import os
from importlib.metadata import version

import numpy as np
import pytest
from support.harness import PROGRAMS
from support.many_cases import run_cases

import tb_debugger_plugin as tbdbg

MEMORY = PROGRAMS / "pytorch" / "fault_memory.py"
WRITTEN_OUT = PROGRAMS / "pytorch" / "written_out.py"
GROWING = PROGRAMS / "pytorch" / "growing_steps.py"


def check(warm, job, fault, *flags):
    """Return the peak memory over the healthy steps', and the report."""
    kinds = "spike" if fault == "spike" else "nonfinite,exception"
    program = warm("torch", "tb-debugger", "check", "--break-on", kinds, *flags, MEMORY, job, fault)
    return float(program.finish(3).split()[-1]), program.stderr


def test_a_saved_stop_has_every_layer_and_takes_little_memory(warm, tmp_path):
    ratio, report = check(warm, "activations", "backward", "--save", "stops")
    stop = tbdbg.load(tmp_path / "stops")
    assert ratio <= 1.5 and "born in sqrt" in report and "row 3 " in report
    assert os.listdir(tmp_path / "stops") == [stop.path.name]
    tensors = stop.tensors
    assert {f"body.{layer}{suffix}" for layer in range(24) for suffix in ("", ".grad")} <= set(tensors)
    assert np.array_equal(tensors["body.23"], np.maximum(tensors["body.22"], 0))
    assert np.array_equal(tensors["body.22.grad"], tensors["body.23.grad"] * (tensors["body.22"] > 0))
    assert np.argwhere(stop.batch["input"] == 0).tolist() == [[3, 0, 0]]


@pytest.mark.parametrize(("job", "fault"), [("activations", "exception"), ("weights", "spike")])
def test_a_replay_adds_no_second_graph_and_no_second_set_of_gradients(warm, job, fault):
    ratio, report = check(warm, job, fault, "--save", "stops")
    assert ratio <= 1.3 and "row 3 " in report


def test_a_tab_reads_what_was_written_out(board, warm):
    flags = "--address", board.address, "--no-wait", "--break-on=nonfinite"
    program = warm("torch", "tb-debugger", "run", *flags, MEMORY, "logits", "overflow")
    assert board.next_stop()["origin"]["chain"][0]["op"] == "mul"
    logits = board.value("body", "3, 0, :8")
    assert (np.abs(logits) > 1e15).all() and np.array_equal(board.value("origin.input0", "3, 0, :8"), logits)
    board.command("continue")
    assert float(program.finish().split()[-1]) <= 1.5


def test_a_full_disk_odd_layouts_and_transforms_cost_no_stop(warm):
    cases = (
        "on_a_disk_with_room_for_little",
        "with_a_sparse_gradient_and_a_permuted_batch",
        "raising_inside_a_transform",
    )
    results = list(run_cases(warm, WRITTEN_OUT, cases, check={}, interpreter="torch").values())
    full, odd, raised = (tbdbg.load(each["report"]["saved"]) for each in results)
    contents = [json.loads((each.path / "contents.json").read_text()) for each in (full, odd)]
    assert {"0.weight", "2.weight.grad", "input", "output", "origin.output"} <= set(full.tensors)
    assert len({"0", "1", "0.grad", "1.grad"} & set(full.tensors)) == 1
    assert contents[0]["notices"][-1] == "The 3 largest of the step's tensors were not saved: the disk is too full."
    assert odd.batch["input"].tolist() == results[1]["noted"]["images"] and "[192, 1, 24, 3]" in str(contents[1])
    assert np.isnan(odd.tensors["1.weight.grad"]).any(1).nonzero()[0].tolist() == [1, 2]
    assert raised.tensors["0"].shape == (4, 64)
    if not version("torch").startswith("2.7."):  # There a replay cannot run `torch.func.grad` at all.
        assert [each["row"] for each in raised.report["examples"]] == [2]


def test_each_further_layer_call_loss_or_pass_costs_the_same(warm):
    counts = warm("torch", GROWING, "residual", "unrolled", "penalties", "accumulated").result()
    growth = {name: (large - middle) / (middle - small) for name, (small, middle, large) in counts.items()}
    assert growth == pytest.approx(dict.fromkeys(counts, 1), abs=0.03)
