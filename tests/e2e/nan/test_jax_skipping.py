"""A skipped update leaves the state as if its batch had never come, whatever was donated and whichever call updates."""

import json

import numpy as np
import pytest
from support.harness import PROGRAMS

PROGRAM = PROGRAMS / "jax" / "one_bad_batch.py"
DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


# The steps of one row compute the same, so one run without the bad batch serves them all.
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (["donating", "ahead_of_time", "apart_and_donating", "optimizer_apart"], []),
        (["donating"], ["--large"]),
        (["with_shardings"], ["--mesh=Auto"]),
        (["donating"], ["--large", "--mesh=Explicit"]),
    ],
    ids=["small", "large", "sharded", "sharded explicitly and large"],
)
def test_training_goes_on_as_if_the_bad_batch_had_not_come(checked, warm, steps, options):
    *wanted, _, plain_shardings = warm("jax", PROGRAM, steps[0], *options, "--without-bad-batch", env=DEVICES).result()
    for step in steps:
        run = checked("jax", PROGRAM, step, *options, flags=["--on-fault=skip"], status=3, env=DEVICES)
        *weights, was_donated, shardings = json.loads(run.printed)
        for each, expected in zip(weights, wanted, strict=True):
            np.testing.assert_allclose(each, expected, rtol=1e-4, err_msg=step)
        assert (was_donated, shardings) == ("--large" in options, plain_shardings), step
        assert (run.report["step"], run.report["origin"]["op"]) == (2, "log"), step
        assert [each["row"] for each in run.report["examples"]] == [3], step
        assert "checked 5 updates: trained on past 1 fault" in run.text and not run.gaps, step


@pytest.mark.parametrize("step", ["donating", "apart", "updating_only_if_finite"])
def test_a_program_that_drops_its_own_bad_update_has_a_finding_and_no_fault(checked, step):
    (finding,) = checked("jax", PROGRAM, step, "--guarded").all_findings
    assert (finding["rule"], finding["step"]) == ("unused-nonfinite", 2)


@pytest.mark.parametrize(("step", "words"), [("under_pmap", "pmap"), ("under_shard_map --mesh=Auto", "shard_map")])
def test_what_cannot_be_seen_is_a_gap(checked, step, words):
    run = checked("jax", PROGRAM, *step.split(), flags=["--strict"], status=4, env=DEVICES)
    assert words in run.gaps[0] and "no NaN or Inf reached" not in run.text
