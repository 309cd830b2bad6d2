import numpy as np
import pytest

START = """
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
x, y = torch.randn(10, 8, 4), torch.randn(10, 8, 1)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
found["weights"] = lambda: [each.detach() for each in model.parameters()]
make_optimizer = lambda: torch.optim.Adam(model.parameters())
compute = lambda step: F.mse_loss(model(x[step]), y[step])
"""
LOOP = """
optimizer = make_optimizer()
for step in range(10):
    loss = compute(step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item().hex())
"""
ROOT_MODULE = """
class Root(nn.Module):
    def forward(self, x):
        return (x + 50).sqrt()  # origin
x[5, 3] = -100
model = nn.Sequential(Root(), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 1))
"""
LENGTH = """
x[2] = 0
model = nn.Linear(4, 3, bias=False)
def length(z):
    squares = (z * z).sum(-1)
    return squares.sqrt()  # origin
"""
# What happens on an accelerator, where the sums are read back together.
READ_LATE = """
from tb_debugger_plugin.launch.attachment import Attachment
Attachment.current.registry.loaded["torch"].tracer.reads_late = True
"""
SCALER_LOOP = """
optimizer, scaler = make_optimizer(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
for step in range(10):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = compute(step)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    print(loss.item().hex(), scaler.get_scale())
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch, index):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        print(loss.item().hex())
        return loss
    def validation_step(self, batch, index):
        self.net(batch[0][:3].clamp(-1, 1))
    def configure_optimizers(self):
        return make_optimizer()
data = torch.utils.data.DataLoader(list(zip(x, y)), batch_size=None)
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
lightning.Trainer(max_epochs=1, gradient_clip_val=1.0, **options).fit(Task(), data, data)
"""
GPT = """
from transformers import GPT2Config, GPT2LMHeadModel
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, n_positions=8))
tokens = torch.randint(50, (10, 2, 8))
labels = tokens.clone()
def compute(step):
    return model(input_ids=tokens[step], labels=labels[step]).loss  # origin
"""
KERAS = """
import keras
keras.utils.set_random_seed(0)
class Root(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(x + 50)  # origin
model = keras.Sequential([keras.Input((4,)), Root(), keras.layers.Dense(8), keras.layers.Dropout(0.2),
                          keras.layers.Dense(1)])
model.compile("adam", "mse")
fit = lambda: print(model.fit(x.flatten(0, 1).numpy(), y.flatten(0, 1).numpy(), 8, shuffle=False, verbose=0).history)
"""


@pytest.mark.parametrize("reading", ["", READ_LATE], ids=["at once", "late"])
class TestHoweverSumsAreReadBack:
    def test_a_forward_fault_names_its_line_and_its_module(self, check, reading, tmp_path):
        report = check("torch", START, reading, ROOT_MODULE, LOOP, step=5, phase="forward", op="sqrt", cause="4 of 32")
        assert report["cause"].endswith("The op is in 0.")
        assert report["chain"][-1]["op"] == "mse_loss"
        assert np.load(tmp_path / "report.npz")["input0"][3].tolist() == [-50] * 4

    def test_a_backward_fault_survives_clipping_and_names_the_forward_line(self, check, reading):
        loop = LOOP.replace(
            "    optimizer.step()", "    nn.utils.clip_grad_norm_(model.parameters(), 1)\n    optimizer.step()"
        )
        compute = "compute = lambda step: length(model(x[step])).mean()"
        check(
            "torch", START, reading, LENGTH, compute, loop, step=2, phase="backward", op="sqrt", cause="infinite at 0"
        )

    def test_an_input_overwritten_in_place_on_a_view_is_shown_as_such(self, check, reading):
        source = """
        x[4, 0, 0] = -100
        def compute(step):
            z = model(x[step]).expand(8, 4) + x[step] + 50
            z[:, :2].log_()  # origin
            return z.mean()
        """
        report = check("torch", START, reading, source, LOOP, step=4, phase="forward", op="log_")
        assert report["inputs"][0]["overwritten"]

    @pytest.mark.parametrize("foreach", [False, True])
    def test_a_fault_in_the_optimizer_is_found(self, check, reading, foreach):
        source = (
            f"x[0, :, 1] = 0\nmake_optimizer = lambda: torch.optim.Adam(model.parameters(), eps=0, foreach={foreach})"
        )
        loop = LOOP.replace("optimizer.step()", "optimizer.step()  # origin")
        report = check("torch", START, reading, source, loop, step=0, phase="optimizer", cause="8 of 32 divisors are 0")
        assert report["reached"] == "0.weight"

    @pytest.mark.parametrize(
        "mask",
        [
            "scores.masked_fill(hidden, -torch.inf)",
            "scores + torch.from_numpy(np.where(hidden.numpy(), -np.inf, 0)).float()",
            "torch.where(hidden, torch.tensor(-torch.inf), scores) / 2",
        ],
    )
    def test_a_fully_masked_row_is_blamed_and_not_its_mask(self, check, reading, mask):
        source = f"""
        x[:, :, 0] = 1; x[6, 2] = -1
        def compute(step):
            scores, hidden = model(x[step]) * x[step], x[step] < 0
            masked = {mask}
            return masked.softmax(-1).square().mean()  # origin
        """
        check("torch", START, reading, source, LOOP, step=6, phase="forward", cause="1 of 8 rows are all -Inf")


