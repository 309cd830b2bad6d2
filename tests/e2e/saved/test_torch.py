"""A saved stop of PyTorch is compared with what the program itself computed."""

import numpy as np
import pytest
from torch_cases import BAD_GRADIENT, DIGITS, run_cases

import tb_debugger_plugin as tbdbg

# The program notes each pass's loss, and its state as each step begins.
NOTING = """
def bits(tensor):
    return tensor.detach().double().flatten().numpy().tobytes().hex() if torch.is_tensor(tensor) else repr(tensor)
def state_of(model, optimizer):
    slots = [{key: bits(each) for key, each in optimizer.state.get(w, {}).items()} for w in model.parameters()]
    groups = [{key: bits(each) for key, each in group.items() if key != "params"} for group in optimizer.param_groups]
    modes = [each.training for each in inner(model).modules()], [each.requires_grad for each in model.parameters()]
    return [[bits(each) for each in (*model.parameters(), *model.buffers())], slots, groups, modes]
inner = lambda model: getattr(model, "module", getattr(model, "_orig_mod", model))
passes, prepare, rebuild, each_step = 1, lambda model: model, lambda: make_model(), lambda: None
"""
FAILING = """
model = prepare(make_model())
optimizer = make_optimizer(model)
found["result"] = noted = {"losses": []}
for number, (x, y) in enumerate(DataLoader(data, 8)):
    if number % passes == 0:
        noted["state"], noted["losses"] = state_of(model, optimizer), []
    loss = compute(model, x, y)
    noted["losses"].append(bits(loss))
    (loss / passes).backward()
    if number % passes == passes - 1:
        optimizer.step()
        optimizer.zero_grad()
        each_step()
"""
RESTORING = """
torch.manual_seed(1), random.seed(1), np.random.seed(1)
model = rebuild()
optimizer = make_optimizer(model)
batch = tbdbg.load(folder.replace("again_", "")).restore(model, optimizer)
found["result"] = {"state": state_of(model, optimizer)}
found["result"]["loss"] = bits(loss := compute(model, batch["input"], batch["labels"]))
loss.backward()
found["result"]["is_finite"] = all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)
"""
REPRODUCED = {
    "dropout and batch norm": "",
    "accumulation": "passes = 4",
    "the first step": "data = Subset(data, range(50, 96))",
    "a schedule and two groups": """
        def make_optimizer(model):
            global schedule
            weights = list(model.parameters())
            groups = [{"params": weights[:2], "momentum": 0.5}, {"params": weights[2:]}]
            optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return optimizer
        each_step = lambda: schedule.step()
    """,
    "a tensor as the rate": "make_optimizer = lambda model: torch.optim.AdamW(model.parameters(), torch.tensor(0.1))",
    "tied weights and a layer used twice": """
        class Net(Net):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(10, 10), nn.Linear(10, 10)
                self.second.weight, self.third = self.first.weight, nn.Sequential(self.first, nn.BatchNorm1d(10))
            def forward(self, x):
                return self.third(self.second(self.first(super().forward(x))))
        make_model = Net
    """,
    "a frozen layer in eval mode": """
        def prepare(model):
            model.norm.eval().requires_grad_(False)
            return model
    """,
    "saved from DDP": """
        def prepare(model):
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
            return nn.parallel.DistributedDataParallel(model)
    """,
    "saved and restored compiled": """
        prepare = lambda model: torch.compile(model, backend="eager")
        rebuild = lambda: prepare(Net())
    """,
    "bfloat16 weights": "data, make_model = TensorDataset(X.bfloat16(), Y), lambda: Net().bfloat16()",
    "autocast": 'compute = torch.autocast("cpu", torch.bfloat16)(compute)',
    "Python's and NumPy's generators": """
        class Net(Net):
            def forward(self, x):
                return super().forward(x) * random.random() + torch.tensor(np.random.rand(10))
        make_model = Net
    """,
    "a loss by hand that draws": """
        make_model = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10, bias=False))
        def compute(model, x, y):
            out = model(x)
            return (F.one_hot(y, 10) * out).sum() + (out.square().sum(1).sqrt() * torch.rand(8)).sum()
    """,
}


