"""Ordinary jobs of many kinds raise nothing, and their broken kin stop at the right step."""

import pytest
from support.harness import PROGRAMS

FLAGS = ["--strict", "--break-on", "nonfinite,spike"]
HEALTHY = [
    ("torch", "one_example_at_a_time"),
    ("torch", "full_batch_to_convergence"),
    ("torch", "heavy_tailed_targets"),
    ("torch", "gan"),
    ("torch", "wgan_with_gradient_penalty"),
    ("torch", "policy_gradient"),
    ("torch", "q_learning"),
    ("torch", "values_that_fit_each_target_network"),
    ("torch", "values_fitted_to_each_rollout"),
    ("torch", "a_rare_mistake_in_small_batches"),
    ("torch", "tasks_in_turn"),
    ("torch", "vae_with_kl_annealing"),
    ("torch", "diffusion_with_warm_restarts"),
    ("torch", "lstm_on_sorted_lengths"),
    ("torch", "contrastive_with_unfreezing"),
    ("torch-trainers", "bert_masked_words"),
    ("torch-trainers", "gpt2_under_a_trainer"),
    ("torch-trainers", "llama_in_bfloat16"),
    ("torch-trainers", "t5_copying"),
    ("torch-trainers", "vit_with_noisy_labels"),
    ("tensorflow", "convnet_memorising"),
    ("tensorflow", "lstm_forecast"),
    ("tensorflow", "mobilenet"),
    ("keras-torch", "transformer"),
]
# Each has the first and the last step at which its first spike may be found. Steps count from 0.
SPIKING = [
    ("torch", "unnormalised_batch", 30, 30),
    ("torch", "back_to_chance", 100, 100),
    ("torch", "sentinel_target", 600, 600),
    ("torch", "shuffled_labels", 500, 500),
    ("torch", "learning_rate_jump", 201, 210),
    ("torch", "gradient_spike_with_a_calm_loss", 150, 150),
    ("torch-trainers", "gpt_with_a_rising_rate_in_bfloat16", 100, 175),
    ("torch", "diverging_from_the_start", 1, 40),
    ("tensorflow", "corrupt_example", 120, 120),
    ("tensorflow", "rising_rate", 100, 165),
]


def folder_of(framework):
    return PROGRAMS / ("pytorch" if framework.startswith("torch") else "keras")


@pytest.mark.parametrize(("framework", "job"), HEALTHY)
def test_a_healthy_job_raises_nothing(checked, framework, job):
    run = checked(framework, folder_of(framework) / "healthy_jobs.py", job, flags=FLAGS)
    assert (run.findings, run.gaps) == ({}, [])
    assert "no spike; no NaN or Inf reached" in run.text


@pytest.mark.parametrize(("framework", "job", "first", "last"), SPIKING)
def test_a_broken_job_stops_at_its_spike(checked, framework, job, first, last):
    report = checked(framework, folder_of(framework) / "spiking_jobs.py", job, flags=FLAGS, status=3).report
    assert report["kind"] == "spike" and first <= report["step"] <= last
