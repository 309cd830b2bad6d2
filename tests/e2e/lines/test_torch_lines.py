"""Breakpoints on lines and stepping by line, in PyTorch programs."""

import json
import signal

import numpy as np
import pytest
from support.frameworks import skip_without_torchscript
from support.harness import PROGRAMS, Refused, free_port


@pytest.fixture
def gpt(board, warm, script):
    path = script((PROGRAMS / "pytorch" / "gpt.py").read_text())  # A test edits this copy.

    def start(steps=3):
        process = warm("torch", "tb-debugger", "run", "--address", board.address, path, steps)
        assert board.next_stop()["reason"] == "step_start"
        return process

    start.path = path
    return start


def test_a_line_stops_before_the_first_step_has_run_and_its_variables_are_the_programs(board, gpt, warm):
    process = gpt()
    board.break_on_line(gpt.path, "q = q.view(")
    seen = []
    for step in range(3):
        for _ in range(2):
            stop = board.go("continue")
            assert (stop["reason"], stop["step"], stop["stack"][-1]["function"]) == ("line", step, "attention")
            assert board.variables()["q"]["shape"] == [3, 12, 32]
            assert board.line_at(board.go("step_over")).startswith("v = v.view(")
            seen.append(board.value("=q"))
            np.testing.assert_allclose(board.value("=h.0.attn.c_attn.input"), board.value("h.0.ln_1"))
    board.command("continue")
    output = process.finish()
    np.testing.assert_array_equal(seen, [q for line in output.splitlines() for q in np.float32(json.loads(line)["q"])])
    assert output == warm("torch", gpt.path, 3).finish()


def test_stepping_goes_into_over_and_out_by_statement(board, gpt):
    gpt()
    walk = [
        ("step_into", "x = self.wte(idx)"),
        ("step_over", "for block in self.h:"),
        ("step_over", "x = block(x)"),
        ("step_into", "x = x + self.attn("),
        ("step_into", "return F.layer_norm("),
        ("step_into", "y = attention(x"),
        ("step_into", "B, T, C = x.size()"),
        ("step_over", "q, k, v = "),
        ("step_over", "k = k.view"),
        ("step_over", "q = q.view"),
        ("step_over", "v = v.view"),
        ("step_over", "y = F.scaled_dot"),
        ("step_over", "RECORD.append"),
        ("step_out", "return self.c_proj(y)"),
        ("step_over", "x = x + self.mlp("),
        ("step_out", "for block in self.h:"),
        ("step_out", "optimizer.zero_grad()"),
        ("step_over", "loss.backward()"),
        ("step_over", "optimizer.step()"),
        ("step_over", "if it < 3:"),
    ]
    for action, text in walk:
        assert board.line_at(board.go(action)).startswith(text)
    assert board.state()["program"]["stop"]["step"] == 0


def test_a_line_stops_only_there_though_other_lines_call_the_same_module(board, debug):
    path = PROGRAMS / "pytorch" / "lines_same_module.py"
    debug("torch", path)
    board.next_stop()
    board.break_on_line(path, "total = ", condition="epoch % 10 == 9 and checked.shape[0] == 1")
    board.break_on_line(path, "optimizer.step", action="log", message="epoch * 2", from_hit=9)
    for epoch in (9, 19):
        assert board.line_at(board.go("continue")) == "total = checked.sum()"
        assert board.watch("epoch") == str(epoch)
    assert board.log() == [f"epoch * 2 = {2 * epoch}" for epoch in range(8, 20)]


def test_a_librarys_line_stops_for_the_program_and_not_for_the_debuggers_own_calls(board, gpt):
    gpt()
    linear = board.get("tab/files", text="torch nn modules/linear.py")["paths"][0]
    module = board.get("tab/files", text="torch nn modules/module.py")["paths"][0]
    board.break_on_line(linear, "return F.linear(input, self.weight", condition="self.out_features == 20")
    board.break_on_line(module, "gen = self._named_members(")
    stop = board.go("continue")
    assert (stop["stack"][-1]["file"], stop["step"]) == (linear, 0)
    np.testing.assert_array_equal(board.value("=self.weight"), board.value("lm_head.weight"))
    assert board.watch("input.shape") == "[3, 12, 32]"
    assert board.line_at(board.go("step_out")).startswith("return F.cross_entropy")
    assert board.go("continue")["step"] == 1


