"""`check` tells a program that dies of a NaN from one that skips it, and from one that it could not see."""

import pytest
from torch_pieces import LENGTH, LIGHTNING, LOOP, ROOT_MODULE, SCALER_LOOP, START


@pytest.fixture(params=[[], ["--trace-ops"]], ids=["replayed", "traced"])
def flags(request):
    return request.param


def before(line, added):
    return LOOP.replace(f"    {line}", f"    {added}\n    {line}")


DEATHS = {
    "a distribution": [
        "compute = lambda step: torch.distributions.Categorical(logits=model(x[step]).T).entropy().mean()"
    ],
    "a loss": ["compute = lambda step: nn.BCELoss()(model(x[step]).sigmoid(), y[step].sigmoid())"],
    "sampling": ["compute = lambda step: (out := model(x[step]))[out.T.softmax(-1).multinomial(1)].mean()"],
    "a module's assertion": [
        "model[-1].register_forward_pre_hook(lambda _, z: None if z[0].isfinite().all() else exec('assert 0, \"NaN\"'))"
    ],
}
EXITS = [
    "if not np.isfinite(loss.item()): raise SystemExit(1)",
    "if loss.isnan(): raise SystemExit",
    "assert loss < 100",
    "if float(loss) != float(loss): raise RuntimeError('giving up')",
]


@pytest.mark.parametrize("name", DEATHS)
def test_a_library_that_raises_on_a_nan_is_a_fault(check, name):
    report = check("torch", START, ROOT_MODULE, *DEATHS[name], LOOP, step=5, phase="forward", op="sqrt")
    assert "The program ended with" in report["text"]


@pytest.mark.parametrize("line", EXITS)
def test_a_script_that_gives_up_on_a_bad_loss_is_a_fault(check, line):
    check("torch", START, ROOT_MODULE, before("optimizer.zero_grad()", line), step=5, phase="forward", op="sqrt")


def test_strict_clipping_is_a_fault(check):
    loop = before("optimizer.step()", "nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)")
    compute = "compute = lambda step: length(model(x[step])).mean()"
    check("torch", START, LENGTH, compute, loop, step=2, phase="backward", op="sqrt")


@pytest.mark.parametrize(
    ("line", "status"),
    [("open('loss=nan/model.pt')", 1), ("x[step] @ x[step]", 1), ("{}[step]", 1), ("raise SystemExit(7)", 7)],
)
def test_an_unrelated_error_keeps_its_status(check_quietly, line, status):
    masked = "compute = lambda step: (model(x[step]) + torch.tensor([0, -torch.inf])).softmax(-1).mean()"
    written = check_quietly(
        "torch", START, masked, before("optimizer.zero_grad()", f"if step == 4: {line}"), status=status
    )
    assert written["findings"] == []


SKIPS = {
    "by its value": before("optimizer.zero_grad()", "if np.isnan(loss.item()): continue"),
    "by a test": before("optimizer.zero_grad()", "if not torch.isfinite(loss): continue"),
    "by a comparison": before("optimizer.zero_grad()", "if not loss < 100: continue"),
    "by the outputs": before("loss = compute(step)", "if model(x[step]).isnan().any(): continue"),
    "after the backward pass": before("optimizer.step()", "if loss.isnan(): continue"),
    "by the gradients' norm": before(
        "optimizer.step()", "if not nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite(): model.zero_grad()"
    ),
}


@pytest.mark.parametrize("name", SKIPS)
def test_batches_that_the_script_skips_are_one_finding_with_a_count(check_quietly, name):
    source = ROOT_MODULE.replace("nn.BatchNorm1d(8), ", "") + "x[6, 0] = x[9, 0] = -100"
    (finding,) = check_quietly("torch", START, source, SKIPS[name])["findings"]
    assert (finding["step"], finding["count"], finding["layer"]) == (5, 3, "0")
    assert "square root of a negative number" in finding["text"]


def test_batches_that_are_skipped_ahead_of_the_model_are_counted(check_quietly):
    loop = """
    x[3:6, 0, 0] = -100
    optimizer = make_optimizer()
    for step in range(10):
        rows = (x[step] + 50).log()  # origin
        if rows.isnan().any():
            continue
        model(rows).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    assert [each["count"] for each in check_quietly("torch", START, loop)["findings"]] == [3]


@pytest.mark.parametrize(
    "add", ["total += loss.item()", "total += loss", "total = total + loss * 8", "losses.append(loss)"]
)
def test_a_validation_loss_is_a_finding_however_it_is_added_up(check_quietly, add):
    validate = f"""
