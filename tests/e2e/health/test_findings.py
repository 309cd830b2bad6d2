"""Health under `check`: each silent bug is found with its line, and its harmless look-alikes are not."""

import json

import pytest
from support.harness import free_port

TORCH = """
import torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu, self.conv, self.flatten = nn.ReLU(inplace=True), nn.Conv2d(1, 6, 3), nn.Flatten()
        self.norm, self.hidden = nn.BatchNorm1d(24), nn.Linear(24, 16)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(16, 3)
    def forward(self, x):
        x = self.conv(x)  # conv
        x = self.flatten(activate(self, F.max_pool2d(x, 2)))
        return last(self.head(self.drop(self.relu(self.hidden(self.norm(x))))))
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
activate, last, criterion, passes, steps = lambda net, x: F.relu(x), lambda x: x, F.cross_entropy, 1, 70
zero, each_step, size = optimizer.zero_grad, lambda step: None, 16
{change}
for step in range(steps):
    each_step(step)
    zero()
    for _ in range(passes):
        x = torch.randn(size, 1, 6, 6)
        loss = criterion(model(x), x.flatten(1)[:, :3].argmax(1))  # loss
        loss.backward()
    optimizer.step()  # update
    print(loss.item())
"""
NO_NORM = "model.norm.requires_grad_(False); model.norm = nn.Identity()"
DEAD = "nn.init.constant_(model.conv.bias, -20)"
ONE_HOT = "criterion = lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 3).float())"
TORCH_BUGS = {
    "dead after pooling": ("dead-relu", "# conv", DEAD),
    "dead behind a shared module": ("dead-relu", "# conv", f"{DEAD}; activate = lambda net, x: net.relu(x)"),
    "dead with one example": ("dead-relu", "# conv", f"{DEAD}; size = 1; {NO_NORM}"),
    "dying later": ("dead-relu", "# conv", f"each_step = lambda step: step == 40 and {DEAD}"),
    "never zeroed": ("stale-gradients", "# update", "zero = lambda: None"),
    "never zeroed, accumulating": ("stale-gradients", "# update", "zero, passes = lambda: None, 3"),
    "softmax": ("double-softmax", "# loss", "last = lambda x: x.softmax(1)"),
    "softmax, loss module": ("double-softmax", "# loss", "last, criterion = nn.Softmax(1), nn.CrossEntropyLoss()"),
    "sigmoid": ("double-softmax", "", f"last = torch.sigmoid; {ONE_HOT}"),
    "eval from the start": ("eval-mode", "# update", "model.eval()"),
    "eval for a while": ("eval-mode", "# update", "each_step = lambda step: model.train(not 40 <= step < 50)"),
    "left out": ("never-changes", "nn.Flatten()", "del optimizer.param_groups[0]['params'][0]; zero = model.zero_grad"),
}
TORCH_HARMLESS = {
    "accumulation": "passes = 3",
    "zeroed in place": "zero = lambda: [p.grad.data.zero_() for p in model.parameters() if p.grad is not None]",
    "log softmax": "last = lambda x: x.log_softmax(1)",
    "log of softmax": "last, criterion = lambda x: x.softmax(1).log(), F.nll_loss",
    "frozen batch norm": "model.norm.eval()",
    "eval without modes": f"{NO_NORM}; model.drop.p = 0; model.eval()",
    "one example at a time": f"size = 1; {NO_NORM}; model.hidden.bias.data -= 0.3",
    "revived": f"{DEAD}; each_step = lambda step: step == 10 and nn.init.zeros_(model.conv.bias)",
    "a head that starts late": "model.late = nn.Linear(3, 3)\n"
    "optimizer.add_param_group(dict(params=model.late.parameters()))\n"
    "last = lambda x: model.late(x) if step > 66 else x",
    "warm-up": "each_step = lambda step: optimizer.param_groups[0].update(lr=step * 1e-10)",
}
KERAS = """
import keras, numpy as np, tensorflow as tf
from keras import layers
keras.utils.set_random_seed(0)
bias, last, training = 0, None, True
criterion = lambda y, out: tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, out))  # loss
{change}
inputs = keras.Input((6, 6, 1))
x = layers.Conv2D(6, 3, bias_initializer=keras.initializers.Constant(bias), name="conv")(inputs)  # conv
x = layers.Flatten()(layers.ReLU()(layers.MaxPooling2D()(x)))
model = keras.Model(inputs, layers.Dense(3, last)(layers.Dropout(0.1)(x)))
optimizer = keras.optimizers.Adam(1e-3)
@({decorator})
def train(x):
    with tf.GradientTape() as tape:
        out = model(x, training=training)  # call
        loss = criterion(tf.argmax(x[:, 0, :3, 0], 1), out)  # criterion
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
for step in range(20):
    train(tf.constant(np.random.normal(size=(16, 6, 6, 1)), "float32"))
"""
AS_LOGITS = "last, criterion = 'softmax', keras.losses.SparseCategoricalCrossentropy(from_logits=True)"
KERAS_BUGS = {
    "dead after pooling": ("dead-relu", "# conv", "bias = -20"),
    "softmax": ("double-softmax", "# loss", "last = 'softmax'"),
    "from logits": ("double-softmax", "# criterion", AS_LOGITS),
    "no training flag": ("eval-mode", "# call", "training = None"),
    "probabilities as such": (None, "", AS_LOGITS.replace("True", "False")),
}


