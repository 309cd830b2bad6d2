"""A spike stops the program before its update, and is explained, in every way of training."""

import json

import numpy as np
import pytest
from support.harness import free_port

import tb_debugger_plugin as tbdbg

SPIKE = ["--break-on", "spike"]
DATA = """
import numpy as np
rng = np.random.default_rng(0)
x = rng.normal(size=(16 * 120, 6)).astype("float32")
y = (x[:, :1] + 0.3 * rng.normal(size=(len(x), 1))).astype("float32")
rate_at, passes = lambda step: 0.02, 1
"""
TORCH = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.BatchNorm1d(16), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.02)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), 16 // passes)
scaler, run = torch.amp.GradScaler("cpu", enabled={is_scaled}), {run}
for place, (inputs, targets) in enumerate(loader):
    loss = nn.functional.mse_loss(run(inputs), targets) / passes  # call
    scaler.scale(loss).backward()
    if (place + 1) % passes == 0:
        optimizer.param_groups[0]["lr"] = rate_at(place // passes)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(loss.item())
print([each.tolist() for name, each in model.state_dict().items() if "tracked" not in name])
"""
KERAS = """
import keras
from keras import layers
keras.utils.set_random_seed(0)
inner = [layers.Dense(16, "tanh", name="first"), layers.BatchNormalization(name="norm"), layers.Dense(1, name="last")]
model, optimizer = keras.Sequential([keras.Input((6,)), *inner], name="net"), keras.optimizers.SGD(0.02)
"""
FIT = """
model.compile(optimizer, "mse", jit_compile={xla})
report = keras.callbacks.LambdaCallback(
    on_train_batch_begin=lambda step, logs: optimizer.learning_rate.assign(rate_at(step)),
    on_train_batch_end=lambda step, logs: print(logs["loss"]),
)
model.fit(x, y, batch_size=16, shuffle=False, verbose=0, callbacks=[report])  # call
print([each.tolist() for each in model.get_weights()])
"""
EAGER = """
import tensorflow as tf
for step in range(len(x) // 16):
    optimizer.learning_rate.assign(rate_at(step))
    inputs, targets = tf.constant(x[16 * step :][:16]), tf.constant(y[16 * step :][:16])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(inputs, training=True) - targets) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)  # call
    print(float(loss))
