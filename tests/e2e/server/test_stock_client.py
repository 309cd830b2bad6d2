"""TensorFlow's own client against a real TensorBoard."""

import base64
import io
import json
import signal
import urllib.parse

import numpy as np
import pytest
from PIL import Image
from support.harness import PROGRAMS, Refused, eventually, free_port

from tb_debugger_plugin.tensors.packing import Packed, unpack

SESSIONS = PROGRAMS / "tensorflow" / "stock_sessions.py"
RAMP = np.arange(1, 7).reshape(2, 3)


@pytest.fixture
def stock(warm, board):
    return lambda *words, address=board.address: warm("tensorflow", SESSIONS, address, *words)


def test_run_control_and_a_conditional_stop_before_any_op_consumes_the_tensor(board, stock):
    program = stock("countdown")
    assert board.next_stop()["step"] == 0
    board.break_at("ramp")
    board.break_at("total", action="watch")
    assert board.go()["tensor"] == "ramp"
    np.testing.assert_array_equal(board.value("ramp"), RAMP * 5)
    with pytest.raises(Refused, match="stock client"):
        board.assign("ramp", "", "0")
    assert board.go("continue")["step"] == 1
    assert board.watch("(prev(ramp) - ramp).max()") == "6"
    assert board.go("steps", steps=2)["step"] == 3
    assert board.go("to_tensor", tensors=["logs"])["tensor"] == "logs"
    stop = board.go("until", tensors=["ramp"], condition={"measure": "max", "above": False, "threshold": 7})
    assert (stop["step"], stop["text"]) == (4, "ramp: max 6 is below 7")
    stop = board.go("until_nonfinite")
    assert (stop["step"], stop["tensor"]) == (5, "logs")
    assert board.source_line(stop["stack"]).endswith("# logs")
    assert not board.value("ramp").any() and board.history("add") == []
    assert board.state()["program"]["run_keys"][0]["count"] == 6
    with pytest.raises(Refused) as stale:
        board.post("command", action="step", stop=stop["id"] - 1)
    assert stale.value.status == 409
    board.command("detach")
    assert program.result()[-1] == -np.inf


def test_a_conditional_breakpoint_and_a_log_point_work(board, stock):
    stock("countdown")
    board.next_stop()
    board.break_at("", condition="ramp[0, 0] < 4", from_hit=2)
    board.break_at("logs", action="log", message="exp(logs).min()")
    assert board.go("continue")["step"] == 3
    assert [round(float(line["text"].split()[-1])) for line in board.get("tab/log")["lines"]] == [5, 4, 3]


def test_the_classic_routes_give_images_pills_and_reasons(board, stock):
    for _ in range(11):
        board.get("ack")
    board.get("gated_grpc", mode="set_state", node_name="logs", output_slot=0, debug_op="DebugIdentity", state="break")
    stock("countdown")
    assert board.get("comm", pos=12)["data"]["node_name"] == "logs"

    def data(**query):
        return board.get("tensor_data", watch_key="logs:0:DebugIdentity", **query)["tensor_data"]

    assert data(slicing="[0]") == [["-Infinity"] * 3]
    assert data(mapping="health-pill") == [[1, 6, 0, 6, 0, 0, 0, 0, "Infinity", "-Infinity", "NaN", "NaN", 1, 2, 2, 3]]
    image = np.asarray(Image.open(io.BytesIO(base64.b64decode(data(time_indices="[-2:]", mapping="image/png")))))
    assert [image[0, 0].tolist(), image[1, 2].tolist(), image[3, 0].tolist()] == [[0] * 3, [255] * 3, [255, 165, 0]]
    sample = board.history("logs")[-2]["id"]
    saved = np.load(io.BytesIO(board.request("tab/download", sample=sample, format="npy", slicing="::-1")))
    np.testing.assert_allclose(saved, np.log(RAMP)[::-1], rtol=1e-6)
    text = board.request("tab/download", sample=sample, format="csv").decode()
    np.testing.assert_array_equal(np.loadtxt(text.splitlines(), "float32", delimiter=","), saved[::-1])
    for query, kind in [
        ({"time_indices": "9"}, "IndexError"),
        ({"slicing": "x"}, "ValueError"),
        ({"mapping": "x"}, "ValueError"),
    ]:
        with pytest.raises(Refused) as refusal:
            data(**query)
        error = json.loads(refusal.value.body)["error"]
        assert (refusal.value.status, error["type"]) == (400, kind) and error["message"]
    with pytest.raises(Refused, match="sent no file"):
        board.get("source_code", mode="content", file_path=__file__)


def test_every_dtype_is_decoded(board, stock):
    numeric = "float16 bfloat16 float64 int8 uint16 uint64 bool complex64 complex128 float8_e4m3fn float8_e5m2".split()  # noqa: SIM905
    stock("every_dtype", *numeric)
    board.next_stop()
    board.break_at(
        *numeric, "qint8", "quint8", "qint32", "text", "empty", "unset", "handle", "wide", "wider", action="watch"
    )
    board.go()
    for name in (*numeric, "qint8", "quint8", "qint32"):
        assert (board.history(name)[0]["dtype"], board.value(name).tolist()) == (name, [1, 0])
    assert board.value("text").tolist() == [b"a\0", b""] and board.value("empty").shape == (0, 3)
    assert [board.history(name)[0]["dtype"] for name in ("unset", "handle")] == [
        "Uninitialized",
        "Unsupported (resource)",
    ]
    assert board.value("wide", "-1") == board.value("wider", "-1") == 2_499_999


