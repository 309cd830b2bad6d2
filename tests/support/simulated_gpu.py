"""The options that put a PyTorch program on a GPU, or on a stand-in from `programs/pytorch/devices.py`."""

import pytest

ON_CUDA = "--device=cuda"
SIMULATED = "--device=simulated"


def on_cpu_and_cuda(stand_in="cpu"):
    """Run a test with `device` as the option for this stand-in, and under `make test-gpu` as that for CUDA."""
    options = [
        pytest.param(f"--device={stand_in}", id="stand-in"),
        pytest.param(ON_CUDA, id="cuda", marks=pytest.mark.gpu),
    ]
    return pytest.mark.parametrize("device", options)
