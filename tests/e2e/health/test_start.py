"""Health's rules on how a run starts. Each program's cases share a process, and None stands for no finding."""

import json
from pathlib import Path

import pytest
from support.harness import PROGRAMS, two_ranks_meeting

EACH = PROGRAMS / "keras" / "checking_each.py"
RULES = ("checkpoint-not-loaded", "first-loss", "repeated-batches")
# Each case has its rule, the mark of its line, and a part of its text.
TORCH = {
    "prefixed": ("checkpoint-not-loaded", "# load", '4 more would match without the prefix "module."'),
    "prefixed_and_then_right": None,
    "prefixed_and_then_loaded_into_its_parts": None,
    "pixels": ("first-loss", "# call", "to 25"),
    "pixels_with_two_classes": ("first-loss", "# call", "among 2 classes gives 0.693"),
    "pixels_that_the_model_scales_and_a_sum": None,
    "pixels_and_a_regression": None,
    "large_weights": ("first-loss", "# made", "2.weight has a scale of 8"),
    "large_weights_with_classes_on_a_middle_axis": ("first-loss", "# made", "among 10 classes"),
    "large_weights_from_a_checkpoint": None,
    "large_weights_that_were_trained": None,
    "a_temperature": None,
    "pixels_that_a_later_layer_scales_and_a_temperature": None,
    "tied_embeddings": None,
    "a_large_head_beside_embeddings": ("first-loss", "# head", "2.weight"),
    "one_seed_in_all_workers": ("repeated-batches", "# loop", "batch 3 equals batch 2"),
    "a_seed_for_each_worker": None,
    "one_batch_from_all_workers": None,
}
KERAS = {
    "pixels": ("first-loss", "# fit", "from 0 to 255"),
    "large_weights": ("first-loss", "# head", "for 64 inputs"),
    "another_width": ("checkpoint-not-loaded", "# load", "matched 0 of the model's 4 keys"),
    "a_new_head": None,
}
TENSORFLOW = {
    "another_name": ("checkpoint-not-loaded", "# load", '"model/" in the place of "net/"'),
    "the_same_name": None,
}
JAX = {
    "pixels_with_two_classes": ("first-loss", "", "to 25"),
    "large_weights": ("first-loss", "", "head has a scale of 2"),
    "a_sum": None,
}


@pytest.mark.parametrize(
    ("framework", "folder", "cases"),
    [
        pytest.param("keras-torch", "pytorch", TORCH, id="torch"),
        pytest.param("keras-torch", "keras", {"pixels": KERAS["pixels"]}, id="keras-torch"),
        pytest.param("tensorflow", "keras", KERAS | TENSORFLOW, id="tensorflow"),
        pytest.param("jax", "keras", {"pixels": KERAS["pixels"]}, id="keras-jax"),
        pytest.param("jax", "jax", JAX, id="jax"),
    ],
)
def test_a_bad_start_is_found_with_its_line_and_its_look_alikes_are_not(warm, framework, folder, cases):
    results = warm(framework, EACH, PROGRAMS / folder / "health_start.py", *cases).result()
    for case, expected in cases.items():
        found = [each for each in results[case]["findings"] if each["rule"] in RULES]
        assert [each["rule"] for each in found] == ([expected[0]] if expected else []), case
        assert not results[case]["gaps"], case
        for each in found:
            assert Path(each["file"]).read_text().splitlines()[each["line"] - 1].endswith(expected[1]), case
            assert expected[2] in each["text"], case


def test_torch_ranks_that_train_on_the_same_batches_are_found(warm, tmp_path):
    meeting = two_ranks_meeting()
    command = "check", "--findings", "found.json", PROGRAMS / "pytorch" / "health_ranks.py", "same_data", "ddp"
    for each in [warm("torch", "tb-debugger", *command, env={**meeting, "RANK": rank}) for rank in "01"]:
        each.finish()
    (finding,) = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert finding["rule"] == "repeated-batches" and finding["text"].startswith("Ranks 0 and 1 ")