@pytest.mark.parametrize("bug", TORCH_BUGS)
def test_a_silent_bug_in_pytorch_is_found_with_its_line(checked, bug):
    rule, line, change = TORCH_BUGS[bug]
    run = checked("torch", TORCH.format(change=change))
    assert run.findings[rule]["source"].endswith(line)
    assert f"finding {rule}" in run.text
    if rule == "dead-relu":
        assert run.findings[rule]["layer"] == "conv"


@pytest.mark.parametrize("case", TORCH_HARMLESS)
def test_what_only_looks_like_a_bug_is_no_finding(checked, case):
    assert checked("torch", TORCH.format(change=TORCH_HARMLESS[case]), flags=["--strict"]).findings == {}


@pytest.mark.parametrize("decorator", ["lambda f: f", "tf.function"])
@pytest.mark.parametrize("bug", KERAS_BUGS)
def test_a_silent_bug_in_tensorflow_is_found_with_its_line(checked, bug, decorator):
    rule, line, change = KERAS_BUGS[bug]
    findings = checked("tensorflow", KERAS.format(change=change, decorator=decorator)).findings
    assert list(findings) == ([rule] if rule else [])
    assert not rule or findings[rule]["source"].endswith(line)


def test_a_large_layer_in_a_graph_is_sampled_by_its_first_rows(checked):
    source = """
        import keras, numpy as np
        dead = keras.layers.Dense(2048, "relu", bias_initializer=keras.initializers.Constant(-20), name="wide")
        model = keras.Sequential([keras.Input((4,)), dead, keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        model.fit(np.random.normal(size=(256 * 14 - 9, 4)), np.ones((256 * 14 - 9, 1)), batch_size=256, verbose=0)
    """
    assert checked("tensorflow", source).findings["dead-relu"]["layer"].endswith("wide")


def test_sampling_leaves_compiled_code_compiled_and_still_sees_the_loop(checked, warm, script):
    change = """
compiled = torch.compile(model, backend="aot_eager")
last = lambda x: x + (0.5 if torch.compiler.is_compiling() else 0) * torch.arange(3)
zero, steps = lambda: None, 10
"""
    source = TORCH.format(change=change).replace("criterion(model(x)", "criterion(compiled(x)")
    plain, run = warm("torch", script(source)), checked("torch", source)
    assert run.printed == plain.finish() and list(run.findings) == ["stale-gradients"]


def test_one_cause_with_many_findings_is_printed_briefly(checked):
    run = checked("torch", TORCH.format(change="model.spare = nn.ModuleList(nn.Linear(2, 2) for _ in range(5))"))
    assert run.text.count("finding no-gradient, seen from") == 3
    assert "finding no-gradient holds for 7 more: spare.1.bias, " in run.text


def test_a_finding_that_no_longer_holds_leaves_the_tab_and_its_layer_shows_its_zeros(board, debug):
    change = f"{DEAD}; import tb_debugger_plugin as tbdbg\n"
    change += "each_step = lambda step: step == 6 and (tbdbg.breakpoint(), nn.init.zeros_(model.conv.bias))"
    program = debug("torch", TORCH.format(change=change), flags=["--break-on", "nonfinite"])
    board.next_stop()
    board.go("continue")
    health = board.get("tab/health")
    assert [each["rule"] for each in health["findings"]] == ["dead_relu"]
    assert (health["rows"][0]["layer"], health["rows"][0]["zeros"][-1]) == ("conv", 1)
    board.command("continue")
    program.finish()
    assert board.wait_for_status("ended")["finding_count"] == 0
    assert "dead-relu no longer holds for conv" in program.stderr


@pytest.mark.parametrize(
    ("seed", "run", "after", "why"),
    [
        ("0", "nn.parallel.DistributedDataParallel(model)", "", None),
        ("0", "nn.parallel.DistributedDataParallel(model).module", "", "not averaged"),
        ("rank", "model", "[dist.all_reduce(each.grad) for each in model.parameters()]", "began with other weights"),
        ("rank", "model", "", None),  # Each rank has a model of its own.
    ],
)
def test_replicated_weights_that_drift_apart_are_found(warm, script, tmp_path, seed, run, after, why):
    source = f"""
        import torch, torch.distributed as dist
        from torch import nn
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        torch.manual_seed({seed})
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        run, optimizer = {run}, torch.optim.SGD(model.parameters(), 0.01)
        torch.manual_seed(10 + rank)
        for step in range(20):
            optimizer.zero_grad()
            run(torch.randn(8, 4)).square().mean().backward()
            {after}
            optimizer.step()
            dist.barrier()
        dist.destroy_process_group()
    """
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = "tb-debugger", "check", "--findings", "found.json", script(source)
    for each in [warm("torch", *command, env={**meeting, "RANK": rank}) for rank in "01"]:
        each.finish()
    findings = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert [(each["rule"], why in each["text"]) for each in findings] == ([("ranks-differ", True)] if why else [])
