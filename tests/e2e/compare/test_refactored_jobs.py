"""The runs differ in their structure or their schedule, which `diff` has to see through."""

import pytest
from compared_jobs import DATA, DROPOUT, PLANTS, REORDERED, at_step, line_named

SEQUENTIAL = DATA + """
import torch
from torch import nn
torch.manual_seed(1)
layers = [nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)]
model = nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(8):
    optimizer.zero_grad()
    for rows in order[8 * step : 8 * step + 8].reshape(1, -1):
        loss = nn.functional.cross_entropy(model(torch.tensor(x[rows])), torch.tensor(y[rows]).long())
        (loss * len(rows) / 8).backward()
    optimizer.step()
"""  # fmt: skip
PADDED = {"Sequential(*layers)": "Sequential(layers[0], nn.Identity(), nn.Dropout(0.0), *layers[1:])"}
RENAMED = {"self.hidden": "self.first", "self.norm": "self.scale", "self.act": "self.kink", "self.head": "self.last"}
DDP = """torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.compile(nn.parallel.DistributedDataParallel(Model()), backend="eager")"""
VALIDATION = """model.eval(); [model(torch.tensor(x[at : at + 5])) for at in range(3)]; model.train()"""


def test_renamed_layers_are_matched_and_named_as_each_run_has_them(baseline, record, diff):
    assert diff(baseline("torch"), record("torch", RENAMED)).report["identical"]
    answer = diff(baseline("torch"), record("torch", RENAMED, PLANTS["activation"].edits))
    assert (answer.report["details"]["a"]["tensor"], answer.where[2]) == ("act", "kink")
    assert "It is a ReLU in A and a GELU in B." in answer.text and "hidden.weight is first.weight in B" in answer.text


def test_a_model_in_ddp_and_compiled_is_the_same_model(baseline, record, diff):
    answer = diff(baseline("torch"), record("torch", {"model = Model()": DDP}))
    assert "The runs are bit-identical." in answer.text and "B: torch.compile was off" in answer.text


def test_layers_that_shift_the_numbers_of_a_sequential_are_listed_and_passed_over(record, diff):
    plain = record("torch", source=SEQUENTIAL)
    for answer, run in [
        (diff(plain, padded := record("torch", PADDED, source=SEQUENTIAL)), "B"),
        (diff(padded, plain), "A"),
    ]:
        assert answer.report["identical"]
        assert answer.report["sections"][f"Not matched in {run}"] == ["1 (Identity, [8, 16])", "2 (Dropout, [8, 16])"]

    answer = diff(plain, record("torch", {"(*layers)": "(*layers[:2], nn.Tanh(), *layers[2:])"}, source=SEQUENTIAL))
    assert (answer.report["details"]["a"]["tensor"], answer.where[2]) == ("2", "3")
    assert "Only B has the layer 2 " in answer.text and "The layer's input differed already" in answer.text


def test_a_change_between_layers_is_blamed_on_the_code_ahead_of_the_next(baseline, record, diff):
    answer = diff(baseline("torch"), changed := record("torch", {"self.head(x)": "self.head(x.tanh())"}))
    assert (answer.where, answer.report["first"]["line"]) == (
        (0, "forward", "head"),
        line_named(changed.source, "head"),
    )
    assert "The code ahead of this layer computes something else." in answer.text
    assert "The last tensor that agreed is shift" in answer.text


def test_accumulation_is_compared_with_one_batch(record, diff):
    whole, split = record("torch", source=SEQUENTIAL), {"reshape(1, -1)": "reshape(2, -1)"}
    answer = diff(whole, record("torch", split, source=SEQUENTIAL))
    assert answer.status == 0 and "different numbers of passes" in answer.text
    answer = diff(whole, record("torch", split, {" * len(rows) / 8": ""}, source=SEQUENTIAL))
    assert answer.where[:2] == (0, "backward") and "B's gradient is 2 times A's" in answer.text


