"""Each finding on a script that has the fault, and none on its healthy twin."""

import time

import pytest
from support.harness import PROGRAMS, ROOT, eventually

TORCH = PROGRAMS / "pytorch" / "health_mlp.py"
TENSORFLOW = PROGRAMS / "tensorflow" / "health_mlp.py"
WAYS = ["torch", "eager", "graph"]
# Each rule has the start of its tensor's name, the mark of its line, and the ways in which it can go wrong.
FAULTS = {
    "dead_relu": ("first", "# first", WAYS),
    "saturated": ("first", "# first", WAYS),
    "vanishing_gradient": ("", "", WAYS),
    "exploding_gradient": ("", "", WAYS),
    "no_gradient": ("first", "# first", WAYS),
    "never_changes": ("first", "# first", WAYS),
    "broadcast_loss": ("loss", "# loss", WAYS),
    "growing_graph": ("step.start", "# backward", ["torch"]),
    "retracing": ("step.start", "# call", ["graph"]),
}
CASES = [(way, rule) for rule, (*_, ways) in FAULTS.items() for way in ways]


def health_of(board, program):
    """Keeps the Health view open until the program ends."""

    def is_over():
        board.get("tab/health")
        time.sleep(0.2)  # The view stays open for seconds after a request, and its reply is costly.
        return board.state()["program"]["status"] != "running"

    board.next_stop()
    board.get("tab/health")
    board.command("continue")
    eventually(is_over)
    program.finish()
    assert "debugger failed" not in program.stderr
    return board.get("tab/health")


def run(board, debug, way, case):
    if way == "torch":
        return health_of(board, debug("torch", TORCH, arguments=[case]))
    return health_of(board, debug("tensorflow", TENSORFLOW, arguments=[case, way]))


@pytest.mark.parametrize(("way", "rule"), CASES)
def test_a_fault_is_found_with_its_layer_and_line_and_can_become_a_breakpoint(board, debug, way, rule):
    tensor, comment, _ = FAULTS[rule]
    findings = run(board, debug, way, rule)["findings"]
    finding = next(each for each in findings if each["rule"] == rule)
    assert finding["tensor"].startswith(tensor)
    assert board.source_line([finding["line"]]).endswith(comment)
    board.post("edit_breakpoints", add=[finding["breakpoint"]])
    assert board.get("tab/breakpoints")["breakpoints"] == [finding["breakpoint"]]


@pytest.mark.parametrize("way", WAYS)
def test_the_healthy_twin_raises_nothing_and_its_measures_are_plausible(board, debug, way):
    health = run(board, debug, way, "healthy")
    assert health["findings"] == []
    assert health["steps"][:4] == [0, 1, 2, 3]
    first = health["rows"][0]
    assert first["layer"] == "first"
    assert 0.2 < first["activation_scale"][1] < 2 and first["gradient_norm"][1] > 0
    assert 1e-5 < first["update_ratio"][1] < 1e-3
    assert first["zeros"][1] == pytest.approx(0.5, abs=0.15)


def test_traces_that_take_turns_are_not_retracing(board, debug):
    assert run(board, debug, "graph", "traces_in_turn")["findings"] == []


def test_the_gradient_that_piles_up_on_a_forgotten_weight_does_not_make_the_others_vanish(board, debug):
    rules = {each["rule"] for each in run(board, debug, "torch", "piled_up_on_a_forgotten_weight")["findings"]}
    assert "never_changes" in rules and "vanishing_gradient" not in rules


@pytest.mark.parametrize("way", WAYS)
def test_frozen_layers_raise_nothing(board, debug, way):
    assert run(board, debug, way, "frozen")["findings"] == []


@pytest.mark.parametrize(("framework", "demo"), [("torch", "torch_digits.py"), ("tensorflow", "keras_digits.py")])
def test_the_demos_without_their_bugs_raise_nothing(board, warm, framework, demo):
    command = "tb-debugger", "run", "--address", board.address, ROOT / "demos" / demo, "--fixed", "--steps=1000"
    health = health_of(board, warm(framework, *command))
    assert len(health["steps"]) > 4
    assert health["findings"] == []


def test_nothing_is_sampled_unless_it_is_asked_for(board, debug):
    debug("torch", TORCH, flags=["--no-wait"], arguments=["dead_relu"]).finish()
    assert board.get("tab/health")["steps"] == []


def test_a_bad_start_is_found_with_only_the_view_open(board, debug):
    cases = ["pixels", "prefixed", "one_seed_in_all_workers"]
    health = health_of(board, debug("torch", PROGRAMS / "pytorch" / "health_start.py", arguments=cases))
    assert {each["rule"] for each in health["findings"]} == {"first_loss", "checkpoint_not_loaded", "repeated_batches"}
