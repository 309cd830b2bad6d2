"""A replay finds the origin however the step is written, and leaves the program as it found it."""

import json

import pytest
from support.harness import free_port
from support.simulated_gpu import AS_IF_ON_DEVICE
from torch_pieces import LOOP, START

ROOT = """
class Root(nn.Module):
    def forward(self, z):
        return (z + 50).sqrt()  # origin
"""
STEPS = {
    "a loss that leaves a module as an attribute": """
        class Body(nn.Linear):
            def forward(self, z):
                hidden = super().forward(z)
                self.penalty = (hidden * z[0, 0]).square().sum().sqrt()  # origin
                return hidden
        model = Body(4, 1); x[4, 0, 0] = 0
        compute = lambda step: model(x[step]).mean() + model.penalty
    """,
    "features that a hook collects": """
        features, x[4] = [], 0
        model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 1))
        model[0].register_forward_hook(lambda module, given, output: features.append(output[:, :2]))
        compute = lambda step: model(x[step]).mean() + features.pop().square().sum().sqrt()  # origin
    """,
    "a distribution that a module returns": """
        class Policy(nn.Linear):
            def forward(self, z):
                mean = super().forward(z)
                return torch.distributions.Normal(mean, (mean * z[0, 0]).square().sqrt() + 1)  # origin
        model = Policy(4, 1); x[4, 0, 0] = 0
        compute = lambda step: model(x[step]).rsample().square().mean()
    """,
    "a Function that computes in NumPy": """
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, z: torch.from_numpy(z.detach().numpy() * 2))
            backward = staticmethod(lambda ctx, gradient: gradient * 2)
        compute = lambda step: (Double.apply(model(x[step])) * (step - 4)).square().sum().sqrt()  # origin
    """,
    "a batch in a dataclass": """
        import dataclasses
        Batch = dataclasses.make_dataclass("Batch", ["rows", "scale"])
        class Head(nn.Module):
            def forward(self, batch):
                return (batch.rows * batch.scale).square().sum().sqrt()  # origin
        head = Head()
        compute = lambda step: head(Batch(model(x[step]), step - 4))
    """,
}
FORWARD_STEPS = {
    "a count in the module": """
        class Timed(nn.Linear):
            def __init__(self):
                super().__init__(4, 1)
                self.calls = 0
            def forward(self, z):
                self.calls += 1
                return super().forward(z) / (5 - self.calls)  # origin
        model = Timed()
    """,
    "Python's and NumPy's generators": """
        import random
        random.seed(0); np.random.seed(0)
        draws = [random.random() + np.random.rand() for _ in range(5)]
        random.seed(0); np.random.seed(0)
        class Noisy(nn.Linear):
            def forward(self, z):
                return super().forward(z) / (random.random() + np.random.rand() - draws[4])  # origin
        model = Noisy(4, 1)
    """,
    "a dict that the model empties": """
        class Popping(nn.Linear):
            def forward(self, batch):
                return super().forward(batch.pop("rows")) / batch.pop("divisor")  # origin
        model = Popping(4, 1)
        compute = lambda step: model({"rows": x[step], "divisor": step - 4}).mean()
    """,
    "a large input that the model overwrites": """
        class InPlace(nn.Linear):
            def forward(self, z):
                return super().forward(z.log_())  # origin
        model = InPlace(4, 1)
        compute = lambda step: model(torch.full((100_000, 4), 3.5 - step).abs() * (1 if step != 4 else -1)).mean()
    """,
    "a teacher that is called for each of several views": ROOT
    + """
teacher = nn.Sequential(Root(), nn.Linear(4, 1)); x[4, :, 0] = -100
def compute(step):
    with torch.no_grad():
        targets = [teacher(view) for view in (x[step], x[0], x[1])]
    return F.mse_loss(model(x[0]), sum(targets))
""",
    "a teacher without gradients": ROOT
    + """
teacher = nn.Sequential(nn.Dropout(0.1), Root(), nn.Linear(4, 1)); x[4, :, 0] = -100
def compute(step):
    with torch.no_grad():
        target = teacher(x[step]).detach() * 2
    return F.mse_loss(model(x[step]), target)
""",
}