def test_validation_and_a_call_ahead_of_the_optimizer_change_nothing(baseline, record, diff):
    edits = at_step(0, VALIDATION), at_step(1, VALIDATION)
    answer = diff(baseline("torch"), record("torch", *edits))
    assert "The runs are bit-identical." in answer.text and "steps 0 to 2" in answer.text
    for calls in (1, 5):
        early = {"model = Model()": f"model = Model(); [model(torch.tensor(x)) for _ in range({calls})]"}
        assert "The runs are bit-identical." in diff(baseline("torch"), record("torch", early)).text


def test_a_model_that_is_left_in_eval_mode_is_caught_at_its_dropout(record, diff):
    answer = diff(record("torch", DROPOUT), record("torch", DROPOUT, at_step(1, "model.eval()")))
    assert answer.where == (1, "forward", "drop") and "Only A draws random numbers here" in answer.text


@pytest.mark.parametrize(
    ("edits", "where", "words"),
    [
        ({"1e-2": "3e-2"}, (0, "optimizer", "hidden.weight"), "B's update is 3 times A's"),
        ({"    optimizer.zero_grad()\n": ""}, (1, "backward", "hidden.weight.grad"), "Look at zero_grad"),
        ({".long())": ".long(), label_smoothing=0.1)"}, (0, "forward", "loss"), "leads to this loss"),
        ({"y[rows]": "y[rows[::-1]]"}, (0, "input", "labels"), "in another order"),
        ({"AdamW(model.": "AdamW(model.head."}, (0, "backward", "hidden.weight.grad"), "optimizer was not given it"),
        (at_step(1, "model.head.bias.data += 1"), (1, "initial", "head.bias"), "changed them after the update"),
        ({"x * 3 + x * 0.7": "x * 3.7 + (x - 1).log() * 0"}, (0, "forward", "shift"), "NaN or Inf: 0 in A and "),
        ({"Linear(12, 32)": "Linear(12, 48)", "(32": "(48"}, (0, "initial", "hidden.weight"), "[48, 12] in B"),
    ],
    ids=["rate", "zero_grad", "loss", "labels", "optimizer's weights", "edit", "NaN", "width"],
)
def test_other_everyday_bugs_are_found(baseline, record, diff, edits, where, words):
    answer = diff(baseline("torch"), record("torch", edits))
    assert answer.where == where and words in answer.text


def test_a_resumed_run_is_laid_beside_the_steps_that_it_repeats(record, diff):
    save = at_step(4, 'torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")')
    whole = record("torch", save, steps="3:7")
    load = 'weights, state = torch.load("checkpoint.pt"); model.load_state_dict(weights)\n{}\nfor step in range(4, 8):'
    resumed = diff(whole, record("torch", {"for step in range(8):": load.format("optimizer.load_state_dict(state)")}))
    assert resumed.report["identical"] and "in steps 4 to 6 of A and steps 0 to 2 of B" in resumed.text

    answer = diff(whole, record("torch", {"for step in range(8):": load.format("")}))
    assert (answer.report["details"]["a"]["step"], answer.where[:2]) == (4, (0, "optimizer"))
    assert "Was its state lost at a resume?" in answer.text


def test_a_loss_scale_is_no_difference(baseline, record, diff):
    scaled = {
        "optimizer = make": 'scaler = torch.amp.GradScaler("cpu", 256.0)\noptimizer = make',
        "    logits = model(": '    with torch.autocast("cpu", torch.float16): logits = model(',
        "loss.backward()": "scaler.scale(loss).backward()",
        "optimizer.step()": "scaler.step(optimizer); scaler.update()",
    }
    assert diff(baseline("torch"), record("torch", scaled)).status == 0


