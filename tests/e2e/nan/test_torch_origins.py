import numpy as np
import pytest
from support.simulated_gpu import AS_IF_ON_DEVICE
from torch_pieces import GPT, KERAS, LENGTH, LIGHTNING, LOOP, ROOT_MODULE, SCALER_LOOP, START


@pytest.fixture(params=[[], ["--trace-ops"]], ids=["replayed", "traced"])
def flags(request):
    return request.param


@pytest.mark.parametrize("reading", ["", AS_IF_ON_DEVICE], ids=["at once", "late"])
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


def test_optimizer_state_spoiled_past_pytorch_is_caught_at_the_next_step(check):
    spoil = "    if step == 4:\n        optimizer.state[model[0].bias]['exp_avg'].numpy()[0] = np.nan\n"
    loop = LOOP.replace("    optimizer.step()", f"{spoil}    optimizer.step()  # origin")
    check("torch", START, loop, step=5, phase="optimizer", op="Adam.step", cause="its state")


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


def test_a_custom_functions_backward_is_blamed_at_its_own_line(check):
    source = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, divisor):
            ctx.divisor = divisor
            return z * 1
        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.divisor, None  # origin
    compute = lambda step: Scale.apply(model(x[step]), 3.0 - step).mean()
    """
    check("torch", START, source, LOOP, step=3, phase="backward", op="div")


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


def test_a_fault_in_a_compiled_model_has_its_line(check):
    check(
        "torch", START, ROOT_MODULE, "model = torch.compile(model, backend='aot_eager')", LOOP, step=5, phase="forward"
    )


def test_lightnings_trainer_is_guarded(check):
    check("torch", START, ROOT_MODULE, LIGHTNING, step=5, phase="forward", op="sqrt")


def test_a_transformer_whose_labels_are_all_ignored_is_explained(check):
    check("torch", START, GPT, "labels[3] = -100", LOOP, step=3, phase="forward", cause="16 of 16 targets are ignored")


def test_keras_on_torch_is_guarded(check):
    check("keras-torch", START, KERAS, "x[5, 3] = -100; fit()", step=5, phase="forward", op="sqrt")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("norm", ["nn.BatchNorm1d(8)", "nn.InstanceNorm1d(8, track_running_stats=True)"])
def test_an_inf_that_enters_a_norm_is_blamed_on_the_op_that_made_it(check, norm, dtype):
    source = f"""
    x = x.abs().to(torch.{dtype}); x[3, 0, 0] = 0
    model = nn.Sequential({norm}, nn.Linear(4, 1)).to(x.dtype)
    compute = lambda step: model(x[step].log().expand(2, 8, 4)).mean()  # origin
    """
    check("torch", START, source, LOOP, step=3, phase="forward", op="log")


@pytest.mark.parametrize(("is_frozen", "step"), [(True, 6), (False, 0)])
def test_a_nan_that_a_weight_came_with_names_the_weight_and_the_row(check, is_frozen, step):
    source = f"""
    table = np.ones((20, 4), "float32"); table[6, 1] = np.nan
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.tensor(table), freeze={is_frozen}), nn.Linear(4, 1))
    compute = lambda step: model(torch.tensor([0, step])).mean()
    """
    cause = "the weight 0.weight already held 1 NaN among 80 elements, in row 6"
    check("torch", START, source, LOOP, step=step, phase="input", cause=cause)


def test_a_kernel_that_writes_past_the_dispatcher_is_blamed_where_its_output_is_allocated(check):
    source = """
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            out = torch.empty_like(z)  # origin
            np.sqrt(z.detach().numpy(), out=out.numpy())
            return out
        @staticmethod
        def backward(ctx, gradient):
            return gradient
    compute = lambda step: Root.apply(model(x[step]) + (9 if step != 4 else -9)).mean()
    """
    check("torch", START, source, LOOP, step=4, phase="forward", cause="bypasses PyTorch's dispatcher")


@pytest.mark.parametrize("beside", ["", "model = torch.compile(model, backend='eager')"], ids=["alone", "compiled"])
def test_a_fault_behind_torch_cond_is_found(check, beside):
    source = """
    def compute(step):
        z = torch.cond(x[step].sum() > 0, torch.sin, torch.cos, (model(x[step]),))
        return (z + (9 if step != 1 else -9)).sqrt().mean()  # origin
    """
    check("torch", START, beside, source, LOOP, step=1, phase="forward", op="sqrt")


def test_a_function_that_is_run_past_the_tracer_in_an_update_can_still_be_the_origin(check):
    source = """
    class Scaled(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            size = torch.linalg.vector_norm(torch.full((4,), 3e38 if step == 3 else 1.0))  # origin
            model[0].weight.mul_(size / 2)
    make_optimizer = lambda: Scaled(model.parameters())
    """
    check("torch", START, source, LOOP, step=3, phase="optimizer", op="linalg_vector_norm")


def test_an_op_on_a_jagged_tensor_is_seen(check):
    source = """
    def compute(step):
        rows = torch.nested.nested_tensor_from_jagged(model(x[step]), torch.tensor([0, 3, 8]))
        return (rows + (9 if step != 4 else -9)).sqrt().values().mean()  # origin
    """
    check("torch", START, source, LOOP, step=4, phase="forward", op="sqrt")


def test_a_scaler_stops_being_an_excuse_once_its_scale_is_spent(check):
    loop = SCALER_LOOP.replace("range(10)", "range(150)").replace("compute(step)", "compute(2)")
    compute = "compute = lambda step: length(model(x[step]).float()).mean()"
    check("torch", START, LENGTH, compute, loop, step=20, phase="backward", op="sqrt", cause="has skipped 21 steps")


DATASET = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        row = torch.rand(4) * (index != 13)
        {}
        return row, torch.ones(1)
def collate(pairs):
    rows, targets = torch.utils.data.default_collate(pairs)
    {}
    return rows, targets
data = iter(torch.utils.data.DataLoader(Rows(), 4, sampler=range(39, -1, -1), collate_fn=collate, num_workers={}))
compute = lambda step: (lambda a, b: F.mse_loss(model(a.double().float()), b))(*next(data))
"""


@pytest.mark.parametrize(
    ("in_dataset", "in_collate", "op"),
    [
        ("row = row / row.sum()  # origin", "", "div"),
        ("row = torch.from_numpy(np.log(row.numpy()))  # origin", "", "numpy.log"),
        ("", "rows = rows.log()  # origin", "log"),
    ],
)
def test_a_fault_in_a_loader_names_its_line_and_its_example(check, in_dataset, in_collate, op):
    source = DATASET.format(in_dataset, in_collate, 0)
    report = check("torch", START, source, LOOP, step=6, phase="input", op=op)
    assert "example 13 of the DataLoader over Rows" in report["examples_note"]


def test_a_fault_in_a_worker_names_the_loader_and_the_example(check):
    report = check("torch", START, DATASET.format("row = row.log()", "", 2), LOOP, step=6, phase="input")
    assert (
        "example 13 of the DataLoader over Rows" in report["examples_note"] and "No op computed" not in report["cause"]
    )


def test_a_fault_in_an_iterable_dataset_names_its_line(check):
    source = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for index in range(40):
                yield torch.full((4,), 13.0 - index).reciprocal()  # origin
    data = iter(torch.utils.data.DataLoader(Stream(), 4))
    compute = lambda step: model(next(data).clone() * 0).mean()
    """
    check("torch", START, source, LOOP, step=3, phase="input", op="reciprocal")


MISTAKES = {
    "labels that are ignored by a positive index": (
        """
        model = nn.Linear(4, 3)
        def compute(step):
            return F.cross_entropy(model(x[step]), torch.full((8,), int(step != 4)), ignore_index=0)  # origin
        """,
        "forward",
        "every label is ignored",
    ),
    "a CTC input that is too short for its repeats": (
        """
        model = nn.Linear(4, 3)
        def compute(step):
            scores, text = model(x[step])[:, None].log_softmax(-1), torch.tensor([[1, 1, 2]])
            return F.ctc_loss(scores, text, [8 if step != 4 else 3], [3])  # origin
        """,
        "forward",
        "an input length of 3 where the target needs 4",
    ),
    "repeated eigenvalues": (
        """
        model = nn.Linear(4, 3)
        def compute(step):
            z = model(x[step]) * (step != 4)
            return torch.linalg.eigh(z.T @ z + torch.eye(3))[1][0].abs().sum()  # origin
        """,
        "backward",
        "repeated eigenvalues",
    ),
    "a mask after the op": (
        """
        y[4, 2] = torch.nan
        compute = lambda step: (model(x[step]) - y[step]).square()[~y[step].isnan()].mean()
        """,
        "input",
        "a mask or a selection drops these elements later",
    ),
    "divergence": (
        """
        model, x = nn.Linear(4, 1), x * 300
        make_optimizer = lambda: torch.optim.SGD(model.parameters(), 0.1)
        """,
        "forward",
        "Training has diverged",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_mistake_is_named_with_its_remedy(check, name):
    source, phase, cause = MISTAKES[name]
    report = check("torch", START, source, LOOP, step=4, phase=phase, cause=cause)
    assert f"Remedy: {report['remedy']}" in report["text"]


def test_under_a_trainer_the_layer_and_the_librarys_line_are_given(check):
    source = """
    from transformers import Trainer, TrainingArguments
    data = [{"input_ids": each[0], "labels": label[0]} for each, label in zip(tokens, labels)]
    arguments = TrainingArguments("out", per_device_train_batch_size=1, use_cpu=True, report_to="none",
                                  save_strategy="no", disable_tqdm=True)
    model.transformer.h[1].ln_2.eps = -1e9
    Trainer(model, arguments, train_dataset=data).train()  # origin
    """
    report = check("torch", START, GPT.replace("  # origin", ""), source, step=0, phase="forward")
    origin = report["origin"]
    assert origin["layer"] == "transformer.h.1.ln_2" and origin["library"]["file"].endswith("modeling_gpt2.py")
    assert "self.ln_2(hidden_states)" in report["text"] and "> modeling_gpt2.py:" in report["text"]
    assert any("trainer.py" in frame for frame in origin["stack"])


def test_the_source_is_quoted_as_it_ran(check, script):
    script("def root(z):\n    return z.sqrt()", name="helper.py")
    source = """
    import pathlib, sys
    sys.path.insert(0, f"../{pathlib.Path.cwd().name}")
    import helper
    pathlib.Path("helper.py").write_text("# A new first line.\\n# And another.\\n")
    compute = lambda step: helper.root(model(x[step]) + (9 if step != 4 else -9)).mean()
    """
    report = check("torch", START, source, LOOP, step=4, phase="forward")
    assert report["origin"]["source"] == "return z.sqrt()" and "    return z.sqrt()" in report["text"]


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
