"""Step time and peak device memory over the plain loop's, on a CUDA device."""

import argparse
import sys

import torch
from overhead import measure

MODELS = ["mlp", "deep", "gpt2_long"]
VARIANTS = ["plain", "control", "idle", "nan", "health", "trace_ops", "detect_anomaly"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device, so nothing was tested or measured.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    for model in options.models:
        measure("cuda", model, VARIANTS, options.rounds, 0.3 if model == "gpt2_long" else 0.1)
