"""A skipped update leaves the state as if its batch had never come, whatever was donated and whichever call updates."""

import json

import numpy as np
import pytest
from support.harness import PROGRAMS

PROGRAM = PROGRAMS / "jax" / "one_bad_batch.py"
OUTSIDE = PROGRAMS / "jax" / "updates_outside_jit.py"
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


BY_OPTAX = "optax_adamw eager_gradient scaled_and_added_by_hand applied_in_jit multi_steps train_state unpacked_optax"


@pytest.mark.parametrize(
    ("bad", "cases"),
    [(3, f"{BY_OPTAX} plain_descent with_a_moving_average"), (0, "optax_adamw"), (3, "in_nnx")],
    ids=["later", "at the first step", "nnx"],
)
def test_an_optimizer_outside_jit_is_left_uncalled(checked, bad, cases):
    run = checked("jax", OUTSIDE, bad, *cases.split(), flags=["--on-fault=skip"], status=3)
    assert json.loads(run.printed) == {each: [True, True] for each in cases.split()} and not run.gaps


def test_an_optimizer_that_cannot_be_left_out_is_not_given_zeros(checked):
    text = checked("jax", OUTSIDE, 3, "momentum_by_hand", flags=["--on-fault=skip"], status=3).text
    assert "cannot be skipped: it is made outside jax.jit" in text and "The update is skipped" not in text


def test_zeros_given_to_an_optimizer_that_was_not_known_yet_are_owned_up_to(checked):
    (gap,) = checked("jax", OUTSIDE, 1, "momentum_by_hand", flags=["--on-fault=skip"], status=3).gaps
    assert "was given zeros" in gap


@pytest.mark.parametrize("step", ["donating", "apart", "updating_only_if_finite"])
def test_a_program_that_drops_its_own_bad_update_has_a_finding_and_no_fault(checked, step):
    (finding,) = checked("jax", PROGRAM, step, "--guarded").all_findings
    assert (finding["rule"], finding["step"]) == ("unused-nonfinite", 2)


@pytest.mark.parametrize(("step", "words"), [("under_pmap", "pmap"), ("under_shard_map --mesh=Auto", "shard_map")])
def test_what_cannot_be_seen_is_a_gap(checked, step, words):
    run = checked("jax", PROGRAM, *step.split(), flags=["--strict"], status=4, env=DEVICES)
    assert words in run.gaps[0] and "no NaN or Inf reached" not in run.text
