import pytest
from support.simulated_gpu import CUDA
from unusual_torch import CUDA_PROGRAMS, PROGRAMS, START


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_the_same_in_every_mode(same_in_every_mode, name):
    same_in_every_mode("torch", START, PROGRAMS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS | CUDA_PROGRAMS)
def test_a_program_does_the_same_in_every_mode_on_cuda(same_in_every_mode, name):
    same_in_every_mode("torch", CUDA, START, (PROGRAMS | CUDA_PROGRAMS)[name])


def test_a_program_that_fails_does_so_in_every_mode(same_in_every_mode):
    same_in_every_mode("torch", START, "train()\nraise SystemExit(7)", status=7)


@pytest.mark.parametrize("name", ["linear-algebra", "jit-trace", "dual-tensors", "gradcheck", "two-threads", "cond"])
def test_tracing_every_op_changes_nothing_either(warm, script, name):
    path = script(START, PROGRAMS[name])
    assert warm("torch", "tb-debugger", "check", "--trace-ops", path).finish() == warm("torch", path).finish()


@pytest.mark.parametrize("action", ["continue", "detach"])
def test_health_may_stop_sampling_inside_inference_mode(board, debug, action):
    source = """
    train()
    with torch.inference_mode():
        model(x[0]); model(x[1])
    train()
    """
    program = debug("torch", START, source)
    board.next_stop()
    board.get("tab/health")
    board.break_at("0", condition="step == 3")
    assert board.go("continue")["batch"] == 0
    board.clear_breakpoints()
    board.command(action)
    assert len(program.finish().splitlines()) == 6


def test_check_waits_for_a_thread_that_trains_on_after_the_last_line(warm, script):
    source = """
    x[2] = torch.nan
    threading.Thread(target=lambda: threading.main_thread().join() or train()).start()
    """
    checked = warm("torch", "tb-debugger", "check", script(START, source))
    checked.finish(3)
    assert "checked 3 updates: stopped at a fault" in checked.stderr