print([each.tolist() for each in model.get_weights()])
"""
LINEN = """
import flax.linen as nn, jax, optax
model, optimizer = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(1)]), optax.inject_hyperparams(optax.sgd)(0.02, 0.1)
@jax.jit(donate_argnums=(0, 1))
def step(params, state, x, y):
    loss, gradients = jax.value_and_grad(lambda params: ((model.apply(params, x) - y) ** 2).mean())(params)  # call
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss
state = optimizer.init(params := model.init(jax.random.key(0), x))
for at in range(len(x) // 16):
    state.hyperparams["learning_rate"] = np.float32(rate_at(at))
    params, state, loss = step(params, state, x[16 * at :][:16], y[16 * at :][:16])
    print(loss)
print([each.tolist() for each in jax.tree.leaves(params)])
"""
PLAIN_TORCH = TORCH.format(is_scaled=False, run="model")
WAYS = {
    "torch": ("torch", PLAIN_TORCH),
    "scaled": ("torch", TORCH.format(is_scaled=True, run="model")),
    "compiled": ("torch", TORCH.format(is_scaled=False, run="torch.compile(model, backend='aot_eager')")),
    "fit": ("tensorflow", KERAS + FIT.format(xla=False)),
    "xla": ("tensorflow", KERAS + FIT.format(xla=True)),
    "eager": ("tensorflow", KERAS + EAGER),
    "keras-torch": ("keras-torch", KERAS + FIT.format(xla=False)),
    "keras-jax": ("jax", KERAS + FIT.format(xla=True)),
    "linen": ("jax", LINEN),
}
BAD_LABEL = "y[16 * 100 + 5] = 999"
RATE_JUMP = "rate_at = lambda step: 40.0 if step == 99 else 0.02"


def weights_in(printed):
    return np.concatenate([np.ravel(each) for each in json.loads(printed.splitlines()[-1])])


@pytest.mark.parametrize("way", WAYS)
def test_one_bad_example_is_named_and_skipping_it_leaves_no_trace(checked, warm, script, way):
    framework, source = WAYS[way]
    without = warm(framework, script(DATA, "x, y = (np.delete(each, np.s_[1600:1616], 0) for each in (x, y))", source))
    run = checked(framework, DATA, BAD_LABEL, source, flags=[*SPIKE, "--on-fault", "skip"], status=3)
    report, spike = run.report, run.report["spike"]
    assert (report["kind"], report["step"], report["weights_changed"]) == ("spike", 100, False)
    assert (spike["shape"], spike["measure"], spike["blame"]) == ("sudden", "loss", "data")
    assert spike["value"] == pytest.approx(999**2 / 16, rel=0.02) == report["recent"][-1]["loss"]
    assert report["examples"] == [{"row": 5, "index": None if way in ("eager", "linen") else 1605, "part": 0}]
    assert report["origin"]["source"].endswith("# call")
    assert "The learning rate is 0.02" in spike["updates"]
    assert "gradient norm" in run.text and "trained on past 1 fault" in run.text and not run.findings
    np.testing.assert_allclose(weights_in(run.printed), weights_in(without.finish()), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("way", ["torch", "fit", "eager", "keras-torch", "linen"])
def test_after_a_jump_of_the_learning_rate_the_weights_are_blamed(checked, way):
    run = checked(WAYS[way][0], DATA, RATE_JUMP, WAYS[way][1], flags=SPIKE, status=3)
    spike = run.report["spike"]
    assert (run.report["step"], len(run.printed.splitlines())) == (100, 100)
    assert (spike["blame"], run.report["examples"]) == ("weights", [])
    assert spike["tensor"].removeprefix("net/") in ("0", "2", "3", "first", "norm", "last", "layers_0", "layers_2")
    assert run.report["origin"]["layer"] == spike["tensor"]
    assert "jumped from 0.02 to 40 at step 99" in spike["updates"]


def test_in_a_divergence_the_layer_that_grew_first_is_named_with_its_step(checked):
    source = """
        import torch
        from torch import nn
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for step in range(500):
            x = torch.randn(64, 6)
            loss = nn.functional.mse_loss(model(x), x[:, :1] + torch.randn(64, 1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            model[1].weight.data *= 1.03 if step >= 100 else 1  # The norm behind it hides this from the loss.
            model[3].weight.data *= 1.05 if step >= 300 else 1
    """
    run = checked("torch", source, flags=SPIKE, status=3)
    spike = run.report["spike"]
    assert 300 < run.report["step"] < 380
    assert (spike["blame"], spike["tensor"]) == ("weights", "1")
    assert spike["value"] == run.report["recent"][-1]["loss"]
    assert 137 <= spike["tensor_since"] <= 256  # It has tripled by step 138, and step 256 is always sampled.


def test_the_rows_of_a_later_pass_are_ranked_by_their_excess(checked):
    change = "passes, y[16 * 100 + 9], y[16 * 100 + 14] = 2, 500, 999"
    report = checked("torch", DATA, change, PLAIN_TORCH, flags=SPIKE, status=3).report
    assert report["examples"] == [{"row": 6, "index": 1614, "part": 1}, {"row": 1, "index": 1609, "part": 1}]


@pytest.mark.parametrize("way", ["torch", "fit"])
def test_a_spike_of_the_gradient_alone_is_traced_to_its_example(checked, way):
    steep = {
        "torch": PLAIN_TORCH.replace(
            "nn.functional.mse_loss(run(inputs), targets)",
            "((run(inputs) - targets[:, :1]) ** 2 + (model(inputs) * targets[:, 1:]).sin()).mean()",
        ),
        "fit": WAYS["fit"][1].replace('"mse"', "lambda y, p: (p - y[:, :1]) ** 2 + keras.ops.sin(p * y[:, 1:])"),
    }
    change = "y = np.hstack([y, 0 * y]); y[1605, 1] = 1e6"
    report = checked(WAYS[way][0], DATA, change, steep[way], flags=SPIKE, status=3).report
    assert (report["step"], report["spike"]["measure"]) == (100, "gradient_norm")
    assert [each["index"] for each in report["examples"]] == [1605]


def test_under_a_trainer_the_norms_are_those_that_it_logs_from_ahead_of_its_clipping(checked):
    source = """
        import torch, transformers

        class Net(torch.nn.Linear):
            def forward(self, inputs, labels):
                return {"loss": torch.nn.functional.mse_loss(super().forward(inputs), labels)}

        class Log(transformers.TrainerCallback):
            def on_log(self, *_, logs, **__):
                print("norm", logs["grad_norm"])

        y[5] = 9999
        rows = [{"inputs": torch.tensor(one), "labels": torch.tensor(other)} for one, other in zip(x, y)]
        choices = dict(max_grad_norm=0.1, logging_steps=1, use_cpu=True, report_to="none", disable_tqdm=True)
        arguments = transformers.TrainingArguments("out", **choices)
        transformers.Trainer(Net(6, 1), arguments, train_dataset=rows, callbacks=[Log()]).train()
    """
    run = checked("torch", DATA, source, flags=SPIKE, status=3)
    logged = [float(line.split()[1]) for line in run.printed.splitlines() if line.startswith("norm")]
    *before, last = [each["gradient_norm"] for each in run.report["recent"]]
    assert before == pytest.approx(logged[-len(before) :], rel=1e-4) and last > 100 * max(before) > 10
    assert [each["index"] for each in run.report["examples"]] == [5]


def test_unless_it_is_a_reason_to_stop_a_spike_is_a_finding_and_changes_nothing(checked, warm, script):
    pieces = DATA, "y[16 * 100 + 5] = 99", PLAIN_TORCH
    plain, run = warm("torch", script(*pieces)), checked("torch", *pieces, flags=["--strict"], status=4)
    assert (run.findings["spike"]["step"], run.report) == (100, None)
    assert run.printed == plain.finish()
    assert "spike" not in checked("torch", *pieces, flags=["--spike-sensitivity", "0.001"]).findings


def test_skipping_gives_up_when_it_is_the_weights(checked):
    run = checked("torch", DATA, RATE_JUMP, PLAIN_TORCH, flags=[*SPIKE, "--on-fault", "skip"], status=3)
    assert (run.report["step"], run.report["others"][-1]["step"]) == (100, 109) and "10 faults in a row" in run.text


def test_a_nan_is_a_fault_for_whoever_asks_for_spikes(checked):
    run = checked("torch", DATA, "y[40] = np.nan", PLAIN_TORCH, flags=SPIKE, status=3)
    assert (run.report["kind"], run.report["spike"]) == ("nonfinite", None)
    assert [line.split()[0] for line in run.text.partition("learning rate\n")[2].splitlines()[:2]] == ["0", "1"]


def test_a_saved_spike_has_its_batch_and_its_timeline(checked, start_tensorboard, tmp_path):
    run = checked("torch", DATA, BAD_LABEL, PLAIN_TORCH, flags=[*SPIKE, "--save", "logs/stops"], status=3)
    stop = tbdbg.load(tmp_path / "logs/stops")
    assert stop.report["spike"] == run.report["spike"]
    assert stop.batch["labels"][5] == 999 and "3" in stop.tensors
    board = start_tensorboard()
    board.program = next(iter(board.saved_stops(1).values()))["id"]
    timeline = board.get("tab/timeline")
    assert [each["loss"]["high"] for each in timeline["spans"][:100]] == pytest.approx(
        [float(each) for each in run.printed.split()]
    )
    assert [(each["step"], each["kind"]) for each in timeline["marks"]] == [(100, "stop")]


def test_a_checked_block_raises_at_a_spike(warm, script):
    loop = script(DATA, BAD_LABEL, PLAIN_TORCH)
    source = f"""
        import runpy, tb_debugger_plugin as tbdbg
        try:
            with tbdbg.check("spike", spike_sensitivity=2):
                runpy.run_path({str(loop)!r})
        except tbdbg.Fault as fault:
            print(fault.report["kind"], fault.report["examples"][0]["index"])
    """
    assert warm("torch", script(source)).finish().endswith("spike 1605\n")


@pytest.mark.parametrize("given", [0, -1, float("nan"), float("inf"), "high", None])
def test_a_bad_sensitivity_is_refused(given):
    with pytest.raises(ValueError, match="spike_sensitivity must be a number above 0"):
        tbdbg.check("spike", spike_sensitivity=given)


def test_letting_a_spike_through_applies_it_and_keeps_watching(board, debug, warm, script):
    pieces = DATA, "y[16 * 100 + 5] = 99", PLAIN_TORCH
    plain, program = warm("torch", script(*pieces)), debug("torch", *pieces)
    board.next_stop()
    assert board.go("until_spike")["reason"] == "spike"
    assert board.value("labels", "[5]") == 99
    board.command("until_spike", let_through=True)
    assert program.finish() == plain.finish()
    assert board.wait_for_status("ended")["until_spike"]
    assert [each["kind"] for each in board.get("tab/timeline")["marks"]] == ["stop", "stop"]


def test_a_spike_on_one_rank_is_skipped_by_all(warm, script, tmp_path):
    joining = """
        import torch
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        x, y = x[rank::2], y[rank::2]
        x, y = np.tile(x, (2, 1)), np.tile(y, (2, 1))
        y[16 * 100 + 5] += 999 * rank
    """
    loop = TORCH.format(is_scaled=False, run="nn.parallel.DistributedDataParallel(model)")
    path = script(DATA, joining, loop, "print([each.tolist() for each in model.parameters()])")
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = "tb-debugger", "check", *SPIKE, "--on-fault", "skip", path
    ranks = [warm("torch", *command, env={**meeting, "RANK": rank}) for rank in "01"]
    weights = [weights_in(each.finish(3)) for each in ranks]
    assert np.array_equal(*weights) and np.abs(weights[0]).max() < 3
    report = json.loads((tmp_path / "tb-debugger-report.json").read_text())
    assert (report["origin"]["rank"], report["examples"][0]["row"]) == (1, 5)
    assert "the rank with the spike reports it" in ranks[0].stderr


def test_the_first_turn_of_another_tasks_head_is_no_spike_but_a_later_bad_batch_is(checked):
    source = """
        import torch
        from torch import nn
        torch.manual_seed(0)
        model = nn.ModuleDict(dict(trunk=nn.Linear(6, 16), small=nn.Linear(16, 1), large=nn.Linear(16, 1)))
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for step in range(700):
            x, (head, scale) = torch.randn(32, 6), ("large", 30) if step // 150 % 2 else ("small", 1)
            loss = nn.functional.mse_loss(model[head](model["trunk"](x)), x[:, :1] * (1e4 if step == 650 else scale))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    assert checked("torch", source, flags=SPIKE, status=3).report["step"] == 650
