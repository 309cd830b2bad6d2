"""A job that holds private values in every kind of place, and then fails. `test_secrets.py` has its environment."""

import argparse
import os
import types

import numpy as np
import torch

torch.manual_seed(0)
parser = argparse.ArgumentParser()
parser.add_argument("--hf-token")
args, rest = parser.parse_known_args()
copied, from_environment = args.hf_token, os.environ.pop("WANDB_API_KEY")
address_part = os.environ["DATABASE_URL"].split(":")[2].split("@")[0]
long_line = "x" * 190 + copied
secrets = {"db": "hushone", "nested": ["hu" + "shtwo"]}
api_keys = ["hush-three", "hush-four"]
config = types.SimpleNamespace(http={"headers": {"Authorization": "Bearer hush5five"}}, max_tokens=512)
pairs = [("X-Api-Key", "hu" + "shsix")]
url = "https://me:hushseven@example.org/data?access_token=hush8&page=2"
users = {copied: "by its token"}
strings, as_bytes = np.array([copied, "kept"]), copied.encode()
eos_token, tokens, sort_key = "</s>", ["the", "secret", "is"], "length"
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4):
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
raise RuntimeError(f"cannot log in with {copied} or {from_environment} at {url}")
