import sys

import numpy as np
import pytest
import torch

from tb_debugger_plugin.adapters.pytorch import private
from tb_debugger_plugin.adapters.pytorch.reductions import summary_of
from tb_debugger_plugin.adapters.pytorch.values import TorchValue
from tb_debugger_plugin.tensors.summary import summarize

START = """
import json, torch
from torch import nn
import tb_debugger_plugin as tbdbg
torch.manual_seed(0)
"""
LOOP = """
optimizer = torch.optim.Adam(model.parameters())
for step in range(steps):
    loss = compute()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def test_structured_outputs_second_calls_buffers_and_optimizer_state_are_all_there(board, debug):
    source = """
    class Pair(nn.Module):
        def forward(self, x):
            return {"low": x - 1, "high": x + 1}
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.act, self.norm = nn.Linear(2, 2), nn.ReLU(inplace=True), nn.BatchNorm1d(2)
            self.lstm, self.pair, self.tied = nn.LSTM(2, 2), Pair(), nn.Linear(2, 2)
            self.tied.weight = self.fc.weight
        def forward(self, x):
            x = self.fc(self.norm(self.act(self.fc(x))))
            return self.tied(self.pair(self.lstm(x)[0])["high"])
    model, steps, data = Model(), 2, torch.randn(16, 2)
    compute = lambda: model(data).sum()
    """
    debug("torch", START, source, LOOP)
    board.next_stop()
    board.break_at("fc")
    assert [board.go()["tensor"] for _ in range(2)] == ["fc", "fc@2"]
    assert board.value("fc").min() < 0, "captured before the in-place ReLU"
    np.testing.assert_array_equal(board.value("act"), board.value("fc").clip(0))
    board.go("next_step")
    np.testing.assert_allclose(board.value("pair.high") - board.value("pair.low"), 2, rtol=1e-6)
    assert board.value("lstm.out1.out1").shape == (1, 2)
    assert board.value("norm.num_batches_tracked") == 1
    np.testing.assert_allclose(board.value("fc.weight.exp_avg"), 0.1 * board.value("fc.weight.grad"), rtol=1e-5)
    rows = board.tensors()
    assert "tied.weight" not in rows
    assert set(rows["fc@2"]["inputs"]) == {"norm", "fc.weight", "fc.bias"}
    assert board.value("fc@2.grad").shape == (16, 2)


def test_a_checkpointed_transformer_under_lightning_is_bit_identical_through_every_request(board, debug, warm, script):
    source = """
    import lightning
    from transformers import GPT2Config, GPT2LMHeadModel
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gpt = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=20, n_positions=4))
            self.gpt.gradient_checkpointing_enable()
        def training_step(self, tokens, _):
            return self.gpt(input_ids=tokens, labels=tokens).loss
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    task, options = Task(), dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(max_epochs=1, precision="bf16-mixed", accumulate_grad_batches=2, **options)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randint(20, (24, 4)), 2))
    print(json.dumps([each.tolist() for each in task.parameters()]))
    """
    plain, program = warm("torch", script(START, source)), debug("torch", START, source)
    board.next_stop()
    board.get("tab/health")
    assert board.go("steps", steps=2)["step"] == 2
    block = "gpt.transformer.h.0.mlp"
    assert board.value(f"{block}.grad").shape == board.value(block).shape == (2, 4, 8)
    assert board.value("gpt.logits").dtype.name == "bfloat16"
    assert board.live_frame([block, f"{block}.c_fc.weight"])["frame"]["step"] == 2
    board.get("tab/health")
    board.command("until_nonfinite")
    assert program.result() == plain.result()
    assert "debugger failed" not in program.stderr and not board.get("tab/health")["findings"]


def test_a_second_model_goes_by_its_variables_name_and_a_sequentials_layer_by_the_line_that_made_it(board, debug):
    source = """
    model = nn.Sequential(
        nn.Linear(2, 3),  # first
        nn.Tanh(),
    )
    critic = nn.Sequential(nn.Linear(3, 1))
    steps, compute = 2, lambda: critic(model(torch.ones(1, 2))).sum()
    """
    debug("torch", START, source, LOOP)
    board.next_stop()
    board.go("next_step")
    assert {"0", "0.weight", "output", "critic.input", "critic.0", "critic.0.weight"} <= board.tensors().keys()
    assert board.source_line(board.get("tab/details", tensor="0")["stack"]).endswith("# first")
    assert board.watch("0.weight.shape") == "[3, 2]"


def test_watch_breakpoint_and_step_work_without_a_model(board, debug):
    source = """
    for step in range(3):
        assert tbdbg.watch("ramp", x := torch.arange(3.0) + step) is x
        tbdbg.watch("words", ["a", "<b>"])
        if step == 2:
            tbdbg.breakpoint()  # here
        tbdbg.step()
    """
    debug("torch", START, source)
    board.next_stop()
    board.break_at("ramp", "words", action="watch")
    stop = board.go("continue")
    assert (stop["reason"], stop["step"]) == ("call", 2)
    assert board.source_line(stop["stack"]).endswith("# here")
    assert board.value("ramp").tolist() == [2, 3, 4]
    assert board.value("words").tolist() == [b"a", b"<b>"]


def test_what_came_before_a_breakpoint_call_can_be_looked_at_after_continue(board, debug):
    debug("torch", START, "tbdbg.watch('ramp', torch.arange(3.0))\ntbdbg.breakpoint()", flags=["--no-wait"])
    board.next_stop()
    assert board.value("ramp").tolist() == [0, 1, 2]


def test_skipping_an_update_also_restores_batch_norms_statistics(board, debug):
    source = """
    model, steps = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), 4
    compute = lambda: model(torch.randn(4, 2) / (step - 1)).square().sum()
    """
    end = "print(json.dumps(all(each.isfinite().all() for each in model.state_dict().values())))"
    program = debug("torch", START, source, LOOP, end, flags=["--no-wait", "--break-on=nonfinite"])
    assert board.next_stop()["step"] == 1
    board.command("continue", skip_update=True)
    assert program.result() is True


def test_a_large_tensor_stays_in_the_program_and_is_read_in_parts(board, debug):
    source = """
    big = torch.arange(4200 * 4096, dtype=torch.float64).reshape(4200, 4096)
    big[4100, 7] = torch.nan
    tbdbg.watch("big", big)
    tbdbg.step()
    tbdbg.step()
    """
    debug("torch", START, source)
    board.next_stop()
    board.go("to_tensor", tensors=["big"])
    assert board.value("big", "[-1, -2:]").tolist() == [4200 * 4096 - 2, 4200 * 4096 - 1]
    assert board.query("big", {"type": "locate", "what": "nan"}).index == (4100, 7)
    assert board.watch("isnan(big).sum() + big[0, 5]") == "6"
    assert board.query("big", {"type": "statistics"}).summary.nan == 1
    assert board.state()["memory_used"] < 1 << 20
    board.go("next_step")
    assert board.history("big")[0]["summary"]["nan"] == 1
    assert "not kept" in board.history("big")[0]["unavailable"]


def test_compiled_code_is_untouched_until_something_is_asked(board, debug):
    source = """
    graphs, runs = [], []
    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(step), graph(*args))[1]
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    compiled, steps = torch.compile(model, backend=backend, fullgraph=True), 6
    def compute():
        if step == 2:
            tbdbg.breakpoint()
        return compiled(torch.ones(1, 2)).sum()
    """
    end = "print(json.dumps([len(graphs), runs]))"
    program = debug("torch", START, source, LOOP, end, flags=["--no-wait"])
    board.next_stop()
    assert not board.state()["program"]["notices"]
    board.break_at("1")
    assert board.go("continue")["tensor"] == "1"
    assert "torch.compile is off" in board.state()["program"]["notices"][0]
    board.clear_breakpoints()
    board.command("continue")
    assert program.result() == [1, [0, 1, 3, 4, 5]]


def test_a_model_saves_and_copies_while_attached_and_detaching_removes_every_hook(board, warm, script):
    source = f"""
    import copy, io, sys, threading
    from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
    def hooked():
        classes = nn.Module, torch.optim.Optimizer, torch.amp.GradScaler
        return ([dict(vars(each)) for each in classes], torch.autograd.backward, torch.compile, list(hooks),
                torch._C._len_torch_dispatch_stack(), list(sys.meta_path), sys.excepthook)
    model = nn.Sequential(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    before = hooked()
    with tbdbg.attach("{board.address}", wait=False, break_on="nonfinite"):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        assert hooked() != before
        torch.save(copy.deepcopy(model), saved := io.BytesIO())
    assert b"tb_debugger" not in saved.getvalue()
    assert hooked() == before
    for thread in threading.enumerate()[1:]:
        thread.join(10)
    print(threading.active_count())
    """
    assert warm("torch", script(START, source)).result() == 1
    board.wait_for_status("detached")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_neither_connect_nor_hang(board, warm, script, method):
    source = f"""
    tbdbg.attach("{board.address}", break_on="nonfinite")
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4
        def __getitem__(self, index):
            tbdbg.breakpoint()
            return nn.Identity()(torch.ones(2))
    if __name__ == "__main__":
        model = nn.Linear(2, 1)
        for epoch in range(1 + ("{method}" == "fork")):
            for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="{method}"):
                model(batch).sum().backward()
    """
    program = warm("torch", script(START, source))
    board.next_stop()
    board.command("continue")
    program.finish()
    assert len(board.state()["programs"]) == 1
    assert len(program.stderr.splitlines()) == 1


def test_no_hook_keeps_an_activation_alive_over_ten_thousand_steps(board, debug):
    source = """
    import gc
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    optimizer, counts = torch.optim.SGD(model.parameters()), []
    for step in range(10_000):
        mask = torch.tensor([0, -torch.inf])
        (model(torch.ones(1, 2)) + mask).softmax(-1).sum().backward()
        optimizer.step()
        if step in (1_000, 9_999):
            gc.collect()
            counts.append(len(gc.get_objects()))
    print(counts[1] - counts[0])
    """
    program = debug("torch", START, source)
    board.next_stop()
    board.break_at("1.grad", condition="1.grad.max() > 1e9 and prev(`0`).max() > 1e9")
    board.command("until_nonfinite")
    assert program.result() < 200


def test_gradients_are_tapped_when_backward_runs_on_another_thread(board, debug):
    source = """
    import threading
    model = nn.Sequential(nn.Linear(2, 3))
    thread = threading.Thread(target=model(torch.ones(1, 2)).sum().backward)
    thread.start(); thread.join()
    """
    debug("torch", START, source)
    board.next_stop()
    board.break_at("0.grad")
    assert board.go()["tensor"] == "0.grad"
    assert board.value("0.grad").tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "bfloat16", "float16", "float8_e5m2", "complex64", "int32", "bool"]
)
def test_statistics_on_the_device_equal_numpys(dtype):
    tensor = torch.tensor([[1.5, -2, 0, 8], [torch.nan, torch.inf, -torch.inf, 0.25]])
    tensor = tensor.nan_to_num(1, 2, 3) if dtype in ("int32", "bool") else tensor
    value = TorchValue(tensor.to(getattr(torch, dtype)).T)
    assert value.numpy().dtype.name == dtype
    device, host = summary_of(value.raw), summarize(value.numpy())
    for field in host.__struct_fields__:
        assert getattr(device, field) == pytest.approx(getattr(host, field), rel=1e-5), field


def test_tensors_in_containers_are_watched_one_by_one(board, debug):
    source = """
    a, b = torch.ones(2, requires_grad=True) * 2, torch.zeros(3)
    heads = [a, b]
    assert tbdbg.watch("heads", heads) is heads
    tbdbg.watch("parts", {"pair": (a, None, 1.5), "largest": b.max(0)})
    tbdbg.watch("numbers", [[1, 2], [3, 4]])
    tbdbg.watch("many", [b] * 100)
    tbdbg.watch("odd", [object(), nn.ReLU()])
    tbdbg.breakpoint()
    """
    debug("torch", START, source, flags=["--no-wait"])
    assert board.next_stop()["reason"] == "call"
    shown = {"heads.0": [2, 2], "heads.1": [0, 0, 0], "parts.pair.0": [2, 2], "parts.pair.2": 1.5}
    shown |= {"parts.largest.1": 0, "numbers": [[1, 2], [3, 4]], "many.63": [0, 0, 0]}
    assert {name: board.value(name).tolist() for name in shown} == shown
    assert "more than 64 tensors" in str(board.state()) and "not an array" in str(board.state())


def test_meeting_twice_as_many_loose_modules_and_weights_takes_about_twice_the_calls(warm, script):
    source = """
    import cProfile, pstats, sys
    count = int(sys.argv[1])
    layers, loose = [nn.Linear(1, 1) for _ in range(count)], [torch.ones(1, requires_grad=True) for _ in range(count)]
    optimizer = torch.optim.SGD([*loose, *nn.ModuleList(layers).parameters()])
    with cProfile.Profile() as profile:
        sum(layer(weight) for layer, weight in zip(layers, loose)).backward()
        optimizer.step()
    print(pstats.Stats(profile).total_calls)
    """
    few, many = (warm("torch", "tb-debugger", "check", script(START, source), count).result() for count in (200, 400))
    assert many < 2.1 * few


@pytest.mark.parametrize("flags", [[], ["--trace-ops"]])
def test_a_long_validation_with_a_mask_keeps_few_copies(warm, script, flags):
    source = """
    import gc
    model, steps, keys = nn.Linear(4, 4), 2, torch.randn(16, 128, 4)
    compute = lambda: model(keys).mean()
    """
    validation = """
    with torch.no_grad():
        for _ in range(200):
            mask = torch.zeros(16, 128, 128).masked_fill(torch.ones(128, 128).triu(1).bool(), -torch.inf)
            (model(keys) @ keys.mT + mask).softmax(-1)
    print(sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor) >> 20)
    """
    assert warm("torch", "tb-debugger", "check", *flags, script(START, source, LOOP, validation)).result() < 64


def test_asking_whether_code_is_being_compiled_drops_no_reference():
    before = sys.getrefcount(None)
    assert not any(private.is_being_compiled() for _ in range(1000))
    assert sys.getrefcount(None) > before - 500


def test_a_snapshot_of_an_expanded_mask_is_as_small_as_the_mask():
    mask = torch.arange(3.0)[:, None].expand(1 << 20, 3, 1 << 20)
    snapshot = TorchValue(mask).snapshot()
    mask._base.zero_()
    assert snapshot.shape == mask.shape and snapshot.numpy()[5, :, 7].tolist() == [0, 1, 2]


def test_reading_a_tensor_leaves_its_storage_resizable():
    tensor = torch.ones(2)
    assert TorchValue(tensor).numpy().tolist() == [1, 1]
    assert tensor.resize_(100).shape == (100,)


def test_the_private_api_is_where_the_adapter_expects_it():
    x = torch.ones(2, requires_grad=True)
    y = x.sqrt()
    assert private.sequence_number(y.grad_fn) == private.next_sequence_number() - 1
    assert private.storage_key(y[1:]) == private.storage_key(y) != private.storage_key(x)
    assert private.viewed(y[1:]) is y
    seen = []
    y.register_hook(lambda _: seen.append((private.in_backward(), private.running_node())))
    y.sum().backward()
    assert seen == [(True, y.grad_fn)]
    assert not (private.in_backward() or private.is_transformed() or private.has_own_dispatch(torch.nn.Parameter))
    assert private.version(torch.ones(1).add_(1)) == 1
    assert private.schema_of(torch.ops.aten.add_.Tensor).name == "aten::add_"
    assert isinstance(iter(torch.utils.data.DataLoader([1])), private.LoaderIterator)
