"""A call's results are known for the new weights whatever follows the update, and are not mistaken for them."""

from support.harness import PROGRAMS

NEW_WEIGHTS = [
    "squashed",
    "rounded",
    "under_a_max_norm",
    "soft_thresholded",
    "made_orthogonal",
    "mirror_descent",
    "decayed_and_squashed",
    "as_one_vector",
    "projected_by_optax",
]
OTHERS = [
    "gradient_with_decay",
    "gradient_with_l1",
    "gradient_on_a_sphere",
    "gradient_clipped_by_the_weight",
    "updates_of_adamw",
    "updates_of_lamb",
]


def test_only_new_weights_are_checked_as_weights(warm):
    is_checked = warm("jax", PROGRAMS / "jax" / "updates.py", *NEW_WEIGHTS, *OTHERS).result()
    assert [name for name, answer in is_checked.items() if answer] == NEW_WEIGHTS


def test_training_is_followed_when_it_changes_its_way(warm):
    ways = ["fused-split", "fused-restored", "fused-eager", "split-by_hand", "by_hand-fused"]
    assert warm("jax", PROGRAMS / "jax" / "phases.py", *ways).result() == {each: [5, "log", [3]] for each in ways}


def test_training_that_is_not_seen_is_a_gap(warm):
    unseen = ["jitted_vjp", "eager_vjp", "vjp_in_a_scan", "another_model_by_jacobian", "evolution"]
    gaps = warm("jax", PROGRAMS / "jax" / "unseen_training.py", *unseen, "only_looking").result()
    assert [name for name, found in gaps.items() if found] == unseen
