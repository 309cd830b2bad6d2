"""However a NaN gets into a Keras model's state or its output, the run is not called clean. A healthy one is."""

import os

import pytest
from support.harness import PROGRAMS
from support.marked_lines import marked_lines

EACH = PROGRAMS / "keras" / "checking_each.py"
OUTCOMES = PROGRAMS / "tensorflow" / "outcomes.py"


@pytest.mark.parametrize(("framework", "count"), [("tensorflow", 4), ("keras-torch", 3), ("jax", 1)])
def test_a_run_that_spoils_a_random_weight_or_buffer_is_never_called_clean(warm, framework, count):
    seeds = [str(4 + each) for each in range(int(os.environ.get("STATE_SEEDS", count)))]
    healthy = [f"{seed} healthy" for seed in seeds[::4]]
    results = warm(framework, EACH, PROGRAMS / "keras" / "spoiled_state.py", *seeds, *healthy).result()
    for seed in seeds:
        result = results[seed]
        is_found = result["report"] or any(each["rule"] == "nonfinite-state" for each in result["findings"])
        assert result["status"] in (3, 4) and is_found and not result["gaps"], result
    assert [results[each]["status"] for each in healthy] == [0] * len(healthy)


def test_a_nan_that_takes_no_plain_way_to_an_update_has_its_step_and_its_line(warm):
    faults = {
        "a_buffer_in_call eager": (6, "Log"),
        "a_buffer_in_call graph": (6, "Log"),
        "by_hand graph": (5, "Sqrt"),
        "by_hand split": (5, "Sqrt"),
        "sharpness_aware": (5, "Sqrt"),
        "three_steps_a_call graph": (4, "Sqrt"),
        "an_eager_call": (2, "Sqrt"),
        "a_sampler graph": (5, "Sqrt"),
    }
    findings = {
        "statistics_after_training": "net/norm/moving_variance",
        "an_average_in_a_function": "average became Inf",
        "saved_and_mended keras": "net/norm/moving_variance",
        "saved_and_mended tensorflow": "net/norm/moving_variance",
    }
    others = "a_cleaned_output eager", "a_cleaned_output graph", "a_negative_variance graph"
    results = warm("tensorflow", EACH, OUTCOMES, *faults, *findings, *others).result()

    def marked(case):
        return {line for _, line in marked_lines(OUTCOMES, case.split()[0], "# origin")}

    for case, expected in faults.items():
        status, report = results[case]["status"], results[case]["report"]
        assert (status, report["step"], report["origin"]["op"]) == (3, *expected), case
        assert {report["origin"]["line"]} == marked(case), case
    for case, text in findings.items():
        (finding,) = (each for each in results[case]["findings"] if each["rule"] == "nonfinite-state")
        assert results[case]["status"] == 4 and text in finding["text"], case
        assert {finding["line"]} == marked(case), case
    assert [results[case]["status"] for case in others] == [0, 0, 3]
    assert "(computed from net/norm/moving_variance)" in results[others[-1]]["text"].partition("after predict")[0]
