"""An ordinary job computes what it would alone, has its steps counted and its tensors named, and raises no doubt."""

import pytest
from support.harness import PROGRAMS

# Each has its evaluation batches, and some of its tensors with their kinds.
BARE = {
    "a_train_state_with_validation": (
        3,
        {
            "Dense_0/kernel": "weight",
            "state/opt_state/1/0/mu/Dense_0/kernel": "optimizer",
            "state/batch_stats/BatchNorm_0/mean": "buffer",
            "batch/image": "input",
            "batch/label": "labels",
            "BatchNorm_0.grad": "gradient",
        },
    ),
    "gradients_that_are_added_up_outside_jit": (0, {"x": "input", "state/0/count": "optimizer"}),
    "an_optimizer_that_is_jitted_apart_from_its_update": (0, {"params/Dense_0/bias.grad": "weight_gradient"}),
    "multi_steps": (0, {"state/acc_grads/params/Dense_0/kernel": "optimizer"}),
    "a_frozen_layer": (0, {"params/Dense_0/kernel": "weight"}),
    "a_loss_scale_that_overflows_at_first": (0, {"w": "weight"}),
    "a_gan": (0, {"Critic/Dense_0@2": "activation", "Critic/params/Dense_0/kernel": "weight", "Dense_0": "activation"}),
    "training_against_an_attack": (0, {"params/Dense_0/kernel": "weight", "x": "input"}),
    "a_line_search": (0, {"w": "weight"}),
    "epochs_in_nested_scans": (0, {"batch/0": "input"}),
}
LIBRARIES = {
    "a_recurrent_network": (0, {"layers_0/cell@4": "activation", "layers_0/cell@4.grad": "gradient"}),
    "equinox_with_validation": (3, {"layers/0/weight": "weight", "state/0/mu/layers/0/weight": "optimizer"}),
    "keras_with_masks_and_attention": (0, {"attend.attention_weights": "attention"}),
}
NNX = {
    "nnx_with_metrics_and_validation": (
        3,
        {"first/kernel": "weight", "optimizer/step": "optimizer", "metrics/loss/count": "buffer", "norm": "activation"},
    ),
}
OF_KERAS = 2, {"net/first/kernel": "weight", "net/norm/moving_mean": "buffer", "labels": "labels"}
KERAS = dict.fromkeys(
    [
        "keras_with_validation",
        "keras_with_several_steps_in_a_call",
        "keras_run_eagerly",
        "keras_adding_gradients_up",
        "keras_with_a_loss_scale",
    ],
    OF_KERAS,
)


@pytest.mark.parametrize("jobs", [BARE, LIBRARIES, NNX, KERAS], ids=["bare", "libraries", "nnx", "keras"])
def test_it_is_unharmed_and_understood(warm, jobs):
    for name, seen in warm("jax", PROGRAMS / "jax" / "healthy_jobs.py", *jobs).result().items():
        evaluated, kinds = jobs[name]
        assert (seen["is_same"], seen["doubts"], seen["steps"], seen["evaluated"]) == (True, [], 6, evaluated), name
        assert {each: seen["kinds"].get(each) for each in kinds} == kinds, name