def test_a_restored_stop_gives_the_failing_loss_and_the_state_from_before_the_step(warm, script):
    start = DIGITS, BAD_GRADIENT, NOTING
    cases = dict(sorted(REPRODUCED.items(), key=lambda each: "DDP" in each[0]))
    failed = run_cases(warm, script, {name: (each, FAILING) for name, each in cases.items()}, *start, options={})
    again = run_cases(warm, script, {f"again {name}": (each, RESTORING) for name, each in cases.items()}, *start)
    for name in cases:
        report, noted, restored = failed[name]["report"], failed[name]["result"], again[f"again {name}"]["result"]
        loss = noted["losses"][report["examples"][0]["part"]]
        assert np.isfinite(np.frombuffer(bytes.fromhex(loss))).all() and not restored["is_finite"], name
        assert (restored["loss"], restored["state"]) == (loss, noted["state"]), name
    assert again["again autocast"]["stderr"].count("the pass ran under torch.autocast('cpu', torch.bfloat16)") == 1


MISFITS = """
teacher = Net().eval()
compute = lambda model, x, y: F.cross_entropy(model(x), y) + teacher(X[:2]).detach().sum()
try:
    with tbdbg.check(save=folder):
        train(DataLoader(data, 8))
except tbdbg.Fault:
    stop = tbdbg.load(folder)
def changed(model, **parts):
    for name, part in parts.items():
        setattr(model, name, part)
    return model
def attempt(model, make_optimizer=make_optimizer, **options):
    optimizer = make_optimizer(model)
    before = state_of(model, optimizer), bits(torch.get_rng_state())
    try:
        stop.restore(model, optimizer, **options)
    except ValueError as error:
        assert before == (state_of(model, optimizer), bits(torch.get_rng_state()))
        return str(error)
def attempt_alone(model, **options):
    try:
        stop.restore(model, **options)
    except (ValueError, TypeError) as error:
        return str(error)
    return [bits(each) for each in model.parameters()]
weights = lambda model: [bits(each) for each in model.parameters()]
found["result"] = said = {
    "fc.weight is float32 [9, 72], and was saved as float32 [10, 72]": attempt(changed(Net(), fc=nn.Linear(72, 9))),
    "is float64": attempt(Net().double()),
    "lacks the saved weight fc.bias": attempt(changed(Net(), fc=nn.Linear(72, 10, bias=False))),
    "the stop lacks its weights more.weight": attempt(changed(Net(), more=nn.Linear(1, 1))),
    "lacks the saved buffers": attempt(changed(Net(), norm=nn.GroupNorm(1, 2))),
    "norm.bias is tied to conv.bias": attempt(changed(net := Net(), norm=changed(net.norm, bias=net.conv.bias))),
    "the saved optimizer is Adam": attempt(Net(), lambda model: torch.optim.SGD(model.parameters())),
    "no saved optimizer has these weights": attempt(Net(), lambda model: make_optimizer(model.fc)),
    "none of the model's weights": attempt(Net(), lambda model: make_optimizer(Net())),
    "no saved weight starts with 'student'": attempt(Net(), prefix="student"),
    "choose one with prefix='' or prefix='teacher'": attempt_alone(Net()),
    "not dict": attempt_alone({}),
}
assert attempt(Net()) is None
assert attempt_alone(Net(), prefix="teacher") == weights(teacher)
assert attempt_alone(nn.Linear(72, 10), prefix="fc.") == weights(model.fc)
file = next(stop.path.glob("*.safetensors"))
content = file.read_bytes()
file.write_bytes(content.replace(model.fc.bias.detach().numpy().tobytes(), bytes(40)))
said["is damaged"] = attempt(Net())
"""


def test_what_does_not_fit_is_refused_before_anything_changes(warm, script):
    said = run_cases(warm, script, {"misfits": MISFITS}, DIGITS, NOTING)["misfits"]["result"]
    assert {expected: text for expected, text in said.items() if expected not in str(text)} == {}


