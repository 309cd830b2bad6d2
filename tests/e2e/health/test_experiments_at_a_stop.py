"""The command `examine`, from each kind of stop."""

from support.harness import PROGRAMS

LEAKY = PROGRAMS / "pytorch" / "tab_leak.py"


def test_torch_is_examined_from_any_stop_and_trains_on_bit_for_bit(board, warm):
    plain = warm("torch", LEAKY, "6").result()
    program = warm("torch", "tb-debugger", "run", "--address", board.address, LEAKY, "6")
    board.next_stop()

    def examined_step():
        stop, health = board.go("examine"), board.get("tab/health")
        assert (stop["reason"], health["checklist"]["step"]) == ("examined", stop["step"])
        outcomes = {each["rule"]: each["outcome"] for each in health["checklist"]["results"]}
        assert (outcomes["sees_future"], outcomes["mixes_examples"]) == ("found", "passed")
        return stop["step"]

    weight = board.value("head.weight")
    board.break_at("attention")
    assert examined_step() == 0
    assert examined_step() == 0
    assert (board.value("head.weight") == weight).all()
    assert board.value("head").shape == (8, 12, 20)

    assert board.go("continue")["tensor"] == "attention"
    assert not board.state()["program"]["until_nan"]
    assert examined_step() == 2  # The start of step 1 was not recorded.

    board.clear_breakpoints()
    assert board.go("step")["step"] == 3
    assert board.go("step")["batch"] == 0
    assert examined_step() == 4

    board.command("continue")
    assert program.result() == plain


def test_a_program_without_updates_is_not_left_to_run_for_ever(board, launch):
    launch(board, PROGRAMS / "plain" / "tab_counter.py")
    board.next_stop()
    assert board.go("examine")["text"] == "Start of step 20, with no update to experiment on"
    assert board.state()["program"]["experiments"]["is_awaited"]
