"""In twenty steps a fault of the loop gives one finding, with its cause and line, and a look-alike gives none."""

import pytest
from support.harness import PROGRAMS

EACH = PROGRAMS / "keras" / "checking_each.py"
LOOPS = PROGRAMS / "pytorch" / "health_loops.py"
FIT = PROGRAMS / "keras" / "health_fit.py"
# Each has its rule, the mark of its line, and a part of its text.
FAULTS = {
    "plain_list": ("never-changes", "# list", "extra.0.0.weight, extra.0.0.bias and 2 more (75.8% of"),
    "weight_in_a_plain_list": ("never-changes", "# update", "extra.0 (4.52% of the parameters) never learns"),
    "layer_made_in_forward": ("never-changes", "# remade", "made anew"),
    "replaced_head": ("never-changes", "# new head", "the weights that were replaced"),
    "head_replaced_later": ("never-changes", "# new head", "head.weight and head.bias"),
    "left_out_with_a_faint_gradient": ("never-changes", "# first", "but in no optimizer"),
    "optimizer_that_never_steps": ("never-changes", "# first", "never stepped"),
    "rounded_activation": ("never-changes", "# first", "exactly 0, though later layers"),
    "warm_up_that_is_never_stepped": ("never-changes", "# first", "the learning rate is 0"),
    "detached": ("no-gradient", "# first", "cut off from the loss"),
    "all_labels_ignored": ("nothing-trained", "# ignored", "The loss and all 4 gradients"),
    "zeroed_at_each_micro_batch": ("discarded-gradients", "# zero", "2 of the 3 backward passes"),
    "zeroed_ahead_of_the_update": ("discarded-gradients", "# zero", "Every backward pass"),
    "decayed_at_each_batch": ("rate-collapsed", "# scheduler", "next to nothing since step 8"),
    "milestones_at_each_batch": ("rate-collapsed", "# scheduler", "next to nothing since step 3"),
    "bfloat16_at_a_low_rate": ("rounded-updates", "# first", "bfloat16 rounds away 99"),
}
LOOK_ALIKES = [
    "annealed_to_the_end",
    "plateaus",
    "switched_off",
    "one_group_at_rate_0",
    "policy_gradient",
    "hinge_that_is_met",
    "target_network",
    "adversaries",
    "skipped_batches",
    "gradient_of_an_activation",
    "sharpness_aware",
    "bfloat16_annealed_from_a_high_rate",
    "bfloat16_warming_up",
    "kahan_summation",
    "stochastic_rounding",
    "master_weights",
]


def found(result, program, part=""):
    lines = program.read_text().splitlines()
    assert not result["gaps"] and all(each["remedy"] and part in each["text"] for each in result["findings"]), result
    return [(each["rule"], "#" + lines[each["line"] - 1].partition("#")[2]) for each in result["findings"]]


def test_in_pytorch(warm):
    results = warm("keras-torch", EACH, LOOPS, *FAULTS, *LOOK_ALIKES).result()
    for case, (rule, mark, part) in FAULTS.items():
        assert found(results[case], LOOPS, part) == [(rule, mark)], case
    assert {case: found(results[case], LOOPS) for case in LOOK_ALIKES} == {case: [] for case in LOOK_ALIKES}


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_in_keras(warm, framework):
    rules = "nothing-trained", "rate-collapsed", "rounded-updates"
    results = warm(framework, EACH, FIT, *rules, "healthy").result()
    for rule in rules:
        assert found(results[rule], FIT) == [(rule, f"# {rule}")]
    assert found(results["healthy"], FIT) == []
