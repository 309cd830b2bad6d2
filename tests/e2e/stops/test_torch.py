"""What a stop in a PyTorch program shows, and what stopping leaves alone."""

import numpy as np
import pytest
from support.harness import PROGRAMS

MODELS = PROGRAMS / "pytorch" / "inspected_models.py"


def test_structured_outputs_second_calls_buffers_and_optimizer_state_are_all_there(board, debug):
    debug("torch", MODELS, arguments=["every_kind_of_tensor"])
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


def test_a_checkpointed_transformer_under_lightning_is_bit_identical_through_every_request(board, debug, warm):
    path = PROGRAMS / "pytorch" / "checkpointed_gpt2.py"
    plain = warm("torch-trainers", path)
    program = debug("torch-trainers", path)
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
    debug("torch", MODELS, arguments=["second_model"])
    board.next_stop()
    board.go("next_step")
    assert {"0", "0.weight", "output", "critic.input", "critic.0", "critic.0.weight"} <= board.tensors().keys()
    assert board.source_line(board.get("tab/details", tensor="0")["stack"]).endswith("# first")
    assert board.watch("0.weight.shape") == "[3, 2]"


def test_watch_breakpoint_and_step_work_without_a_model(board, debug):
    debug("torch", MODELS, arguments=["no_model"])
    board.next_stop()
    board.break_at("ramp", "words", action="watch")
    stop = board.go("continue")
    assert (stop["reason"], stop["step"]) == ("call", 2)
    assert board.source_line(stop["stack"]).endswith("# here")
    assert board.value("ramp").tolist() == [2, 3, 4]
    assert board.value("words").tolist() == [b"a", b"<b>"]


def test_what_came_before_a_breakpoint_call_can_be_looked_at_after_continue(board, debug):
    debug("torch", MODELS, arguments=["watch_then_break"], flags=["--no-wait"])
    board.next_stop()
    assert board.value("ramp").tolist() == [0, 1, 2]


def test_skipping_an_update_also_restores_batch_norms_statistics(board, debug):
    program = debug("torch", MODELS, arguments=["inf_into_batch_norm"], flags=["--no-wait", "--break-on=nonfinite"])
    assert board.next_stop()["step"] == 1
    board.command("continue", skip_update=True)
    assert program.result() is True


def test_a_large_tensor_stays_in_the_program_and_is_read_in_parts(board, debug):
    debug("torch", MODELS, arguments=["large_tensor"])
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
    program = debug("torch", MODELS, arguments=["compiled_model"], flags=["--no-wait"])
    board.next_stop()
    assert not board.state()["program"]["notices"]
    board.break_at("1")
    assert board.go("continue")["tensor"] == "1"
    assert "torch.compile is off" in board.state()["program"]["notices"][0]
    board.clear_breakpoints()
    board.command("continue")
    assert program.result() == [1, [0, 1, 3, 4, 5]]


def test_a_model_saves_and_copies_while_attached_and_detaching_removes_every_hook(board, warm):
    assert warm("torch", PROGRAMS / "pytorch" / "attach_and_detach.py", board.address).result() == 1
    board.wait_for_status("detached")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_neither_connect_nor_hang(board, warm, method):
    program = warm("torch", PROGRAMS / "pytorch" / "loader_workers.py", board.address, method)
    board.next_stop()
    board.command("continue")
    program.finish()
    assert len(board.state()["programs"]) == 1
    assert len(program.stderr.splitlines()) == 1


def test_no_hook_keeps_an_activation_alive_over_ten_thousand_steps(board, debug):
    program = debug("torch", MODELS, arguments=["ten_thousand_steps"])
    board.next_stop()
    board.break_at("1.grad", condition="1.grad.max() > 1e9 and prev(`0`).max() > 1e9")
    board.command("until_nonfinite")
    assert program.result() < 200


def test_gradients_are_tapped_when_backward_runs_on_another_thread(board, debug):
    debug("torch", MODELS, arguments=["backward_on_another_thread"])
    board.next_stop()
    board.break_at("0.grad")
    assert board.go()["tensor"] == "0.grad"
    assert board.value("0.grad").tolist() == [[1, 1, 1]]


def test_tensors_in_containers_are_watched_one_by_one(board, debug):
    debug("torch", MODELS, arguments=["containers"], flags=["--no-wait"])
    assert board.next_stop()["reason"] == "call"
    shown = {"heads.0": [2, 2], "heads.1": [0, 0, 0], "parts.pair.0": [2, 2], "parts.pair.2": 1.5}
    shown |= {"parts.largest.1": 0, "numbers": [[1, 2], [3, 4]], "many.63": [0, 0, 0]}
    assert {name: board.value(name).tolist() for name in shown} == shown
    assert "more than 64 tensors" in str(board.state()) and "not an array" in str(board.state())


def test_meeting_twice_as_many_loose_modules_and_weights_takes_about_twice_the_calls(warm):
    command = "tb-debugger", "check", MODELS, "loose_modules_and_weights"
    few, many = (warm("torch", *command, count).result() for count in (200, 400))
    assert many < 2.1 * few


@pytest.mark.parametrize("flags", [[], ["--trace-ops"]])
def test_a_long_validation_with_a_mask_keeps_few_copies(warm, flags):
    assert warm("torch", "tb-debugger", "check", *flags, MODELS, "long_validation_with_a_mask").result() < 64