@pytest.mark.parametrize("name", STEPS)
def test_a_gradient_is_followed_through_whatever_carries_it(check, name):
    check("torch", START, STEPS[name], LOOP, step=4, phase="backward", op="sqrt")


@pytest.mark.parametrize("name", FORWARD_STEPS)
def test_a_replay_starts_from_the_state_that_the_step_did(check, name):
    check("torch", START, FORWARD_STEPS[name], LOOP, step=4, phase="forward")


@pytest.mark.parametrize("rows", [8, 100_000, 1_500_000])
@pytest.mark.parametrize("fill", ["buffer.copy_(batch)", "buffer[:] = batch"])
def test_accumulated_batches_may_arrive_in_one_buffer(check, rows, fill):
    loop = f"""
model = nn.Sequential(Root(), nn.Linear(4, 1))
optimizer, buffer = make_optimizer(), torch.empty({rows}, 4)
for index in range(12):
    batch = torch.full(({rows}, 4), -100.0 if index == 6 else 1.0)
    {fill}
    model(buffer).mean().backward()
    if index % 4 == 3:
        optimizer.step(); optimizer.zero_grad()
"""
    check("torch", START, ROOT, loop, step=1, phase="forward", op="sqrt")


def test_a_gans_generator_is_replayed_across_the_discriminators_update(check):
    loop = """
    class Generator(nn.Linear):
        def forward(self, noise):
            return super().forward(noise).square().sqrt()  # origin
    generator = Generator(4, 4, bias=False); x[4, 0] = 0
    for_model, for_generator = make_optimizer(), torch.optim.Adam(generator.parameters())
    for step in range(10):
        model.zero_grad()
        model(y[step].expand(8, 4)).mean().backward()
        fake = generator(x[step])
        (-model(fake.detach())).mean().backward()
        for_model.step()
        generator.zero_grad()
        model(fake).mean().backward()
        for_generator.step()
    """
    check("torch", START, loop, step=5, phase="backward", op="sqrt")


def test_a_fault_that_only_the_second_optimizer_of_a_pass_is_given_has_its_origin(check):
    loop = """
    table = nn.Embedding(10, 1)
    table.weight.data[4] = 0
    optimizers = make_optimizer(), torch.optim.SGD(table.parameters())
    for step in range(10):
        length = table(torch.tensor(step)).square().sqrt()  # origin
        (model(x[step]) * length).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    """
    check("torch", START, loop, step=4, phase="backward", op="sqrt")


def test_what_the_program_does_to_its_gradients_is_part_of_the_step(check):
    loop = """
    optimizer = make_optimizer()
    for step in range(10):
        optimizer.zero_grad()
        (model(x[step]) * 0).sqrt().mean().backward()
        for weight in model.parameters():
            weight.grad.nan_to_num_(0, 0, 0).add_(float(step != 4))
            weight.grad /= weight.grad.norm()  # origin
        optimizer.step()
    """
    check("torch", START, loop, step=4, phase="backward", op="div_")


def test_a_step_that_cannot_be_replayed_is_noticed_while_it_is_healthy(check):
    source = """
    def length(z):
        return z.square().sum().sqrt()  # origin
    compute = lambda step: torch.vmap(length)(model(x[step]) * (step != 4)).mean()
    """
    assert "traces every op from now on" in check("torch", START, source, LOOP, step=4, phase="backward")["text"]


UNREPEATABLE = """
ticks = iter(range(99))
class Ticking(nn.Module):
    def forward(self, z):
        return z / (next(ticks) % 4 - 3)
ticking = Ticking()
def compute(step):
    found["output"] = model(x[step])
    return ticking(found["output"]).mean()
"""


def test_a_replay_that_differs_says_so_and_names_the_last_finite_module(check):
    cause = "The last result known to be finite is that of Sequential at train.py"
    report = check("torch", START, UNREPEATABLE, LOOP, step=3, phase="forward", cause=cause, caveat="--trace-ops")
    assert report["origin"]["op"] == "an unknown op"


def unattended(warm, *command):
    flags = f"--address=127.0.0.1:{free_port()}", "--no-wait", "--break-on=nonfinite"
    return warm("torch", "tb-debugger", "run", *flags, *command)


