"""Each finding on a script that has the fault, and none on its healthy twin."""

import pytest
from support.harness import ROOT, eventually

TORCH = """
import torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 16)  # first
        self.middle = nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(16, 16), between())))
        self.last = nn.Linear(16, 1)
    def forward(self, x):
        x = activation(self.first(x))  # first
        return self.last(self.middle(cut(x)))
depth, between, activation, cut, gain, bias = 1, nn.Tanh, F.relu, lambda x: x, 1, 0
trained, target_shape, kept = lambda: model.parameters(), (32, 1), lambda loss: loss.item()
{change}
model = Model()
with torch.no_grad():
    model.first.bias += bias
    for layer in model.middle[::2]:
        layer.weight *= gain
{prepare}
optimizer, total = torch.optim.Adam(trained(), 1e-4), 0
for step in range(12):
    x = torch.randn(32, 8)
    loss = F.mse_loss(model(x), x[:, 0].reshape(target_shape))  # loss
    optimizer.zero_grad()
    loss.backward()  # backward
    optimizer.step()
    total += kept(loss)
"""
KERAS = """
import keras, numpy as np, tensorflow as tf
from keras import layers
keras.utils.set_random_seed(0)
depth, between, activation, cut, gain, bias = 1, "tanh", "relu", lambda x: x, 1, 0
trained, target_shape, extra = lambda: model.trainable_weights, (32, 1), lambda step: 0
{change}
inputs = keras.Input((8,))
x = layers.Dense(16, activation, bias_initializer=keras.initializers.Constant(bias), name="first")(inputs)  # first
x = layers.Lambda(cut)(x)
for _ in range(depth):
    x = layers.Dense(16, between, kernel_initializer=keras.initializers.VarianceScaling(gain**2 / 3))(x)
model = keras.Model(inputs, layers.Dense(1)(x))
{prepare}
optimizer = keras.optimizers.Adam(1e-4)
@({decorator})
def train(x, _):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - tf.reshape(x[:, 0], target_shape)) ** 2)  # loss
    gradients = dict(zip(map(id, model.trainable_weights), tape.gradient(loss, model.trainable_weights)))
    optimizer.apply([gradients[id(each)] for each in trained()], trained())
for step in range(12):
    train(tf.random.normal((32, 8)), extra(step))  # call
"""
# The rule, the start of the tensor's name, the end of its line; then the change in PyTorch and in Keras.
FAULTS = {
    "dead_relu": ("first", "# first", "bias = -20", "bias = -20"),
    "saturated": ("first", "# first", "activation, bias = torch.tanh, 9", "activation, bias = 'tanh', 9"),
    "vanishing_gradient": ("", "", "depth, between = 10, nn.Sigmoid", "depth, between = 10, 'sigmoid'"),
    "exploding_gradient": ("", "", "depth, between, gain = 6, nn.Identity, 8", "depth, between, gain = 6, None, 8"),
    "no_gradient": ("first", "# first", "cut = torch.detach", "cut = tf.stop_gradient"),
    "never_changes": (
        "first", "# first", "trained = lambda: list(model.parameters())[2:]",
        "trained = lambda: model.trainable_weights[2:]",
    ),
    "broadcast_loss": ("loss", "# loss", "target_shape = (32,)", "target_shape = (32,)"),
    "growing_graph": ("step.start", "# backward", "kept = lambda loss: loss", None),
    "retracing": ("step.start", "# call", None, "extra = lambda step: step"),
}  # fmt: skip
WAYS = {"torch": None, "eager": "lambda f: f", "graph": "tf.function"}
CASES = [
    (way, rule)
    for rule, (*_, in_torch, in_keras) in FAULTS.items()
    for way in WAYS
    if (in_torch if way == "torch" else in_keras) and (way, rule) != ("eager", "retracing")
]


def health_of(board, program):
    """Keeps the Health view open until the program ends."""
    board.next_stop()
    board.get("tab/health")
    board.command("continue")
    eventually(lambda: board.get("tab/health") and board.state()["program"]["status"] != "running")
    program.finish()
    assert "debugger failed" not in program.stderr
    return board.get("tab/health")


def run(board, debug, way, change="", prepare=""):
    source = (TORCH if way == "torch" else KERAS).format(change=change, prepare=prepare, decorator=WAYS[way])
    return health_of(board, debug("torch" if way == "torch" else "tensorflow", source))


@pytest.mark.parametrize(("way", "rule"), CASES)
def test_a_fault_is_found_with_its_layer_and_line_and_can_become_a_breakpoint(board, debug, way, rule):
    tensor, comment, in_torch, in_keras = FAULTS[rule]
    findings = run(board, debug, way, in_torch if way == "torch" else in_keras)["findings"]
    finding = next(each for each in findings if each["rule"] == rule)
    assert finding["tensor"].startswith(tensor)
    assert board.source_line([finding["line"]]).endswith(comment)
    board.post("edit_breakpoints", add=[finding["breakpoint"]])
    assert board.get("tab/breakpoints")["breakpoints"] == [finding["breakpoint"]]


@pytest.mark.parametrize("way", WAYS)
def test_the_healthy_twin_raises_nothing_and_its_measures_are_plausible(board, debug, way):
    health = run(board, debug, way)
    assert health["findings"] == []
    assert health["steps"][:4] == [0, 1, 2, 3]
    first = health["rows"][0]
    assert first["layer"] == "first"
    assert 0.2 < first["activation_scale"][1] < 2 and first["gradient_norm"][1] > 0
    assert 1e-5 < first["update_ratio"][1] < 1e-3
    assert first["zeros"][1] == pytest.approx(0.5, abs=0.15)


def test_traces_that_take_turns_are_not_retracing(board, debug):
    assert run(board, debug, "graph", "extra = lambda step: step % 6")["findings"] == []


def test_the_gradient_that_piles_up_on_a_forgotten_weight_does_not_make_the_others_vanish(board, debug):
    forget = "trained = lambda: list(model.parameters())[2:]"
    pile = "model.first.weight.grad = torch.full_like(model.first.weight, 1e4)"
    rules = {each["rule"] for each in run(board, debug, "torch", forget, pile)["findings"]}
    assert "never_changes" in rules and "vanishing_gradient" not in rules


@pytest.mark.parametrize("way", WAYS)
def test_frozen_layers_raise_nothing(board, debug, way):
    freeze = "model.first.requires_grad_(False)" if way == "torch" else "model.get_layer('first').trainable = False"
    assert run(board, debug, way, prepare=freeze)["findings"] == []


@pytest.mark.parametrize(("framework", "demo"), [("torch", "torch_digits.py"), ("tensorflow", "keras_digits.py")])
def test_the_demos_without_their_bugs_raise_nothing(board, warm, framework, demo):
    command = "tb-debugger", "run", "--address", board.address, ROOT / "demos" / demo, "--fixed", "--steps=1000"
    health = health_of(board, warm(framework, *command))
    assert len(health["steps"]) > 4
    assert health["findings"] == []


def test_nothing_is_sampled_unless_it_is_asked_for(board, debug):
    debug("torch", TORCH.format(change="bias = -20", prepare=""), flags=["--no-wait"]).finish()
    assert board.get("tab/health")["steps"] == []
