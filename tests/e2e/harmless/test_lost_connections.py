"""Either side killed or cut off: the job ends as it would have, and the tab says what happened."""

import signal
import socket
import threading

import pytest
from support.harness import BIN, PROGRAMS, Refused, free_port
from support.links import Forwarder

# It needs no framework, so these tests are quick.
PROGRAM = PROGRAMS / "plain" / "until_go.py"
STOCK = PROGRAMS / "tensorflow" / "stock_large_tensor.py"


def bring_to(board, state):
    board.next_stop()
    if state == "sending":
        board.break_at("large", action="watch")
    if state != "paused":
        board.command("continue")
        board.wait_for_program(lambda program: program["step"] > 1)


def assert_finishes_alone(program, tmp_path):
    program.wait_for("lost TensorBoard")
    (tmp_path / "go").touch()
    assert program.result() == 5_999_999
    assert program.stderr.count("lost TensorBoard") == 1


@pytest.mark.parametrize("state", ["running", "paused", "sending"])
def test_a_killed_tensorboard_releases_the_program(board, launch, tmp_path, state):
    program = launch(board, PROGRAM)
    bring_to(board, state)
    board.process.kill()
    assert_finishes_alone(program, tmp_path)


@pytest.mark.parametrize("state", ["running", "paused", "sending"])
def test_a_killed_program_is_shown_as_lost_and_keeps_its_tensors(board, launch, state):
    program = launch(board, PROGRAM)
    bring_to(board, state)
    program.kill()
    assert board.wait_for_status("lost")["stop"] is None
    assert board.state()["program"]["files"][0] == str(PROGRAM)
    with pytest.raises(Refused, match="409"):
        board.command("step")


def test_silent_cuts_are_noticed_on_both_sides_in_every_state(board, spawn, script, warm, tmp_path):
    """All at once, since each takes as long as the keepalive does."""
    links, programs = [], []
    for state in ("running", "paused", "sending"):
        links.append(link := Forwarder(board.debugger_port))
        programs.append(
            spawn(
                BIN / "tb-debugger", "run", "--address", link.address, script(PROGRAM.read_text(), name=f"{state}.py")
            )
        )
        board.wait_for_program(lambda program, state=state: program["name"] == f"{state}.py")
        bring_to(board, state)
    links.append(Forwarder(board.debugger_port))
    warm("tensorflow", STOCK, links[-1].address)
    board.wait_for_program(lambda program: program["client"] == "stock" and program["stop"])
    links[2].bytes_until_silent = 3_000_000
    for link in (*links[:2], links[3]):
        link.is_silent.set()
    board.wait(lambda state: [each["status"] for each in state["programs"]] == ["lost"] * 4)
    for program in programs:
        program.wait_for("lost TensorBoard")
    (tmp_path / "go").touch()
    assert [program.result() for program in programs] == [5_999_999] * 3
    for link in links:
        link.close()


def test_a_stock_client_killed_in_the_middle_of_a_large_tensor_leaves_the_server_working(board, warm):
    link = Forwarder(board.debugger_port)
    program = warm("tensorflow", STOCK, link.address)
    board.next_stop()
    board.break_at("large")
    link.bytes_until_silent = 9_000_000
    board.command("continue")
    assert link.is_silent.wait(60)
    program.kill()
    link.close()
    warm("tensorflow", STOCK, board.address)
    board.next_stop()
    board.go()
    assert [row["summary"]["max"] for row in board.history("large")] == [5_999_999]


def test_a_server_that_stops_reading_costs_dropped_values_and_not_the_training(board, launch, tmp_path):
    program = launch(board, PROGRAM, "--print-steps")
    bring_to(board, "sending")
    board.process.popen.send_signal(signal.SIGSTOP)
    program.wait_for(f"step {len(program.stdout.splitlines()) + 15}")
    board.process.popen.send_signal(signal.SIGCONT)
    assert "dropped" in board.wait_for_program(lambda program: program["notices"])["notices"][0]
    (tmp_path / "go").touch()
    assert program.result() == 5_999_999


def test_a_viewer_that_stops_reading_holds_nothing_up(board, launch, tmp_path):
    program = launch(board, PROGRAM)
    board.next_stop()
    board.break_at("large")
    board.go()
    board.clear_breakpoints()
    route = f"/data/plugin/debugger/tab/download?format=npy&sample={board.history('large')[-1]['id']}"
    with socket.create_connection(("localhost", board.port)) as stalled:
        stalled.sendall(f"GET {route} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert stalled.recv(15) == b"HTTP/1.1 200 OK"
        assert board.go("next_step")["step"] == 1
        (tmp_path / "go").touch()
        board.command("continue")
        assert program.result() == 5_999_999


def test_a_program_that_raises_shows_its_exception_and_keeps_its_tensors(board, launch):
    launch(board, "--no-wait", PROGRAM, "--raise-at=2").finish(1)
    assert "ZeroDivisionError" in board.wait_for_status("failed")["detail"]
    assert board.value("small").tolist() == [2, 2, 2]


def test_without_waiting_it_connects_when_a_server_appears_and_again_after_a_restart(start_tensorboard, python):
    port = free_port()
    python(PROGRAM, f"--attach=localhost:{port}").wait_for("running")
    for _ in range(2):
        board = start_tensorboard(debugger_port=port)
        board.wait_for_program(lambda program: program["catalog_version"])
        board.break_at("small")
        stop = board.next_stop()
        assert board.value("small")[0] == stop["step"] and "small" in board.source_line(stop["stack"])
        board.process.kill()


def test_no_server_is_an_error_that_gives_the_command(python):
    port = free_port()
    program = python("-c", f"import tb_debugger_plugin as t; t.attach('localhost:{port}')")
    program.finish(1)
    assert "ConnectionError" in program.stderr and f"tensorboard --debugger_port {port}" in program.stderr


def test_a_proxy_in_the_environment_does_not_catch_loopback_traffic(board, launch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        used = threading.Event()
        threading.Thread(target=lambda: proxy.accept() and used.set(), daemon=True).start()
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        launch(board, PROGRAM, env={"http_proxy": url, "https_proxy": url, "grpc_proxy": url, "no_proxy": ""})
        assert board.next_stop()["step"] == 0 and not used.is_set()


def test_an_error_in_the_debugger_detaches_with_one_warning(board, launch, tmp_path):
    (tmp_path / "go").touch()
    program = launch(board, "--no-wait", PROGRAM, "--break-debugger")
    program.expects_debugger_to_fail = True
    assert program.result() == 5_999_999
    assert program.stderr.count("the debugger failed") == 1
    assert "TypeError" in board.wait_for_status("detached")["detail"]


def test_breakpoints_outlive_a_restart_and_unrelated_programs_are_controlled_separately(board, launch, script):
    first = launch(board, PROGRAM)
    board.next_stop()
    board.break_at("small")
    first.kill()
    board.wait_for_status("lost")
    launch(board, script(PROGRAM.read_text(), name="other.py"))
    board.next_stop()
    assert board.get("tab/breakpoints")["breakpoints"] == []
    launch(board, PROGRAM)
    board.wait_for_program(lambda program: program["name"] == PROGRAM.name)
    board.next_stop()
    assert board.go("continue")["tensor"] == "small"
    assert board.get("tab/state", program="2")["program"]["stop"]["reason"] == "step_start"