def test_after_a_replay_that_differs_the_next_fault_is_traced(warm, script):
    program = unattended(warm, script("found = {}", START, UNREPEATABLE, LOOP))
    program.finish()
    assert program.stderr.index("born in an unknown op") < program.stderr.index("born in div (forward) at step 6")


def test_a_replay_leaves_no_trace(warm, script):
    source = """
    import json, random, sys
    seen, total = [], 0
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.history, self.sums = 0, [], torch.zeros(1)
            self.generator, self.norm = torch.Generator().manual_seed(0), nn.BatchNorm1d(4)
            self.register_buffer("ticks", torch.zeros((), dtype=torch.long))
        def forward(self, z):
            global total
            print("forward")
            self.calls += 1; total += 1
            self.history.append(random.random() + np.random.rand())
            self.sums.add_(torch.rand(1, generator=self.generator)); self.ticks += 1
            return F.dropout(self.norm(z), 0.1)
    random.seed(0); np.random.seed(0)
    model = nn.Sequential(Busy(), nn.Linear(4, 1))
    model[1].register_forward_hook(lambda module, given, output: seen.append(output.sum().item()))
    other, optimizer = torch.ones(1, requires_grad=True), make_optimizer()
    for step in range(6):
        optimizer.zero_grad()
        (other * 2).sum().backward()
        loss = (model(x[step]) * (step != 3)).square().sum().sqrt()
        loss.backward()
        if step != 3 or sys.argv[1:]:
            optimizer.step()
    busy = model[0]
    print(json.dumps([seen, total, busy.calls, busy.history, busy.sums.item(), busy.ticks.item(), other.grad.item(),
                      torch.rand(1).item(), random.random(), np.random.rand(), model[1].weight.tolist()]))
    """
    path = script("found = {}", START, source)
    skipping_itself, debugged = warm("torch", path), unattended(warm, path, "updates")
    assert debugged.finish() == skipping_itself.finish()
    assert "born in sqrt (backward) at step 3" in debugged.stderr


@pytest.mark.parametrize("optimizer", ["AdamW", "RMSprop"])
def test_a_healthy_step_reads_from_the_device_once(warm, script, optimizer):
    source = f"""
    reads = []
    def counting(method):
        return lambda tensor, *args: (reads.append(method.__name__), method(tensor, *args))[1]
    optimizer = torch.optim.{optimizer}(model.parameters())
    for count in range(16):
        step = count % 10
        if count == 10:  # Health samples steps 8 and 16, and none between them.
            for name in ("tolist", "item", "__float__", "__bool__", "numpy"):
                setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
        for part in range(2):
            F.mse_loss(model(x[step].abs().log1p()), y[step]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        before = len(reads)
        optimizer.step()
        optimizer.zero_grad()
        reads[before:] = [each for each in reads[before:] if each != "item"]  # Adam reads its own count of steps.
    print(len(reads))
    """
    program = warm("torch", "tb-debugger", "check", script("found = {}", START, AS_IF_ON_DEVICE, source))
    assert json.loads(program.finish()) == 6


def test_a_recording_holds_no_batch_for_long(warm, script):
    source = """
    import weakref
    optimizer, alive, most = make_optimizer(), [], 0
    def batch():
        global most
        rows = torch.ones(500_000, 4)
        alive.append(weakref.ref(rows))
        most = max(most, sum(each() is not None for each in alive))
        return rows
    for step in range(2):
        for part in range(20):
            model(batch()).mean().backward()
        optimizer.step()
        with torch.no_grad():
            total = sum(model(batch()).mean() for _ in range(20))
    print(most)
    """
    assert json.loads(warm("torch", "tb-debugger", "check", script("found = {}", START, source)).finish()) <= 7


def test_a_recording_keeps_no_model_of_a_sweep_alive(warm, script):
    source = """
    import weakref
    for trial in range(3):
        model = nn.Sequential(nn.Linear(4, 1))
        print(trial and earlier() is not None)
        optimizer = make_optimizer()
        compute(0).backward()
        optimizer.step()
        with torch.no_grad():
            compute(1)
        earlier = weakref.ref(model)
        del model, optimizer
    """
    program = warm("torch", "tb-debugger", "check", script("found = {}", START, source))
    assert program.finish().split() == ["0", "False", "False"]
