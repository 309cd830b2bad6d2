"""Health finds each silent bug in a jitted step, with its line, and says nothing of the same step without the bug."""

import pytest
from support.harness import PROGRAMS

BUGS = PROGRAMS / "jax" / "health_bugs.py"
MARKS = {
    "dead-relu": "# first",
    "saturated": "# first",
    "double-softmax": "# loss",
    "broadcast-loss": "# target",
    "no-gradient": "# first",
    "never-changes": "# first",
    "nothing-trained": "# gradient",
    "rate-collapsed": "# update",
    "rounded-updates": "# first",
    "retracing": "# step",
    "unused-nonfinite": "# gap",
}


@pytest.mark.parametrize("rule", MARKS)
def test_a_silent_bug_is_found_with_its_line(checked, rule):
    run = checked("jax", BUGS, rule, flags=["--strict"], status=4)
    finding = next(each for each in run.all_findings if each["rule"] == rule)
    assert finding["source"].endswith(MARKS[rule])
    assert not run.gaps


def test_a_step_whose_new_weights_are_not_kept_is_found(checked):
    [finding] = checked("jax", BUGS, "result-dropped").all_findings
    assert finding["rule"] == "never-changes" and "its update is thrown away" in finding["text"]


def test_their_look_alikes_are_not(checked):
    run = checked("jax", BUGS, "look-alikes", flags=["--strict"])
    assert "checked 70 updates and 70 evaluation batches: no NaN or Inf reached" in run.text
