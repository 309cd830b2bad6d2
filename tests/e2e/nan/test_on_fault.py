"""What follows a fault when nobody is watching: `--on-fault`, and `tbdbg.check`."""

import json

import numpy as np
import pytest
from flavours import FLAVOURS, expected
from support.harness import free_port

LOOP = """
import sys, torch, tb_debugger_plugin as tbdbg
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def loss_of(x):
    return model(x.sqrt()).sum()
def train(*signs):
    for step, sign in enumerate(signs):
        optimizer.zero_grad()
        loss_of(torch.full((3, 2), float(sign))).backward()
        optimizer.step()
is_clean = lambda: bool(model.weight.isfinite().all())
"""


@pytest.mark.parametrize("name", FLAVOURS)
def test_skip_trains_on_as_if_the_bad_update_had_been_left_out(warm, script, tmp_path, name):
    flavour = FLAVOURS[name]
    flags = "--on-fault=skip", "--save=stops"
    process = warm(flavour.framework, "tb-debugger", "check", *flags, script(flavour.source), "bad=2")
    np.testing.assert_allclose(json.loads(process.finish(3))["weight"], expected(skip=2)[1], rtol=1e-4)
    assert "The update is skipped and training goes on." in process.stderr
    assert process.stderr.endswith("trained on past 1 fault.\n")
    assert [path.name[-5:] for path in (tmp_path / "stops").iterdir()] == ["step2"]


def test_skip_gives_up_after_ten_in_a_row_and_keeps_the_first_and_the_newest_stops(warm, script, tmp_path):
    program = script(LOOP, "try:\n    train(*[-1] * 9, 1, *[-1] * 20)\nfinally:\n    print(is_clean())")
    process = warm("torch", "tb-debugger", "check", "--on-fault=skip", "--save=stops", program)
    assert process.finish(3) == "True\n"
    assert "That is 10 faults in a row" in process.stderr and "stopped after 19 faults" in process.stderr
    assert "Begin with the first, at step 10." in process.stderr
    assert {int(path.name.partition("step")[2]) for path in (tmp_path / "stops").iterdir()} == {0, 10, 17, 18, 19}


def test_pause_with_no_tensorboard_skips_and_never_exits(warm, script, tmp_path):
    attach = f"tbdbg.attach('localhost:{free_port()}', wait=False, save='stops')"
    process = warm("torch", script(LOOP, attach, "train(1, *[-1] * 25, 1)\nprint(is_clean())"))
    assert process.finish() == "True\n"
    assert process.stderr.count("born in") == 1 and "No TensorBoard is connected" in process.stderr
    assert len(list((tmp_path / "stops").iterdir())) == 4


def test_exit_runs_finally_blocks_and_passes_through_except_exception(python, script):
    program = f"""
    tbdbg.attach("localhost:{free_port()}", wait=False, on_fault="exit")
    try:
        train(1, -1, 1)
    except Exception:
        print("swallowed")
    finally:
        print("saved a checkpoint", is_clean())
    """
    assert python(script(LOOP, program)).finish(3) == "saved a checkpoint True\n"


def test_pdb_opens_in_the_nearest_living_frame_and_obeys_continue_and_quit(warm, script):
    program = script(LOOP, "try:\n    train(1, -1, 1, -1, 1)\nfinally:\n    print('clean', is_clean())")
    process = warm("torch", "tb-debugger", "check", "--on-fault=pdb", program)
    for line in ("p 'at', step, sign", "continue", "p 'at', step, sign", "quit"):
        process.tell(line)
    output = process.finish(3)
    assert "('at', 1, -1)" in output and "('at', 3, -1)" in output and "clean True" in output
    assert "loss_of has returned, so pdb opens in train." in process.stderr


def test_pdb_opens_at_the_frame_that_raised(warm, script):
    program = script(LOOP, "train(1)\nloss_of(torch.ones(3, 5))")
    process = warm("torch", "tb-debugger", "check", "--break-on=exception", "--on-fault=pdb", program)
    for line in ("p x.shape", "continue"):
        process.tell(line)
    assert "torch.Size([3, 5])" in process.finish(3)