RECENT = """
X[53] = 1
X[90] = 0
model, found["result"] = Net(), []
optimizer = torch.optim.Adam(model.parameters(), rate, fused=fused)
schedule, scaler, total = torch.optim.lr_scheduler.StepLR(optimizer, 2), torch.amp.GradScaler("cpu", enabled=scales), 0
for number, (x, y) in enumerate(DataLoader(data, 8)):
    loss = compute(model, x, y) / passes
    scaler.scale(loss).backward()
    total += loss.item()
    if number % passes == passes - 1:
        if clips:
            scaler.unscale_(optimizer)
            unclipped = nn.utils.clip_grad_norm_((model if clips is True else model.fc).parameters(), 0.5).item()
        norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
        norm = unclipped if clips is True else norm
        found["result"].append([total, norm / (1 if clips else scaler.get_scale()), float(schedule.get_last_lr()[0])])
        scaler.step(optimizer)
        scaler.update(), schedule.step(), optimizer.zero_grad()
        total = 0
"""


def test_the_recent_losses_norms_and_rates_are_the_programs(warm, script):
    changes = ["", "clips = True", "passes = 2", "scales = True", "scales = fused = True", "rate = torch.tensor(0.01)"]
    changes += ["scales = fused = clips = True", "rate = np.float64(0.01)", "clips = 'one layer'"]
    start = "rate, passes, scales, clips, fused = 0.01, 1, False, False, False"
    cases = {f"case {number}": (start, each, RECENT) for number, each in enumerate(changes)}
    for name, case in run_cases(warm, script, cases, DIGITS, options={}).items():
        recent = [[each["loss"], each["gradient_norm"], each["learning_rate"]] for each in case["report"]["recent"]]
        assert len(recent) >= 5
        np.testing.assert_allclose(recent, case["result"][:-1], rtol=1e-5, err_msg=name)


# The program's own hooks note the outputs of its layers and their gradients, pass by pass.
HOOKED = """
noted = {}
def note(name, tensor):
    noted.setdefault(name, []).append(tensor.detach().tolist())
def hook(name):
    def after(module, args, output):
        note(name, output)
        if output.requires_grad:
            output.register_hook(lambda gradient: note(f"{name}.grad", gradient))
    return after
def make_model():
    model = Net()
    for name, layer in model.named_children():
        layer.register_forward_hook(hook(name))
    return model
found["result"] = noted
"""


def assert_are_of_pass(case, number, names):
    tensors = tbdbg.load(case["report"]["saved"]).tensors
    for name in names:
        np.testing.assert_array_equal(tensors[name], np.float32(case["result"][name][number]), name)


