"""Compiled code stays compiled under `check`, and its faults are found all the same."""

import pytest
from torch_pieces import LOOP, ROOT_MODULE, START

COUNTING = """
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
graphs, runs = [], []
def compiler(graph, inputs):
    graphs.append(len(graph.graph.nodes))
    return make_boxed_func(lambda *args: (runs.append(1), graph(*args))[1])
compile = lambda target, **options: torch.compile(target, backend=aot_autograd(fw_compiler=compiler), **options)
"""
COUNTS = 'print(graphs, len(runs), sum(counters["graph_break"].values()))'
WHOLE_STEP = """
optimizer = make_optimizer()
@compile
def train(rows, targets):
    loss = F.mse_loss(model(rows), targets)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    return loss
for step in range(10):
    print(train(x[step], y[step]).item().hex())
"""
WAYS = {
    "a model": ["model = compile(model, fullgraph=True)", LOOP],
    "a model in place": [
        "class Own(nn.Sequential):\n    def forward(self, rows):\n        return super().forward(rows)",
        "model = Own(*model); model.compile(backend=aot_autograd(fw_compiler=compiler))",
        LOOP,
    ],
    "a part of a model": ["model[0] = compile(model[0])", LOOP],
    "a function": [
        "loss_of = compile(lambda rows, targets: F.mse_loss(model(rows), targets), fullgraph=True)",
        "compute = lambda step: loss_of(x[step], y[step])",
        LOOP,
    ],
    "an optimizer": [
        LOOP.replace("optimizer.step()", "update()").replace(
            "for step", "update = compile(lambda: optimizer.step())\nfor step"
        )
    ],
    "a whole step": [WHOLE_STEP],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_run_has_the_same_graphs_breaks_and_results(check_healthy, way):
    checked, plain = check_healthy("torch", START, COUNTING, *WAYS[way], COUNTS)
    assert checked == plain and not plain.splitlines()[-1].startswith("[]")


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_has_its_line_and_its_step(check, way):
    check("torch", START, COUNTING, ROOT_MODULE, *WAYS[way], step=5, phase="forward", op="sqrt")


def test_a_function_that_was_compiled_before_attaching_stays_compiled(board, warm, script):
    attach = f'import tb_debugger_plugin as tbdbg\ntbdbg.attach("{board.address}", wait=False, break_on="nonfinite")'
    function, loop = WAYS["a function"][:2], WAYS["a function"][2]
    program = warm("torch", script("found = {}", START, COUNTING, ROOT_MODULE, *function, attach, loop, COUNTS))
    stop = board.next_stop()
    assert stop["step"] == 5 and board.source_line(stop["stack"]).endswith("# origin")
    board.command("until_nonfinite")
    assert program.finish().splitlines()[-1].split()[-2:] == ["20", "0"]


def test_a_fault_that_only_compiled_code_has_is_reported_as_that(check):
    source = """
    def careless(graph, inputs):
        return lambda *args: [each / args[0].abs().sum().sign() for each in graph(*args)]
    double = torch.compile(lambda rows: rows * 2, backend=careless); x[4] = 0
    compute = lambda step: model(double(x[step])).mean()  # origin
    """
    report = check("torch", START, source, LOOP, step=4, phase="forward", cause="only under torch.compile")
    assert report["origin"]["op"] == "torch.compile(<lambda>)"


def test_compiled_dropout_makes_the_replay_a_likeness_and_the_report_says_so(check):
    source = "model = torch.compile(nn.Sequential(*model, nn.Dropout(0.1)), backend='aot_eager')"
    check("torch", START, ROOT_MODULE, source, LOOP, step=5, phase="forward", caveat="draws random numbers")


def test_live_and_health_take_only_the_steps_that_they_look_into_out_of_compilation(board, debug):
    loop = """
    import sys
    model, optimizer = compile(model), make_optimizer()
    for line in sys.stdin:
        runs.clear()
        for step in range(200):
            compute(0).backward()
            optimizer.step()
        print("compiled", len(runs) // 2, flush=True)
    """
    program = debug("torch", "found = {}", START, COUNTING, loop, flags=["--no-wait"])

    def compiled_steps(look):
        look()
        program.tell("go")
        return int(program.wait_for("compiled").split()[1])

    def show(*tensors):
        return lambda: board.post("live", viewer="test", settings={"tensors": tensors, "fps": 10}, seen=0)

    board.wait(lambda state: state["program"])
    assert compiled_steps(lambda: None) == 200
    assert compiled_steps(show("0.weight", "0.weight.grad")) == 200
    while compiled_steps(show("1")) == 200:  # The order may arrive after a round.
        pass
    assert board.live_frame(["1"])["frame"]["sections"][0]["name"] == "1"
    assert compiled_steps(lambda: board.get("tab/health")) > 0