def test_a_bias_that_only_rounding_moves_is_no_difference(record, diff):
    """Ahead of a batch normalisation its gradient is 0 but for rounding, which Adam turns into steps."""
    normed = {"nn.LayerNorm": "nn.BatchNorm1d"}
    first = record("torch", normed, steps="8")
    assert diff(first, record("torch", normed, REORDERED, steps="8")).status == 0
    assert diff(first, record("torch", normed, REORDERED, PLANTS["weight decay"].edits)).where[:2] == (0, "optimizer")
    assert diff(first, record("torch", normed, {"eps=1e-5": "momentum=0.2"})).where[2] == "norm.running_mean"


def test_updates_without_an_optimizer_are_recorded(record, diff):
    by_hand = {
        "optimizer = make_optimizer()\n": "",
        "optimizer.zero_grad()": "model.zero_grad()",
        "optimizer.step()": "[each.data.sub_(0.1 * each.grad) for each in model.parameters()]",
    }
    with_sgd = record("torch", {"AdamW(model.parameters(), 1e-2": "SGD(model.parameters(), 0.1"})
    assert diff(with_sgd, record("torch", by_hand)).status == 0
    assert diff(with_sgd, record("torch", by_hand, {"0.1 * each": "0.2 * each"})).where[:2] == (0, "optimizer")


def test_a_tolerance_lets_a_small_difference_pass(baseline, record, diff):
    changed = record("torch", {"=1e-5": "=1e-4"})
    assert diff(baseline("torch"), changed, tolerance=1e-5).where == (0, "forward", "norm")
    answer = diff(baseline("torch"), changed, tolerance=1e-3)
    assert answer.status == 0 and "No difference beyond the tolerance of 0.001" in answer.text


def test_weights_in_bfloat16_are_no_difference_but_lost_updates_are_said(record, diff):
    slow, halved = {"1e-2": "1e-3"}, {"Model()": "Model().bfloat16()", "x[rows])": "x[rows]).bfloat16()"}
    answer = diff(record("torch", slow), record("torch", slow, halved))
    assert answer.status == 0 and "In B, norm.weight never changed" in answer.text


def test_a_model_that_is_built_again_and_loaded_within_a_run_is_the_same_model(baseline, record, diff):
    again = (
        "old = model.state_dict(), optimizer.state_dict(); model = Model(); optimizer = make_optimizer(); "
        "model.load_state_dict(old[0])"
    )
    assert diff(baseline("torch"), record("torch", at_step(1, f"{again}; optimizer.load_state_dict(old[1])"))).report[
        "identical"
    ]
    assert diff(baseline("torch"), record("torch", at_step(1, again))).where == (1, "optimizer", "hidden.weight")


def test_watched_tensors_stand_in_for_layers_in_bare_jax(record, diff):
    source = """
import jax, tb_debugger_plugin as tbdbg
def loss(w, x):
    hidden = jax.nn.relu(x @ w)
    tbdbg.watch("hidden", hidden)  # watch
    return hidden.sum() ** 2
train = jax.jit(lambda w, x: w - 0.01 * jax.grad(loss)(w, x))
w = jax.numpy.eye(3)
for step in range(5):
    w = train(w, jax.numpy.arange(6.0).reshape(2, 3) - step)
"""
    answer = diff(record("jax", source=source), record("jax", {"relu": "gelu"}, source=source))
    assert (answer.where, answer.report["first"]["line"]) == ((0, "forward", "hidden"), line_named(source, "watch"))


def test_in_bare_jax_a_small_weight_is_not_measured_against_a_large_one(record, diff):
    source = """
import jax
weights = {"large": jax.numpy.full(3, 1e4), "small": jax.numpy.full(3, 1.0)}
gradient = jax.grad(lambda weights: sum((each**2).sum() for each in weights.values()))
train = jax.jit(lambda weights: jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradient(weights)))
for step in range(5):
    weights = train(weights)
"""
    answer = diff(*(record("jax", *edits, source=source, steps="1:3") for edits in ([], [{"1.0)": "1.01)"}])))
    assert answer.where == (1, "initial", "small") and "parted before the recordings begin" in answer.text