y[[2, 9], 0] = 0
def relative(step):
    return (model(x[step]).abs() / y[step].abs()).mean()  # origin
def validate():
    total, losses = 0, []
    model.eval()
    with torch.no_grad():
        for batch in range(10):
            loss = relative(batch)
            {add}
    model.train()
    print(float(total + sum(losses)))
"""
    written = check_quietly("torch", START, validate, LOOP + "    if step in (3, 9): validate()")
    (finding,) = written["findings"]
    assert (finding["step"], finding["count"]) == (4, 4) and "an evaluation batch" in finding["text"]
    assert "checked 10 updates and 20 evaluation batches" in written["text"].splitlines()[-1]


def test_a_loss_that_lightning_only_logs_is_a_finding(check_quietly):
    validation = """        loss = (self.net(batch[0]) / (index - 3)).mean()  # origin
        self.log("loss", loss, batch_size=8)"""
    source = LIGHTNING.replace("        self.net(batch[0][:3].clamp(-1, 1))", validation)
    assert [each["count"] for each in check_quietly("torch", START, source)["findings"]] == [1]


def test_a_loss_that_is_printed_and_then_applied_is_a_fault_and_no_finding(check):
    report = check("torch", START, ROOT_MODULE, before("optimizer.zero_grad()", "loss.item()"), step=5, phase="forward")
    assert "finding" not in report["text"]


QUIET = {
    "a scaler's overflows": [
        SCALER_LOOP.replace(
            "nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
            "nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()",
        )
    ],
    "missing targets that are masked first": [
        "y[:, 0] = torch.nan",
        "compute = lambda step: F.mse_loss(model(x[step])[keep := ~y[step].isnan()], y[step][keep])",
        LOOP,
    ],
    "a guarded mean and a best loss": [
        """
        best = torch.tensor(torch.inf)
        def validate():
            with torch.no_grad():
                loss = (model(x[0])[:0].mean()).nan_to_num()
            print(best.item(), bool(loss < best), bool(best.isfinite()))
        """,
        LOOP + "    validate()",
    ],
}


@pytest.mark.parametrize("name", QUIET)
def test_what_a_healthy_program_does_with_nans_is_no_finding(check_quietly, name):
    written = check_quietly("torch", START, *QUIET[name], more_flags=["--strict"])
    assert written["findings"] == written["gaps"] == []


GAPS = {
    "forked": """
        worker = torch.multiprocessing.get_context("fork").Process(target=lambda: compute(0).backward())
        torch.set_num_threads(1); worker.start(); worker.join()
    """,
    "torch.func": """
        weights = dict(model.named_parameters())
        gradients = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, x[0]).mean())(weights)
    """,
    "CUDA graph": """
        try:
            torch.cuda.CUDAGraph.replay(None)
        except Exception:
            pass
    """,
}


@pytest.mark.parametrize("name", GAPS)
@pytest.mark.parametrize("flags", [[]])
def test_training_that_was_not_seen_is_a_gap_beside_any_number_of_checked_steps(check_quietly, name):
    written = check_quietly("torch", START, GAPS[name], LOOP, more_flags=["--strict"], status=4)
    assert [name in gap for gap in written["gaps"]] == [True] and "not checked in full" in written["text"]


def test_a_run_whose_every_update_a_scaler_skipped_is_not_clean(check_quietly):
    compute = "compute = lambda step: length(model(x[2]).float()).mean()"
    written = check_quietly("torch", START, LENGTH, compute, SCALER_LOOP)
    assert "skipped every update" in written["gaps"][0] and "a loss scaler skipped 10" in written["text"]


@pytest.mark.parametrize(("ending", "status"), [("", 4), ("raise SystemExit(0)", 4), ("raise SystemExit(9)", 9)])
def test_strict_turns_a_finding_into_status_4_unless_the_script_has_failed(check_quietly, ending, status):
    source = ROOT_MODULE.replace("nn.BatchNorm1d(8), ", "")
    assert check_quietly("torch", START, source, SKIPS["by a test"], ending, more_flags=["--strict"], status=status)[
        "findings"
    ]