@pytest.mark.parametrize("spoil", ["x[3, 1, 1] = torch.nan", "y[3, 0] = torch.inf", "x.numpy()[3, 1, 1] = np.nan"])
def test_bad_data_is_an_input_fault(check, spoil):
    loader = "data = iter(torch.utils.data.DataLoader(list(zip(x, y)), batch_size=1))"
    compute = "compute = lambda step: (lambda a, b: F.mse_loss(model(a), b))(*next(data))"
    check("torch", START, spoil, loader, compute, LOOP, step=3, phase="input", cause="already held 1")


def test_an_update_is_traced_again_once_a_setting_leaves_the_safe_range(check):
    change = "    optimizer.param_groups[0]['lr'] = 3e38 if step == 4 else 0.01\n    optimizer.step()  # origin"
    source = "y[4] *= 100\nmake_optimizer = lambda: torch.optim.SGD(model.parameters())"
    check("torch", START, source, LOOP.replace("    optimizer.step()", change), step=4, phase="optimizer", op="add_")


def test_optimizer_state_spoiled_between_updates_is_still_caught(check):
    spoil = "    if step == 4:\n        optimizer.state[model[0].bias]['exp_avg'].numpy()[0] = np.nan\n"
    loop = LOOP.replace("    optimizer.step()", f"{spoil}    optimizer.step()  # origin")
    check("torch", START, loop, step=4, phase="optimizer", op="Adam.step", cause="its state")


@pytest.mark.parametrize("update", ["weight -= change", "weight.data = weight.data - change"])
def test_a_hand_written_update_is_the_optimizer_phase(check, update):
    source = f"""
for step in range(10):
    compute(step).backward()
    with torch.no_grad():
        for weight in model.parameters():
            change = 0.01 * weight.grad / (step - 3)  # origin
            {update}
"""
    assert check("torch", START, source, step=3, phase="optimizer", op="div")["reached"] == "0.weight"


def test_a_loop_over_bare_tensors_counts_backward_passes(check):
    source = """
weight = torch.ones(4, 1, requires_grad=True)
x[6] = 0
for step in range(10):
    (x[step] @ weight).abs().sqrt().mean().backward()  # origin
    weight.data -= 0.01 * weight.grad
"""
    check("torch", START, source, step=6, phase="backward", op="sqrt")


def test_a_weight_spoiled_after_the_update_is_not_called_clean(check):
    constraint = "    model[0].weight.data.div_(float(step != 3))  # origin"
    check("torch", START, LOOP + constraint, step=4, phase="optimizer", op="div_")


def test_a_gradient_hook_is_blamed_at_its_own_line(check):
    source = """
def compute(step):
    output = model(x[step])
    output.register_hook(
        lambda gradient: gradient / (step - 3)  # origin
    )
    return output.mean()
"""
    check("torch", START, source, LOOP, step=3, phase="backward", op="div")


@pytest.mark.parametrize("number", ["inf", "nan"])
def test_a_python_number_that_is_not_finite_is_an_input_fault(check, number):
    source = f"compute = lambda step: model(x[step]).mean() * (float('{number}') if step == 3 else 1)  # origin"
    check("torch", START, source, LOOP, step=3, phase="input")


def test_a_weight_that_was_loaded_bad_is_named(check):
    spoil = "model[2].bias.detach().numpy()[0] = np.nan"
    check("torch", START, spoil, LOOP, step=0, phase="input", cause="the weight 2.bias already held 1 NaN")


def test_preprocessing_from_many_steps_ago_is_still_blamed(check):
    source = "spread = torch.ones(10, 1, 1); spread[8] = 0\nx = x * spread / spread  # origin"
    check("torch", START, source, LOOP, step=8, phase="forward", op="div")


def test_accumulated_batches_are_one_step(check):
    loop = """
    optimizer = make_optimizer()
    for batch in range(10):
        compute(batch).backward()
        if batch % 2:
            optimizer.step()
            optimizer.zero_grad()
    """
    check("torch", START, ROOT_MODULE.replace("x[5,", "x[4,"), loop, step=2, phase="forward")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_code_names_the_forward_line(check, reentrant):
    compute = f"""
    from torch.utils.checkpoint import checkpoint
    compute = lambda step: checkpoint(length, model(x[step]), use_reentrant={reentrant}).mean()
    """
    check("torch", START, LENGTH, compute, LOOP, step=2, phase="backward", op="sqrt")