def test_check_blocks_repeat_and_nest_and_leave_nothing_behind(warm, script, tmp_path):
    program = """
    import json, pickle
    def hooks():
        module = torch.nn.modules.module
        return [torch.Tensor.backward, torch.optim.SGD.step, torch.nn.Module._call_impl, torch.nn.Module.__call__,
                len(module._global_forward_hooks), len(model._forward_hooks), list(sys.meta_path), sys.excepthook]
    def fault_of(run, **options):
        try:
            with tbdbg.check(**options):
                run()
        except tbdbg.Fault as fault:
            copy = pickle.loads(pickle.dumps(fault))
            return {"text": str(copy), "from": repr(fault.__cause__), **copy.report}
    def nested():
        assert fault_of(lambda: train(-1))
        train(1, -1)
    before = hooks()
    found = [fault_of(lambda: train(1, 1, -1)) for _ in range(3)]
    found += [fault_of(lambda: train(1, 1)), fault_of(nested), fault_of(lambda: train(-1), save="stops")]
    found.append(fault_of(lambda: loss_of(torch.ones(3, 5)), break_on="exception"))
    try:
        fault_of(lambda: 1 / 0)
    except ZeroDivisionError:
        assert hooks() == before and is_clean()
        print(json.dumps(found))
    """
    process = warm("torch", script(LOOP, program))
    *repeats, healthy, nested, saved, raised = process.result()
    for each in repeats:
        assert (each["step"], each["origin"]["op"]) == (2, "sqrt")
        assert "return model(x.sqrt()).sum()" in each["text"] and "The weights are not updated" in each["text"]
    assert healthy is None and nested["origin"]["op"] == "sqrt"
    assert saved["saved"] in saved["text"] and saved["saved"].startswith(str(tmp_path / "stops"))
    assert raised["kind"] == "exception" and raised["from"].startswith("RuntimeError")
    assert "born in" not in process.stderr and not (tmp_path / "tb-debugger-report.json").exists()


@pytest.mark.parametrize("name", ["keras-fit", "tf-xla", "keras-torch"])
def test_check_blocks_repeat_on_a_model_that_has_trained_before(warm, script, name):
    again = "model.fit(x[1], y[1], verbose=0)" if name != "tf-xla" else "train(tf.constant(x[1]), tf.constant(y[1]))"
    program = f"""
    import tb_debugger_plugin as tbdbg
    x[1, 2, 1], found = -100, []
    for _ in range(3):
        try:
            with tbdbg.check():
                {again}
        except tbdbg.Fault as fault:
            found.append(fault.report["origin"]["source"])
    print(json.dumps([found, bool(np.isfinite(model.get_weights()[0]).all())]))
    """
    found, is_clean = warm(FLAVOURS[name].framework, script(FLAVOURS[name].source, program)).result()
    assert found == ["return keras.ops.sqrt(x + 50)  # root"] * 3 and is_clean


def test_a_check_block_inside_an_attached_program_raises_and_does_not_pause(debug, board):
    program = (
        "try:\n    with tbdbg.check():\n        train(1, -1)\nexcept tbdbg.Fault:\n    print(is_clean())\ntrain(1)"
    )
    assert debug("torch", LOOP, program, flags=["--no-wait"]).finish() == "True\n"
    board.wait_for_status("ended")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("attach(on_fault='ignore')", "on_fault must be one of pause, exit, skip, pdb, not 'ignore'"),
        ("check(break_on='nan')", "break_on must be nonfinite, spike, exception, or several"),
    ],
)
def test_a_bad_choice_is_named(python, call, message):
    process = python("-c", f"import tb_debugger_plugin as tbdbg; tbdbg.{call}")
    process.finish(1)
    assert f"ValueError: {message}" in process.stderr


@pytest.mark.parametrize("tidying", ["pass", "optimizer.zero_grad()"])
def test_a_program_that_gives_up_after_many_bad_batches_is_not_shown_an_earlier_one(warm, script, tmp_path, tidying):
    program = f"""
    train(1)
    for row in range(11):
        x = torch.ones(11, 2)
        x[row] = -1
        loss = loss_of(x)
        loss.backward()
        if loss.isnan():
            {tidying}
            if row == 10:
                raise RuntimeError("too many NaN losses")
            optimizer.zero_grad()
    """
    warm("torch", "tb-debugger", "check", "--report=report.json", script(LOOP, program)).finish(3)
    report = json.loads((tmp_path / "report.json").read_text())
    rows = [each["row"] for each in report["examples"]]
    assert report["origin"]["op"] == "sqrt"
    assert rows == [10] if tidying == "pass" else (rows, "earlier batch" in report["caveat"]) == ([], True)
