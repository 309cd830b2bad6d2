"""On a randomly written step, a replay gives the very report that tracing every op does."""

import json
import os
import random
import shutil

import pytest
from support.harness import PROGRAMS

IMPORTS = """import torch, torch.utils.checkpoint
from torch import nn; from torch.nn import functional as F
from random_step_parts import Halve, buffer, net, optimizer, total
"""
# Each line assigns to the first variable, and may read the second.
LINES = [
    "{0} = net[0]({1})",
    "{0} = net[1]({1})",
    '{0} = net[2]({1})["out"] * net[2].stash',
    "{0} = {0} + {1}.tanh()",
    "{0} = {0} * {1}.detach().sigmoid()",
    "{0} = {1}.clone(); {0}[:, :2] += 1",
    "{0} = {1}.clone(); {0}[1] = {1}[0]",
    "{0} = F.dropout({1}, 0.3) + torch.randn_like({1})",
    "{0} = torch.cat({1}.chunk(2)[::-1])",
    "{0} = Halve.apply({1})",
    "{0} = torch.utils.checkpoint.checkpoint(net[0], {1}, use_reentrant=False)",
    "{0} = {1} + buffer.copy_({0}.detach()).clone()",
    "with torch.no_grad(): {0} = net[0]({1}) * 1",
    "with torch.autocast('cpu'): {0} = net[0]({1}).float()",
    "total += {1}.detach().mean(); float(total)",
]
FAULTS = [
    "{0} = ({1}.abs() * on).log()",
    "{0} = ({1}.square() * on + 1e-3 * on).sqrt()",
    "{0} = {1} / on",
    "{0} = {1}.clone().div_(on)",
]


def random_program(seed):
    chance = random.Random(seed)
    parts = chance.choice([1, 1, 3])
    lines = [chance.choice(LINES).format(*chance.sample("abc", 2)) for _ in range(chance.randint(3, 12))]
    lines.insert(chance.randrange(len(lines) + 1), chance.choice(FAULTS).format(*chance.sample("abc", 2)))
    body = [
        f"on = float((step, part) != (3, {chance.randrange(parts)}))",
        "a, b, c = net[0](torch.randn(6, 4)), torch.randn(6, 4), torch.rand(6, 4)",
        *lines,
        "(net[0](a + b + c).square().mean() / 100).backward()",
    ]
    after = chance.choice(["", "nn.utils.clip_grad_norm_(net.parameters(), 1)", "net[0].bias.grad.mul_(0.5)"])
    loop = "\n        ".join([f"for step in range(5):\n    for part in range({parts}):", *body])
    return f"{IMPORTS}{loop}\n    {after}\n    optimizer.step(); optimizer.zero_grad()"


@pytest.mark.parametrize("seed", range(int(os.getenv("STEP_SEEDS", "12"))))
def test_replaying_and_tracing_agree(warm, script, tmp_path, seed):
    path = script(random_program(seed))
    shutil.copy(PROGRAMS / "pytorch" / "random_step_parts.py", path.parent)
    answers = []
    for flags in ([], ["--trace-ops"]):
        process = warm("torch", "tb-debugger", "check", *flags, f"--report=report{len(flags)}.json", path)
        status, report = process.popen.wait(), tmp_path / f"report{len(flags)}.json"
        process.finish(status)
        fields = json.loads(report.read_text()) if status == 3 else {"origin": {}}
        place = map(fields["origin"].get, ["op", "file", "line", "phase"])
        answers.append([status, *map(fields.get, ["step", "cause", "caveat"]), *place])
        assert "traces every op" not in process.stderr
    assert answers[0] == answers[1] and answers[0][0] in (0, 3)
