"""Example 53 is the guilty one in every program here, so any other index is a wrong one."""

import json

import numpy as np
import pytest
from support.harness import PROGRAMS
from support.many_cases import run_cases
from support.torchrun import torchrun

import tb_debugger_plugin as tbdbg

EXAMPLES = PROGRAMS / "pytorch" / "guilty_examples.py"
KNOWN = [
    "shuffling",
    "workers",
    "second_epoch_of_persistent_workers",
    "nested_subsets",
    "distributed_sampler",
    "batches_of_one",
    "batch_sampler_that_indexes_the_dataset",
    "accumulation",
    "bad_gradient",
    "bad_gradient_under_accumulation",
    "nan_in_the_data",
    "nan_in_the_labels",
    "nan_from_the_loops_own_op",
    "cast",
    "scaled_input",
    "loop_that_reverses",
    "loop_that_filters",
    "loop_that_augments",
    "loop_that_reorders_and_augments",
    "loop_that_crops_and_has_no_labels",
    "loop_that_works_in_place_and_has_no_labels",
    "loop_that_splits",
    "collate_fn_that_sorts",
    "collate_fn_that_shuffles",
    "collate_fn_that_filters",
    "collate_fn_over_an_augmenting_dataset",
    "validation_loader_beside_it",
    "program_that_dies_of_it",
    "table_ahead_of_the_batch",
    "mixed_precision",
    "compiled_model",
    "compiled_function",
    "tokens_with_time_first",
]
# Only running the pass again without some rows can tell these.
NEED_TRIALS = ["model_that_reorders_its_rows", "real_image_beside_a_gans_noise", "origin_that_has_no_rows"]
# A row is matched with its loader in the same way under either, so tracing needs only the ways to find the row.
TRACED = [
    name for name in KNOWN if not any(word in name for word in ("loop_that", "collate_fn", "sampler", "compiled"))
]
NOT_KNOWN = {
    "no_loader": "did not come from a DataLoader",
    "stream": "iterable data set",
    "workers_in_any_order": "were not seen",
    "two_loaders_joined": "several batches",
    "two_loaders_side_by_side": "several batches",
    "blank_noise_of_a_gan": "came from no DataLoader",
    "mixup": "mixes the examples",
    "mixup_under_the_same_labels": "mixes the examples",
    "numpy_that_reorders_and_augments": "joined, mixed",
    "collate_fn_that_sorts_an_augmenting_dataset": "collate_fn",
}


def reports_of(warm, path, cases, interpreter="torch-compiled", **options):
    results = run_cases(warm, path, cases, check=options, interpreter=interpreter)
    return {name: each["report"] for name, each in results.items()}


def guilty_rows_are_blank(report):
    """The saved batch is the one that the rows are counted in."""
    images = tbdbg.load(report["saved"]).batch["input"].astype(np.float32)
    return [each["row"] for each in report["examples"]] == np.flatnonzero(~(images > 1e-9).any((1, 2, 3))).tolist()


@pytest.mark.parametrize("trace_ops", [False, True], ids=["replayed", "traced"])
def test_a_fault_names_the_guilty_example_or_says_why_it_cannot(warm, trace_ops):
    known = TRACED if trace_ops else KNOWN + NEED_TRIALS
    cases = [*known, *NOT_KNOWN]
    reports = reports_of(warm, EXAMPLES, cases, trace_ops=trace_ops)
    notes = {name: each["examples_note"] for name, each in reports.items()}
    indices = {name: [each["index"] for each in report["examples"]] for name, report in reports.items()}
    assert {name: notes[name] for name in known if indices[name] != [53]} == {}
    assert {name: notes[name] for name, why in NOT_KNOWN.items() if why not in notes[name]} == {}
    assert all(set(indices[name]) == {None} for name in NOT_KNOWN)
    for name in ("accumulation", "bad_gradient_under_accumulation"):
        assert reports[name]["examples"] == [{"row": 53 % 8, "index": 53, "part": 53 // 8 % 4}]
    without_a_blank = ("nan_", "mixup", "tokens", "side_by_side", "table", "gan")
    assert [
        name for name in cases if not (any(map(name.count, without_a_blank)) or guilty_rows_are_blank(reports[name]))
    ] == []
    assert "the whole TensorDataset behind the Subset" in notes["nested_subsets"]
    batch = tbdbg.load(reports["scaled_input"]["saved"]).batch
    assert list(batch) == ["input", "labels", "loaded.0", "loaded.1"]
    assert np.array_equal(batch["input"], batch["loaded.0"] * 3) and np.array_equal(batch["labels"], batch["loaded.1"])


def test_several_examples_come_worst_first_and_bad_weights_blame_none(warm):
    expected = {"several_examples": [61, 50], "harmless_examples_beside_it": [53], "bad_code": [], "bad_optimizer": []}
    reports = reports_of(warm, EXAMPLES, expected)
    indices = {name: [each["index"] for each in report["examples"]] for name, report in reports.items()}
    assert indices == expected
    assert "look at the weights or the code" in reports["bad_code"]["examples_note"]
    assert "began in the weights" in reports["bad_optimizer"]["examples_note"]


def test_a_trainer_names_the_guilty_example(warm):
    cases = "trainers_own_collator", "trainer_that_pads", "under_lightning"
    reports = reports_of(warm, PROGRAMS / "pytorch" / "digits_trainers.py", cases, "torch-trainers")
    assert {
        name: each["examples_note"] for name, each in reports.items() if [e["index"] for e in each["examples"]] != [53]
    } == {}
    report = reports["trainer_that_pads"]
    batch = tbdbg.load(report["saved"]).batch
    assert set(batch) == {"input.input_ids", "input.labels", "loaded.input_ids", "loaded.labels"}
    assert batch["input.input_ids"][report["examples"][0]["row"], 2] == 1


def test_keras_on_torch_names_the_guilty_example_among_its_arrays(warm):
    cases = "arrays", "validation_split", "loader"
    for report in reports_of(warm, PROGRAMS / "pytorch" / "digits_keras.py", cases, "keras-torch").values():
        assert [each["index"] for each in report["examples"]] == [53], report["examples_note"]
        assert guilty_rows_are_blank(report)
        assert tbdbg.load(report["saved"]).batch["labels"].shape == (16,)


def test_only_the_rank_that_had_the_example_names_it(warm, tmp_path):
    torchrun(warm, "check", "--save", "stops", EXAMPLES, "across_ranks").finish(1)
    report = json.loads((tmp_path / "tb-debugger-report.json").read_text())
    assert [each["index"] for each in report["examples"]] == [53]
    parts = sorted(map(tbdbg.load, (tmp_path / "stops").glob("stop-*")), key=lambda each: len(each.report["examples"]))
    assert [len(each.report["examples"]) for each in parts] == [0, 1]
    assert "another rank" in parts[0].report["examples_note"] and parts[0].batch["input"].shape == (8, 1, 8, 8)
