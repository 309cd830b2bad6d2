import json

from support.harness import PROGRAMS

FUTURE, ROWS = "sees_future", "mixes_examples"
BROKEN = {
    "eager_future": ([FUTURE], "Softmax"),
    "compiled_future": ([FUTURE], "Softmax"),
    "reshaped": ([FUTURE, ROWS], "Reshape"),
    "drawn_batch": ([ROWS], "Softmax"),
}
HEALTHY = {
    **dict.fromkeys(["eager", "compiled", "compiled_model", "loop", "fused_batch_norm"], (FUTURE, ROWS)),
    **dict.fromkeys(["eager_gan", "compiled_gan"], (ROWS, "random_in_eval")),
}


def test_tensorflow_leaks_are_named_and_training_goes_on_as_it_would_have(warm):
    process = warm("tensorflow", "tb-debugger", "check", PROGRAMS / "tensorflow" / "leaks.py")
    jobs = {each["job"]: each for each in map(json.loads, process.finish().splitlines())}
    assert jobs.keys() == BROKEN.keys() | HEALTHY.keys()
    for name, rules in HEALTHY.items():
        assert (jobs[name]["findings"], {jobs[name][each][0] for each in rules}) == ([], {"passed"}), name
    for name, (rules, op) in BROKEN.items():
        assert [each["rule"] for each in jobs[name]["findings"]] == rules, name
        for finding in jobs[name]["findings"]:
            assert f"It begins at {op}" in finding["text"], name
            assert name in finding["source"].partition("# origin of ")[2].split(", ")


def test_tensorflow_does_not_take_the_rest_of_a_pass_for_the_whole(board, debug):
    debug("tensorflow", PROGRAMS / "tensorflow" / "stopped_in_a_pass.py")
    board.next_stop()
    assert board.go("continue")["step"] == 4
    assert board.go("examine")["step"] == 5
    outcomes = {each["rule"]: each["outcome"] for each in board.get("tab/health")["checklist"]["results"]}
    assert outcomes[ROWS] == "found"
