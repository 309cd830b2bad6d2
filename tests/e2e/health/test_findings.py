"""Health under `check`: each silent bug is found with its line, and its harmless look-alikes are not."""

import json

import pytest
from support.harness import PROGRAMS, two_ranks_meeting

TORCH = PROGRAMS / "pytorch" / "health_convnet.py"
TENSORFLOW = PROGRAMS / "tensorflow" / "health_convnet.py"
# Each bug has its rule, and the mark of its line.
TORCH_BUGS = {
    "dead_after_pooling": ("dead-relu", "# conv"),
    "dead_behind_a_shared_module": ("dead-relu", "# conv"),
    "dead_with_one_example": ("dead-relu", "# conv"),
    "dying_later": ("dead-relu", "# conv"),
    "never_zeroed": ("stale-gradients", "# update"),
    "never_zeroed_while_accumulating": ("stale-gradients", "# update"),
    "softmax": ("double-softmax", "# loss"),
    "softmax_and_a_loss_module": ("double-softmax", "# loss"),
    "sigmoid": ("double-softmax", ""),
    "eval_from_the_start": ("eval-mode", "# update"),
    "eval_for_a_while": ("eval-mode", "# update"),
    "left_out": ("never-changes", "# made"),
}
TORCH_HARMLESS = [
    "accumulation",
    "zeroed_in_place",
    "log_softmax",
    "log_of_softmax",
    "frozen_batch_norm",
    "eval_without_modes",
    "one_example_at_a_time",
    "revived",
    "a_head_that_starts_late",
    "warm_up",
]
TENSORFLOW_BUGS = {
    "dead_after_pooling": ("dead-relu", "# conv"),
    "softmax": ("double-softmax", "# loss"),
    "from_logits": ("double-softmax", "# criterion"),
    "no_training_flag": ("eval-mode", "# call"),
    "probabilities_as_such": (None, ""),
}


@pytest.mark.parametrize("bug", TORCH_BUGS)
def test_a_silent_bug_in_pytorch_is_found_with_its_line(checked, bug):
    rule, line = TORCH_BUGS[bug]
    run = checked("torch", TORCH, bug)
    assert run.findings[rule]["source"].endswith(line)
    assert f"finding {rule}" in run.text
    if rule == "dead-relu":
        assert run.findings[rule]["layer"] == "conv"


@pytest.mark.parametrize("case", TORCH_HARMLESS)
def test_what_only_looks_like_a_bug_is_no_finding(checked, case):
    assert checked("torch", TORCH, case, flags=["--strict"]).findings == {}


@pytest.mark.parametrize("way", ["eager", "graph"])
@pytest.mark.parametrize("bug", TENSORFLOW_BUGS)
def test_a_silent_bug_in_tensorflow_is_found_with_its_line(checked, bug, way):
    rule, line = TENSORFLOW_BUGS[bug]
    findings = checked("tensorflow", TENSORFLOW, bug, way).findings
    assert list(findings) == {None: [], "dead-relu": [rule, "never-changes"]}.get(rule, [rule])
    assert not rule or findings[rule]["source"].endswith(line)


def test_a_large_layer_in_a_graph_is_sampled_by_its_first_rows(checked):
    assert (
        checked("tensorflow", PROGRAMS / "keras" / "health_wide_layer.py")
        .findings["dead-relu"]["layer"]
        .endswith("wide")
    )


def test_sampling_leaves_compiled_code_compiled_and_still_sees_the_loop(checked, warm):
    plain = warm("torch-compiled", TORCH, "never_zeroed_and_compiled")
    run = checked("torch-compiled", TORCH, "never_zeroed_and_compiled")
    assert run.printed == plain.finish() and list(run.findings) == ["stale-gradients"]


def test_many_weights_with_one_cause_are_one_finding(checked):
    [finding] = checked("torch", TORCH, "five_spare_layers").all_findings
    assert finding["rule"] == "no-gradient" and "never called" in finding["text"]
    assert finding["text"].startswith("spare.0.weight, spare.0.bias and 8 more")


def test_a_finding_that_no_longer_holds_leaves_the_tab_and_its_layer_shows_its_zeros(board, debug):
    program = debug("torch", TORCH, flags=["--break-on", "nonfinite"], arguments=["dead_until_a_breakpoint"])
    board.next_stop()
    board.go("continue")
    health = board.get("tab/health")
    assert [each["rule"] for each in health["findings"]] == ["dead_relu"]
    assert (health["rows"][0]["layer"], health["rows"][0]["zeros"][-1]) == ("conv", 1)
    board.command("continue")
    program.finish()
    assert board.wait_for_status("ended")["finding_count"] == 0
    assert "dead-relu no longer holds for conv" in program.stderr


@pytest.mark.parametrize(
    ("seeding", "averaging", "why"),
    [
        ("same_seed", "ddp", None),
        ("same_seed", "ddp_bypassed", "not averaged"),
        ("own_seed", "by_hand", "began with other weights"),
        ("own_seed", "none", None),  # Each rank has a model of its own.
    ],
)
def test_replicated_weights_that_drift_apart_are_found(warm, tmp_path, seeding, averaging, why):
    meeting = two_ranks_meeting()
    command = (
        "tb-debugger",
        "check",
        "--findings",
        "found.json",
        PROGRAMS / "pytorch" / "health_ranks.py",
        seeding,
        averaging,
    )
    for each in [warm("torch", *command, env={**meeting, "RANK": rank}) for rank in "01"]:
        each.finish()
    findings = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert [(each["rule"], why in each["text"]) for each in findings] == ([("ranks-differ", True)] if why else [])