def test_parallel_breakpoints_take_one_reply_each_and_can_be_disabled_mid_run(board, stock):
    program = stock("parallel_branches")
    names = [f"branch{n}" for n in range(6)]
    board.next_stop()
    for step in range(0, 18, 3):
        board.break_at(*names)
        assert sorted(board.go()["tensor"] for _ in names) == names
        assert board.go()["step"] == step + 1
        assert board.go()["tensor"] in names
        board.clear_breakpoints()
        assert board.go()["step"] == step + 2
        assert board.go()["step"] == step + 3
    board.command("continue")
    assert program.result() == [6] * 20


def test_breakpoints_outlive_a_killed_program_and_reach_its_successor(board, stock):
    first = stock("countdown")
    board.next_stop()
    board.break_at("logs")
    board.go("steps", steps=2)
    board.go()
    first.kill()
    assert board.wait_for_status("lost")["stop"] is None
    stock("countdown")
    assert board.next_stop()["step"] == 0
    assert board.go("continue")["tensor"] == "logs"
    assert [each["status"] for each in board.state()["programs"]] == ["lost", "paused"]


def test_a_second_process_after_a_finished_one_pauses_again_with_the_breakpoints(board, stock):
    first = stock("countdown")
    board.next_stop()
    board.break_at("logs")
    board.command("steps", steps=100)
    first.finish()
    board.wait_for_status("between_runs")
    stock("countdown")
    assert board.next_stop()["step"] == 0
    assert board.go("continue")["tensor"] == "logs"


def test_a_restarted_server_answers_gates_that_it_never_opened(board, stock, start_tensorboard):
    program = stock("a_run_for_each_line")
    board.next_stop()
    board.break_at("y")
    board.go()
    board.command("continue")
    program.wait_for("ran 0")
    board.process.kill()
    again = start_tensorboard(debugger_port=board.debugger_port)
    program.tell()
    again.next_stop()
    assert "Restart the program" in again.state()["program"]["notices"][0]
    again.command("continue")
    program.wait_for("ran 1")
    program.tell()
    program.wait_for("ran 2")


def test_address_suffixes_tell_programs_apart_and_the_tab_says_what_they_cost(board, stock):
    stock("forever", address=f"{board.address}/left")
    board.next_stop()
    stock("forever", address=f"{board.address}/right")
    board.wait(lambda state: [each["status"] for each in state["programs"]] == ["paused"] * 2)
    board.program = board.state()["programs"][0]["id"]
    assert board.go("steps", steps=3)["step"] == 3
    assert board.state()["programs"][1]["step"] == 0
    assert "Remove the suffix" in board.state()["program"]["notices"][0]


def test_live_shows_a_batch_element_and_never_pauses(board, stock):
    stock("forever")
    board.next_stop()
    board.command("continue")
    frame = board.live_frame(["y"], batch_element=1)["frame"]
    assert unpack(Packed(**frame["sections"][0]["picture"])).ravel().tolist() == [frame["step"] + n for n in (3, 4, 5)]
    assert board.state()["program"]["stop"] is None


def test_the_hook_and_in_graph_workers_stop_at_breakpoints(board, stock):
    workers = f"localhost:{free_port()}", f"localhost:{free_port()}"
    for index in (0, 1):
        stock("worker", index, *workers)
    program = stock("chief", workers[0])
    board.next_stop()
    board.break_at("near")
    assert board.go("continue")["tensor"] == "near"
    board.break_at("far")
    stops = [board.go("continue")["tensor"] for _ in range(4)]
    assert stops[-2:] == ["far", "near"] or stops[-3:-1] == ["far", "near"]
    assert {row["device"].split("/")[3] for row in board.tensors().values()} == {"task:0", "task:1"}
    board.command("detach")
    assert program.result() == [10, 20, 30, 40]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_tensorboard_exits_on_a_signal_while_a_program_is_paused(board, stock, number):
    stock("countdown")
    board.next_stop()
    board.break_at("ramp")
    board.go()
    board.process.popen.send_signal(number)
    assert board.process.popen.wait(20) in (0, -number)


def test_a_tensor_larger_than_the_memory_budget_can_still_be_read_while_paused(start_tensorboard, stock):
    board = start_tensorboard("--debugger_memory_mb=1")
    stock("one_wide_tensor", address=board.address)
    board.next_stop()
    board.go("to_tensor", tensors=["wide"])
    assert board.value("wide", "-1") == 999_999
    assert board.state()["memory_used"] < 1 << 20


def test_a_graph_that_grows_at_every_run_is_a_finding(board, stock):
    program = stock("growing_graph")
    board.next_stop()
    board.command("continue")
    program.finish()
    (finding,) = board.get("tab/health")["findings"]
    assert board.source_line([finding["line"]]).endswith("# grows")


def test_the_summary_port_serves_health_pills_and_alerts_and_never_pauses(start_tensorboard, stock):
    port = free_port()
    board = start_tensorboard(f"--debugger_data_server_grpc_port={port}", debugger_port=None)
    stock("summarized_countdown", address=f"localhost:{port}").finish()

    def pills(**fields):
        form = urllib.parse.urlencode({"node_names": '["ramp", "absent"]', "run": ".", **fields}).encode()
        return json.loads(board.request("health_pills", form))

    assert eventually(pills).keys() == {"ramp"}
    (pill,) = pills(step=4)["ramp"]
    assert pill["value"] == pytest.approx([1, 6, 0, 0, 0, 0, 6, 0, 1, 6, 3.5, RAMP.var(), 1, 2, 2, 3])
    assert (pill["dtype"], pill["shape"], pill["output_slot"]) == ("float32", [2, 3], 0)
    first = board.get("numerics_alert_report")[0]
    assert (first["tensor_name"], first["neg_inf_event_count"], first["nan_event_count"]) == ("logs:0", 1, 0)
    assert board.get("debugger_grpc_host_port") == {"host": None, "port": -1}
