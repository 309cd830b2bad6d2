"""However the state is spoiled, the run is not called clean, and a model's bad output is followed back."""

import os

import pytest
from support.harness import PROGRAMS

SEEDS = int(os.environ.get("STATE_SEEDS", "7"))
TOLD = {
    "jitted_average": "nonfinite_state: The weight ema/",
    "eager_average": "nonfinite_state: The weight ema/",
    "checkpoint": "nonfinite_state: The weight ema/",
    "evaluation": "nonfinite_state: The buffer stats/mean became",
    "unused_row": "fault: ",
    "last_write": "fault: The weight head/w became",
}
BY_ROW = ["linen_eagerly", "sampling_in_a_bare_scan", "equinox_jitted", "keras_predicting", "keras_eagerly"]
BAD = [*BY_ROW, "generating_in_a_while_loop", "equinox_under_vmap"]
HEALTHY = ["masked", "dropping_the_bad_row", "with_an_empty_class"]


def test_a_run_is_clean_only_if_nothing_was_spoiled(warm):
    for seed, (route, told) in enumerate(warm("jax", PROGRAMS / "jax" / "spoiled_state.py", SEEDS).result()):
        assert [each.startswith(TOLD[route]) for each in told] == [True] * (route != "nothing"), (seed, told)


def test_a_bad_output_is_a_fault_unless_the_call_deals_with_it(warm):
    seen = warm("jax", PROGRAMS / "jax" / "inference.py", *BAD, *HEALTHY).result()
    assert [name for name, each in seen.items() if each.get("line", "").endswith("# origin")] == BAD
    assert [seen[name]["rows"] for name in BY_ROW] == [[2]] * len(BY_ROW)
    assert [seen[name]["bad"] for name in HEALTHY] == [0] * len(HEALTHY)


@pytest.mark.parametrize("case", ["nnx_with_a_negative_variance"])
def test_the_inputs_of_the_origin_are_named(warm, case):
    seen = warm("jax", PROGRAMS / "jax" / "inference.py", case).result()
    assert "input0 (computed from model/layers/0/var)" in seen[case]["text"]
