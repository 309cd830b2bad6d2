"""Starting PyTorch takes seconds, so tables of small programs run one after another in one process."""

import json

# An image of the data set is blank, and the model divides each image by its brightest pixel.
DIGITS = """
import copy, random
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import *
torch.manual_seed(0)
X, Y = torch.rand(96, 1, 8, 8), torch.randint(10, (96,))
X[53] = 0
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)
        self.drop, self.fc = nn.Dropout(), nn.Linear(72, 10)
    def scale(self, x):
        return x / x.amax((1, 2, 3), keepdim=True)
    def forward(self, x):
        return self.fc(self.drop(self.norm(self.conv(self.scale(x)))).flatten(1))
data = TensorDataset(X, Y)
make_model, make_optimizer = Net, lambda model: torch.optim.Adam(model.parameters())
compute = lambda model, x, y: F.cross_entropy(model(x), y)
def train(batches, passes=1):
    global model, optimizer
    model = make_model()
    optimizer = make_optimizer(model)
    for number, batch in enumerate(batches):
        (compute(model, *batch) / passes).backward()
        if number % passes == passes - 1:
            optimizer.step()
            optimizer.zero_grad()
"""
# The loss stays finite, and the gradient of the square root at the blank image does not.
BAD_GRADIENT = """
class Net(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
    def scale(self, x):
        return (x * self.gain).square().sum(1, keepdim=True).sqrt()
make_model = Net
"""
_RUNNER = """
import gc, json, runpy, sys
import tb_debugger_plugin as tbdbg
gc.freeze()  # Each check looks through all objects for optimizers.
results = {}
# Attaching is slower once anything has been compiled, so those cases go last.
for name, path in sorted(json.loads(sys.argv[1]).items(), key=lambda each: "compiled" in each[0]):
    found = {}
    run = lambda: runpy.run_path(path, {"found": found, "tbdbg": tbdbg, "folder": path + ".stops"})
    try:
        options = json.loads(sys.argv[2])
        if options is None:
            run()
        else:
            with tbdbg.check(save=path + ".stops", **options):
                run()
        results[name] = {"report": None, "result": found.get("result")}
    except tbdbg.Fault as fault:
        results[name] = {"report": fault.report, "result": found.get("result")}
json.dump(results, open("results.json", "w"))
"""


def run_cases(warm, script, cases, *start, framework="torch", options=None, command=(), status=0):
    """Gives each case's report and its `found["result"]`. With `options`, each runs in a `tbdbg.check` of its own."""
    paths = {
        name: str(script(*start, *([each] if isinstance(each, str) else each), name=_file(name)))
        for name, each in cases.items()
    }
    runner = script(_RUNNER)
    process = warm(framework, *command, runner, json.dumps(paths), json.dumps(options))
    process.finish(status)
    results = json.loads((runner.parent / "results.json").read_text())
    return {name: each | {"stderr": process.stderr} for name, each in results.items()}


def _file(name):
    return "".join(letter if letter.isalnum() else "_" for letter in name) + ".py"
