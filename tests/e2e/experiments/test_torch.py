import json

import numpy as np
import pytest
from support.harness import PROGRAMS

FUTURE, ROWS, PADDING, RANDOM = "sees_future", "mixes_examples", "sees_padding", "random_in_eval"
# The rule, the op that it names, and a word of its remedy.
BROKEN = {
    "off_by_one": (FUTURE, "softmax", "is_causal"),
    "off_by_one_in_bfloat16": (FUTURE, "softmax", "is_causal"),
    "square": (FUTURE, "softmax", "is_causal"),
    "nearly_uniform": (FUTURE, "softmax", "is_causal"),
    "over_queries": (FUTURE, "softmax", "over the keys"),
    "heads_by_reshape": (FUTURE, "reshape", "transpose"),
    "padded_both_sides": (FUTURE, "convolution", "left"),
    "both_directions": (FUTURE, "", "forwards"),
    "shifted_in_the_model": (FUTURE, "flip", "no later position"),
    "lstm_across_rows": (ROWS, "", "batch_first"),
    "batch_first_by_mistake": (ROWS, "", "batch_first"),
    "gru_across_rows": (ROWS, "", "batch_first"),
    "attention_across_rows": (ROWS, "softmax", "batch_first"),
    "swapped_by_reshape": (ROWS, "reshape", "transpose"),
    "softmax_behind_batch_norm": (ROWS, "softmax", "features"),
    "mean_of_all": (ROWS, "mean", "features"),
    "without_modules": (ROWS, "log_softmax", "features"),
    "mask_not_passed": (PADDING, "softmax", "padding mask"),
    "pooled_over_padding": (PADDING, "mean", "divide"),
    "last_position": (PADDING, "select", "last real position"),
    "functional_dropout": (RANDOM, "dropout", "`training`"),
    "dropout_in_attention": (RANDOM, "", "`training`"),
    "left_in_training": (RANDOM, "dropout", "evaluation mode"),
}
# The experiment that each might fool, and what that comes to.
HEALTHY = {
    **dict.fromkeys(["causal", "causal_square", "causal_convolution", "convolution_by_fft"], (FUTURE, "passed")),
    **dict.fromkeys(["time_first", "batch_norm", "batch_norm_by_hand", "one_trajectory"], (ROWS, "passed")),
    **dict.fromkeys(["experts_with_capacity", "rows_of_a_rollout", "messages", "mixup"], (ROWS, "not_applicable")),
    **dict.fromkeys(["masked", "masked_on_the_left", "packed", "sum_of_zeros"], (PADDING, "passed")),
    **dict.fromkeys(["sampling", "evaluated_properly", "teacher_at_every_step"], (RANDOM, "passed")),
    "with_two_heads": (FUTURE, "passed"),
    **dict.fromkeys(["distances_to_all", "rollouts_side_by_side"], (ROWS, "not_applicable")),
    "behind_zeros": (FUTURE, "not_examined"),
}


def test_torch_leaks_are_named_at_their_lines_and_what_is_meant_is_left_alone(warm):
    process = warm("torch", "tb-debugger", "check", PROGRAMS / "pytorch" / "leaks.py")
    jobs = {each["job"]: each for each in map(json.loads, process.finish().splitlines())}
    assert jobs.keys() == BROKEN.keys() | HEALTHY.keys()
    assert [name for name, job in jobs.items() if not job["is_unharmed"]] == []
    for name, (rule, outcome) in HEALTHY.items():
        assert (jobs[name]["findings"], jobs[name][rule][0]) == ([], outcome), name
    for name, (rule, op, remedy) in BROKEN.items():
        [finding] = jobs[name]["findings"]
        assert finding["rule"] == rule and f"It begins at {op}" in finding["text"], name
        assert name in finding["source"].partition("# origin of ")[2].split(", ") and remedy in finding["remedy"], name

    def leaks(name):
        drawn = jobs[name]["findings"][0]["leak"]
        return (np.array(drawn["changes"]) > 0) & drawn["forbidden"]

    np.testing.assert_array_equal(leaks("off_by_one"), np.eye(12, k=1))
    np.testing.assert_array_equal(leaks("lstm_across_rows"), np.tri(8, k=-1))
    assert leaks("pooled_over_padding").tolist() == [[True] * 5 + [False] * 7]
    assert jobs["off_by_one_in_bfloat16"]["findings"][0]["leak"]["changes"][0][2] == pytest.approx(0)