def test_a_line_that_cannot_stop_and_a_file_that_is_not_the_programs_are_refused(board, gpt, tmp_path):
    gpt()
    (tmp_path / "private.py").write_text("x = 1\n")
    with pytest.raises(Refused, match="has no code that runs"):
        board.post("edit_breakpoints", add=[{"file": str(gpt.path), "line": 2}])
    with pytest.raises(Refused, match="sent no file"):
        board.get("tab/source", file=str(tmp_path / "private.py"))
    with pytest.raises(Refused, match="no tensor or variable is named 'qq'"):
        board.break_on_line(gpt.path, "q = q.view(", condition="qq > 1")


def test_a_breakpoint_follows_its_line_into_the_next_run_of_an_edited_script(board, gpt):
    first = gpt()
    board.break_on_line(gpt.path, "RECORD.append")
    board.break_on_line(gpt.path, "optimizer.zero_grad")
    first.kill()
    board.wait_for_status("lost")
    gpt.path.write_text("# One.\n# Two.\n" + gpt.path.read_text())
    second = gpt()
    lines = [board.line_at(board.go("continue")) for _ in range(3)]
    assert lines == ["RECORD.append(q.detach())"] * 2 + ["optimizer.zero_grad()"]
    board.command("detach")
    second.finish()


def test_a_line_inside_compiled_code_stops(board, debug):
    path = PROGRAMS / "pytorch" / "lines_compiled.py"
    process = debug("torch-compiled", path)
    board.next_stop()
    board.go("steps", steps=4)
    board.break_on_line(path, "return hidden", condition="x[0, 0] == 9")
    assert board.go("continue")["step"] == 9
    assert board.variables()["hidden"]["shape"] == [1, 3]
    board.clear_breakpoints()
    board.command("continue")
    process.finish()


@pytest.mark.parametrize(
    ("transform", "stops_in_a_step"),
    [("none", 0), ("vmap", 1), ("grad", 1), ("jvp", 1), ("checkpoint", 2), ("trace", 0)],
)
def test_stops_in_transforms_and_recomputation_change_nothing_and_a_loaders_worker_never_stops(
    board, warm, transform, stops_in_a_step
):
    if transform == "trace":
        skip_without_torchscript()
    path = PROGRAMS / "pytorch" / "lines_in_transforms.py"
    process = warm("torch", "tb-debugger", "run", "--address", board.address, "--break-on=nonfinite", path, transform)
    board.next_stop()
    board.break_on_line(path, "return x**count")
    board.break_on_line(path, "optimizer.step()")
    for _ in range(4):
        for _ in range(stops_in_a_step):
            assert board.line_at(board.go("continue")) == "return x**count"
            assert board.variables()["count"]["text"] == "2"
            np.testing.assert_array_equal(board.value("=x"), board.value("output"))
        assert board.line_at(board.go("continue")) == "optimizer.step()"
    board.command("continue")
    assert process.finish() == warm("torch", path, transform).finish()


def test_ctrl_c_at_a_line_interrupts_the_program_there(board, gpt):
    process = gpt()
    board.break_on_line(gpt.path, "loss.backward()")
    board.go("continue")
    process.popen.send_signal(signal.SIGINT)
    assert board.wait_for_status("failed")["headline"].startswith("KeyboardInterrupt")


def test_ranks_stop_at_a_line_and_step_together(board, warm):
    path = PROGRAMS / "pytorch" / "lines_ranks.py"
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = "tb-debugger", "run", "--address", board.address, path
    ranks = [warm("torch", *command, env=job | {"RANK": str(rank)}) for rank in range(2)]

    def wait_until_both_are_at(text):
        def are_there(state):
            stops = [board.get("tab/state", program=each["id"])["program"]["stop"] for each in state["programs"]]
            return len(stops) == 2 and all(each and text in board.source_line(each["stack"]) for each in stops)

        board.wait(are_there)

    wait_until_both_are_at("loss = model")
    board.break_on_line(path, "loss.backward")
    board.command("continue")
    wait_until_both_are_at("loss.backward")
    board.command("step_over")
    wait_until_both_are_at("optimizer.step")
    for row in board.state()["programs"]:
        board.program = row["id"]
        assert board.watch("own") == str(row["rank"] + 10)
    board.command("detach")
    for each in ranks:
        each.finish()