def test_a_fault_in_a_gradient_penalty_is_found_through_the_double_backward(check):
    source = """
    def compute(step):
        batch = x[step].clone().requires_grad_()
        (slope,) = torch.autograd.grad((model(batch) * (step != 3)).sum(), batch, create_graph=True)
        return slope.square().sum().sqrt()  # origin
    """
    check("torch", START, source, LOOP, step=3, phase="backward", op="sqrt")


def test_the_branch_that_where_drops_is_blamed_for_the_gradient(check):
    source = """
    def compute(step):
        z = model(x[step]) + (200 if step == 4 else 0)
        negative = z.exp() - 1  # origin
        return torch.where(z > 0, z, negative).mean()
    """
    check("torch", START, source, LOOP, step=4, phase="forward", op="exp")


def test_a_custom_functions_backward_is_blamed_at_its_forward(check):
    source = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, divisor):
            ctx.divisor = divisor
            return z * 1  # origin
        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.divisor, None
    compute = lambda step: Scale.apply(model(x[step]), 3.0 - step).mean()
    """
    check("torch", START, source, LOOP, step=3, phase="backward", op="ScaleBackward")


def test_a_scaler_does_not_excuse_a_bad_loss_and_its_skipped_steps_count(check):
    check("torch", START, ROOT_MODULE, SCALER_LOOP, step=5, phase="forward", op="sqrt")


def test_sparse_gradients_are_checked(check):
    source = """
    model = nn.Embedding(20, 4, sparse=True)
    make_optimizer = lambda: torch.optim.SparseAdam(model.parameters())
    def compute(step):
        return (model(torch.tensor([1, step])) * (step != 4)).square().sum().sqrt()  # origin
    """
    check("torch", START, source, LOOP, step=4, phase="backward")


def test_a_loop_without_an_optimizer_counts_model_calls(check):
    loop = """
    for step in range(10):
        model.zero_grad()
        compute(step).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
    """
    check("torch", START, ROOT_MODULE, loop, step=5, phase="forward")


def test_the_second_optimizers_update_belongs_to_the_next_step(check):
    loop = """
    other = nn.Linear(4, 1)
    found["weights"] = lambda: [each.detach() for each in (*model.parameters(), *other.parameters())]
    first, second = make_optimizer(), torch.optim.SGD(other.parameters(), 0.1)
    for step in range(10):
        compute(step).backward(); first.step()
        (other(x[step]).mean() / (3 - step)).backward()  # origin
        second.step()
    """
    check("torch", START, loop, step=4, phase="forward", op="div")


def test_an_optimizer_with_a_closure_is_guarded(check):
    loop = """
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for step in range(10):
        def closure():
            optimizer.zero_grad()
            loss = compute(step)
            loss.backward()
            return loss
        optimizer.step(closure)
    """
    check("torch", START, ROOT_MODULE, loop, step=5, phase="forward")


def test_a_compiled_model_is_checked_op_by_op(check):
    check(
        "torch", START, ROOT_MODULE, "model = torch.compile(model, backend='aot_eager')", LOOP, step=5, phase="forward"
    )


def test_lightnings_trainer_is_guarded(check):
    check("torch", START, ROOT_MODULE, LIGHTNING, step=5, phase="forward", op="sqrt")


def test_a_transformer_whose_labels_are_all_ignored_is_explained(check):
    check("torch", START, GPT, "labels[3] = -100", LOOP, step=3, phase="forward", cause="16 of 16 targets are ignored")


def test_keras_on_torch_is_guarded(check):
    check("keras-torch", START, KERAS, "x[5, 3] = -100; fit()", step=5, phase="forward", op="sqrt")


HEALTHY = {
    "scaler": [SCALER_LOOP],
    "fused scaler": ["make_optimizer = lambda: torch.optim.Adam(model.parameters(), fused=True)", SCALER_LOOP],
    "a NaN that reaches nothing": ["compute = lambda step: (x.log(), model(x[step]).mean())[1]", LOOP],
    "a sum that overflows": ["compute = lambda step: (model(x[step]) + 3e38).clamp(max=1).mean()", LOOP],
    "control flow and tied weights": [
        """
        model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), nn.LSTM(4, 4), nn.Dropout()])
        model[1].weight = model[0].weight
        compute = lambda step: model[3](model[2](model[int(x[step].sum() > 0)](x[step]))[0]).square().mean()
        """,
        LOOP,
    ],
    "vmap": ["compute = lambda step: torch.vmap(model)(x[step]).mean()", LOOP],
    "transformer": [GPT, LOOP],
    "lightning": [LIGHTNING],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_no_alarm_and_is_bit_identical(check_healthy, name):
    checked, plain = check_healthy("torch", START, *HEALTHY[name])
    assert checked == plain


def test_healthy_keras_on_torch_is_bit_identical(check_healthy):
    checked, plain = check_healthy("keras-torch", START, KERAS, "fit()")
    assert checked == plain