@pytest.mark.parametrize("trace_ops", [False, True], ids=["replayed", "traced"])
def test_a_stop_has_the_activations_and_gradients_of_the_pass_that_went_wrong(warm, script, trace_ops):
    loop = f"train(DataLoader(data, 8), passes={1 if trace_ops else 4})"
    # With this loss only the guilty row's gradients are NaN.
    late = "compute = lambda model, x, y: (model(x + 1).abs() / x.sum((1, 2, 3))[:, None]).mean()"
    cases = {"gradient": (BAD_GRADIENT, HOOKED, loop), "loss": (HOOKED, late, loop)}
    for case in run_cases(warm, script, cases, DIGITS, options={"trace_ops": trace_ops}).values():
        layers = ["conv", "norm", "drop", "fc"]
        assert len(case["result"]["conv"]) == (7 if trace_ops else 8)  # What the hooks noted in replays is undone.
        assert_are_of_pass(case, 53 // 8, [*layers, *(f"{each}.grad" for each in layers)])


def test_a_replay_keeps_no_second_set_of_the_weights_gradients(warm, script):
    source = """
    import sys
    class Net(Net):
        def scale(self, x):
            (x := super().scale(x)).register_hook(count)  # It runs once every layer has its gradients.
            return x
    def count(gradient):
        print("gradients:", sum(each.grad is not None for each in model.fc.parameters()), file=sys.stderr)
    make_model = Net
    train(DataLoader(Subset(data, range(48, 56)), 8))
    """
    stderr = run_cases(warm, script, {"count": source}, DIGITS, BAD_GRADIENT, options={})["count"]["stderr"]
    counts = [line for line in stderr.splitlines() if line.startswith("gradients:")]
    assert counts[0] == "gradients: 2" and set(counts[1:]) == {"gradients: 0"}


RAISING = {
    "in a layer": "train((x[..., : 7 if number == 6 else 8], y) for number, (x, y) in enumerate(DataLoader(data, 8)))",
    "in the loss": """
        Y[53] = 10
        def compute(model, x, y):
            try:
                return F.cross_entropy(output := model(x), y)
            finally:
                output.sum()
        train(DataLoader(data, 8), passes=4)
    """,
    "in compiled code": """
        make_model = lambda: torch.compile(Net(), backend="eager")
        train((x[..., : 7 if number == 6 else 8], y) for number, (x, y) in enumerate(DataLoader(data, 8)))
    """,
    "in evaluation": """
        train(DataLoader(Subset(data, range(48)), 8))
        with torch.no_grad():
            model.eval()(X[:8, :, :7])
    """,
    "in the loader": """
        class Broken(TensorDataset):
            def __getitem__(self, index):
                return super().__getitem__(index if index != 53 else 99)
        train(DataLoader(Broken(X, Y), 8), passes=4)
    """,
    "between steps": """
        train(DataLoader(Subset(data, range(48)), 8))
        noted["mean"] = model.norm.running_mean.tolist()
        1 / 0
    """,
}


@pytest.mark.parametrize("break_on", ["exception", "exception,nonfinite"])
def test_an_exceptions_stop_has_the_batch_and_only_the_tensors_on_the_way_to_it(warm, script, break_on):
    cases = run_cases(warm, script, RAISING, DIGITS, "X[53] = 1", HOOKED, options={"break_on": break_on})
    stops = {name: tbdbg.load(each["report"]["saved"]) for name, each in cases.items()}
    assert_are_of_pass(cases["in a layer"], 6, ["conv", "norm", "drop"])
    assert_are_of_pass(cases["in the loss"], 6, ["conv", "norm", "drop", "fc"])
    assert_are_of_pass(cases["in evaluation"], 6, ["conv", "norm", "drop"])
    for name in ("in a layer", "in compiled code", "in evaluation"):
        assert not {"fc", "output", "loss", "conv.grad"} & set(stops[name].tensors), name
    assert stops["in a layer"].batch["input"].shape == stops["in compiled code"].batch["input"].shape == (8, 1, 8, 7)
    assert stops["in a layer"].tensors["norm.num_batches_tracked"] == 6
    assert stops["in the loss"].batch["labels"][5] == stops["in the loss"].batch["loaded.1"][5] == 10
    assert stops["in the loss"].tensors["norm.num_batches_tracked"] == 4
    assert cases["in the loss"]["report"]["examples"] == [{"row": 5, "index": 53, "part": 2}]
    assert cases["in a layer"]["report"]["examples"] == []
    compiled = cases["in compiled code"]["report"]
    assert compiled["origin"]["layer"] == "fc" and "[8, 60]" in str(compiled["inputs"])
    for name in ("in the loader", "between steps"):
        assert not stops[name].batch and "conv" not in stops[name].tensors, name
    assert stops["between steps"].tensors["norm.running_mean"].tolist() == cases["between steps"]["result"]["mean"]


def test_a_stop_at_an_exception_restores_and_raises_again(warm, script):
    start = DIGITS, NOTING, "X[53], Y[53] = 1, 10"
    failed = run_cases(warm, script, {"label": FAILING}, *start, options={"break_on": "exception"})["label"]
    again = RESTORING.partition('found["result"]["loss"]')[0] + (
        "try:\n    compute(model, batch['input'], batch['labels'])\n"
        "except IndexError as error:\n    found['result']['error'] = str(error)"
    )
    restored = run_cases(warm, script, {"again label": again}, *start)["again label"]["result"]
    assert restored == {"state": failed["result"]["state"], "error": failed["report"]["cause"]}
