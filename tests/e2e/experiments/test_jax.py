import json

from support.harness import PROGRAMS

FUTURE, ROWS, RANDOM = "sees_future", "mixes_examples", "random_in_eval"
# The rule, and the op and the layer that it names.
BROKEN = {
    "scanned_off_by_one": (FUTURE, "softmax in blocks"),
    "eager_over_rows": (ROWS, "softmax."),
    "dropout_in_evaluation": (RANDOM, "select in Dropout_0"),
    "dropout_by_hand": (RANDOM, "mul."),
    "keras_always_drops": (RANDOM, "select in functional/dropout_1"),
}
HEALTHY = {"scanned": "passed", "sampling": "passed", "teacher_at_every_step": "not_examined"}  # In evaluation.


def test_jax_leaks_are_named_at_their_lines_and_what_is_meant_is_left_alone(warm):
    lines = warm("jax", "tb-debugger", "check", PROGRAMS / "jax" / "leaks.py").finish().splitlines()
    assert lines.count("computed") == 8  # The job's own six steps and two evaluations.
    jobs = {each["job"]: each for each in (json.loads(line) for line in lines if line != "computed")}
    assert jobs.keys() == BROKEN.keys() | HEALTHY.keys()
    for name, outcome in HEALTHY.items():
        assert jobs[name]["findings"] == [], name
        assert [jobs[name][rule][0] for rule in (FUTURE, ROWS, RANDOM)] == ["passed", "passed", outcome], name
    for name, (rule, origin) in BROKEN.items():
        [finding] = jobs[name]["findings"]
        assert finding["rule"] == rule and f"It begins at {origin}" in finding["text"], name
        assert finding["source"].endswith(f"# origin of {name}"), name
