"""What it costs to record three steps of GPT-2 (124M), and to compare two such recordings."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = Path(sys.executable).with_name("tb-debugger")
JOB = """
import resource, sys, time, torch, transformers

torch.manual_seed(0)
config = transformers.GPT2Config(attn_implementation=sys.argv[1], attn_pdrop=0.0)
model = transformers.GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
began = time.perf_counter()
for step in range(3):
    tokens = torch.randint(config.vocab_size, (2, 512))
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def run(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(JOB)
        plain = run(folder, sys.executable, "train.py", "sdpa").split()
        recorded = run(folder, COMMAND, "record", "--out=a", "train.py", "sdpa").split()
        # The other attention rounds in another way, so hardly a tensor is bit-identical and all have to be read.
        run(folder, COMMAND, "record", "--out=b", "train.py", "eager")
        began = time.perf_counter()
        answer = run(folder, COMMAND, "diff", "a", "b")
        seconds = time.perf_counter() - began
        size = sum(each.stat().st_size for each in Path(folder, "a").iterdir())
    slower, larger = (float(one) / float(other) for one, other in zip(recorded, plain, strict=True))
    print(f"recording: {size / 1e6:.0f} MB, {slower:.2f} of the plain steps' time, {larger:.2f} of their peak memory")
    print(f"diff: {seconds:.1f} s. {answer.splitlines()[0]}")


if __name__ == "__main__":
    main()
